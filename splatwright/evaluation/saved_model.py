"""Opening what render.py, view.py and export.py are given: a model folder or a splat file."""

import logging
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from arguments.cfg_args import STORED, read_cfg_args
from arguments.option import build, options_of
from arguments.options import PipelineOptions, SavedModelOptions
from diff_gaussian_rasterization.backends import Choice
from diff_gaussian_rasterization.exposure import apply_exposure
from diff_gaussian_rasterization.fused.factory import make_renderer
from diff_gaussian_rasterization.fused.frames import Frame, Renderer
from diff_gaussian_rasterization.fused.raw import RawGaussians
from scene.edits import PLY_UP
from scene.errors import UserError
from scene.formats import splat_file_at
from scene.formats.ply import read_gaussians
from scene.formats.splats import format_of, is_antialiased, load_splats
from scene.gaussian_model import GaussianModel
from scene.loading import LoadedScene, load_scene
from scene.readers.cameras_json import read_views
from scene.readers.conversion import is_upright
from scene.storage.model_folder import (
    APPEARANCE_FILE,
    EXPOSURE_FILE,
    find_iteration,
    model_folder_at,
    ply_path,
    read_exposures,
)
from scene.view import View
from splatwright.evaluation.appearances import Appearances
from splatwright.evaluation.edit_cameras import EditCameras, cameras_path, read_edit_cameras
from splatwright.evaluation.pipeline_renderer import PYTORCH_PATH_FLAGS, PipelineRenderer
from splatwright.evaluation.views import Shown

log = logging.getLogger(__name__)

NO_TEST_VIEWS = "No views were held out: train with --eval to have views to score."


class SavedModel:
    """A file of Gaussians, and the settings that it was trained with. Opening reads only those."""

    def __init__(
        self, file: Path, folder: Path | None, stored: Namespace, flags: Mapping[str, Any]
    ) -> None:
        self.file = file
        self.folder = folder  # the model folder, if the file lies in one
        self.settings = Namespace(**{**vars(stored), **flags})
        if self.edit_cameras and "white_background" not in flags:
            self.settings.white_background = self.edit_cameras.white_background
        self.background = (float(self.settings.white_background),) * 3
        self.up = np.array(flags["up"]) / np.linalg.norm(flags["up"]) if "up" in flags else None
        self._stored, self.flags = stored, dict(flags)  # those that override the stored settings

    @classmethod
    def in_folder(cls, folder: Path, iteration: int, flags: Mapping[str, Any]) -> "SavedModel":
        """Open a save of a model folder; -1 is the last. The `flags` override its cfg_args."""
        folder = model_folder_at(folder)
        stored = read_cfg_args(folder, flags)
        return cls(ply_path(folder, find_iteration(folder, iteration)), folder, stored, flags)

    @classmethod
    def find(cls, flags: Mapping[str, Any]) -> "SavedModel":
        """Open the folder or file that the flags of `SavedModelOptions` name."""
        flags = {name: flags[name] for name in options_of(SavedModelOptions) if name in flags}
        return cls.at(flags["model"], flags)

    @classmethod
    def at(cls, path: Path, flags: Mapping[str, Any]) -> "SavedModel":
        """Open a model folder, one of its saves, a splat file or a SOG's folder."""
        named = splat_file_at(path) or model_folder_at(path.expanduser())
        iteration = flags.get("iteration", -1)
        if named.is_dir() and named.resolve().parent.name == "point_cloud":
            named /= "point_cloud.ply"
        if not named.exists():
            raise UserError(f"{named.absolute()} does not exist.")
        folder: Path | None
        if named.is_dir():
            folder, file = named, ply_path(named, find_iteration(named, iteration))
        elif iteration != -1:
            raise UserError(f"--iteration chooses within a model folder, but {named} is a file.")
        else:
            format_of(named)
            above = named.resolve().parent.parent
            folder, file = above.parent if above.name == "point_cloud" else None, named
        if folder and (folder / "cfg_args").exists():
            return cls(file, folder, read_cfg_args(folder, flags), flags)
        return cls(file, folder, Namespace(**{n: STORED[n].default for n in STORED}), flags)

    @property
    def is_save(self) -> bool:
        """Whether the file is one that training saved in a model folder."""
        return bool(self.folder) and self.file.match("iteration_*/point_cloud.ply")

    @property
    def renders_folder(self) -> Path:
        """Where render.py writes: the model folder of a save, or else a folder beside the file."""
        if self.folder and self.is_save:
            return self.folder
        return self.file.with_name(f"{self.file.name}.renders")

    @property
    def iteration(self) -> int:
        """The iteration of a save in a model folder, and 0 for any other file."""
        return int(self.file.parent.name.removeprefix("iteration_")) if self.is_save else 0

    @property
    def antialiasing(self) -> bool:
        return self.settings.antialiasing or is_antialiased(self.file)

    @property
    def known_up(self) -> np.ndarray | None:
        """Up by --up, or else by convert.py, which had more to go by than the cameras."""
        scene = self.settings.source_path
        return PLY_UP if self.up is None and scene and is_upright(Path(scene)) else self.up

    def gaussians(self) -> RawGaussians:
        """Read the Gaussians from any splat format, onto the CPU."""
        raw = load_splats(self.file)
        if not len(raw.xyz):
            raise UserError(f"{self.file} holds no Gaussians.")
        return raw

    def renderer(self, choice: Choice) -> Renderer:
        """Load the Gaussians, to be drawn as the flags of `PipelineOptions` ask."""
        raw = read_gaussians(self.file) if self.is_save else self.gaussians()
        if any(self.flags.get(name) for name in PYTORCH_PATH_FLAGS):
            pipeline = build(PipelineOptions, {**self.flags, "antialiasing": self.antialiasing})
            return PipelineRenderer(GaussianModel.from_raw(raw, device=choice.device), pipeline)
        return make_renderer(choice.backend, raw, choice.device, self.antialiasing)

    @cached_property
    def shown(self) -> Shown:
        """What gives a frame its view's appearance or exposure, if the run learned either."""
        settings, exposures = self.settings, {}
        if self.folder and (settings.appearance or settings.exposure or settings.train_test_exp):
            path = self.folder / (APPEARANCE_FILE if settings.appearance else EXPOSURE_FILE)
            if not path.is_file():
                log.warning(f"{path} does not exist, so no {path.stem} is applied.")
            elif settings.appearance:
                return Appearances.read(self.folder).shown
            else:
                exposures = read_exposures(path)

        def exposed(view: View, frame: Frame) -> Tensor:
            if view.name not in exposures:
                return frame.color
            return apply_exposure(frame.color, exposures[view.name].to(frame.color))

        return exposed

    @cached_property
    def edit_cameras(self) -> EditCameras | None:
        """The cameras that an edit saved beside the file, if any."""
        return read_edit_cameras(self.file)

    def scene(self) -> LoadedScene:
        """Load the run's views, or with --other_cameras all views of another scene."""
        settings, stored = self.settings, self._stored
        if not settings.source_path:
            raise UserError(f"{self.file} does not name its scene. Give the folder with -s.")
        if settings.source_path == stored.source_path and not Path(stored.source_path).exists():
            raise UserError(
                f"The model was trained on the scene {stored.source_path}, which is no longer "
                "there. Give its folder with -s."
            )
        if self.edit_cameras and not self.flags.get("other_cameras"):
            return self._edited_scene(self.edit_cameras)
        if self.flags.get("other_cameras"):
            settings = Namespace(**vars(settings) | {"eval": False})
        elif self.folder and settings.eval and not stored.eval:
            raise UserError(f"{self.folder} was trained on all its views. {NO_TEST_VIEWS}")
        return load_scene(settings, trained_model=self.folder or self.file.parent)

    def _edited_scene(self, cameras: EditCameras) -> LoadedScene:
        """Load the scene's photos, with the poses and the split that the edit saved."""
        if self.flags.get("eval") and not any(view.held_out for view in cameras.views):
            raise UserError(f"{self.file} was trained on all its views. {NO_TEST_VIEWS}")
        settings = Namespace(**vars(self.settings) | {"other_cameras": True, "eval": False})
        scene = load_scene(settings, trained_model=self.file.parent)
        photos = {view.name: view for view in scene.train_views}
        if missing := [view.name for view in cameras.views if view.name not in photos]:
            raise UserError(
                f"{self.settings.source_path} is not the scene of {cameras_path(self.file)}: it "
                f"lacks {len(missing)} of those views, starting with {missing[0]}."
            )
        kept = ("rotation", "position", "near", "held_out", "zoom")
        views = [replace(photos[v.name], **{k: getattr(v, k) for k in kept}) for v in cameras.views]
        return replace(
            scene,
            train_views=[view for view in views if not view.held_out],
            test_views=[view for view in views if view.held_out],
            origin=np.zeros(3),
        )

    def scene_if_present(self) -> LoadedScene | None:
        """Load the scene, if there is one. Unless -s named it, a failure is only a warning."""
        try:
            return self.scene() if self.settings.source_path else None
        except UserError as error:
            if "source_path" in self.flags:
                raise
            source = self.settings.source_path
            cause = error if Path(source).exists() else f"{source} does not exist."
            log.warning(f"Going on without the photos (name their scene with -s): {cause}")
            return None

    def stored_views(self) -> list[View]:
        """Read the views that an edit or the model folder lists, if any, sorted by name."""
        if self.edit_cameras:
            return sorted(self.edit_cameras.views, key=lambda view: view.name)
        if self.folder is None or not (self.folder / "cameras.json").is_file():
            return []
        views = {view.name: view for view in read_views(self.folder / "cameras.json")}
        return [views[name] for name in sorted(views)]
