"""Loading a scene to train on or render: its views, starting points and warnings.

A reader gives the views. `interpretation` completes and corrects them, afresh or as an earlier run
did. They get their sizes, are checked against that run's `record`, and are moved into the
coordinates that a `survey` of the `start` chooses.

Torch is imported only where a scene needs it, so that most can be read while it loads.
"""

import os
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from diff_gaussian_rasterization.machine import without_garbage_collection
from diff_gaussian_rasterization.views import DEFAULT_NEAR
from scene.errors import UserError
from scene.formats.ply_elements import write_points
from scene.images.lenses import PANORAMA
from scene.limits import check_size
from scene.loading import survey
from scene.loading.interpretation import Interpreter
from scene.loading.record import Record, Use, follow_record, recorded_reading
from scene.loading.start import filled_start, in_some_frame
from scene.readers import read_dataset, unpacked
from scene.readers.cameras_json import read_refined, write_views
from scene.readers.conversion import caveat_of
from scene.readers.dataset import DEFAULT_IMAGES
from scene.storage.files import atomic_write, check_output
from scene.storage.model_folder import ORIGIN_FILE, read_coordinates, write_coordinates
from scene.storage.text import open_input
from scene.view import Half, Size, View

if TYPE_CHECKING:
    from diff_gaussian_rasterization.fused.raw import RawGaussians

AUTOMATIC, AUTOMATIC_WIDTH = -1, 1600
_DIVISORS = (1, 2, 4, 8)

Refine = Callable[[View], View]  # gives a view the camera that training has found for it


class SceneOptions(NamedTuple):
    """The flags that a scene is loaded by, and the value of each that a program leaves out."""

    source_path: str | Path
    images: str = DEFAULT_IMAGES
    masks: str = ""
    mask_mode: str = "ignore"
    no_masks: bool = False
    no_scene_check: bool = False
    depths: str = ""
    resolution: float = AUTOMATIC
    eval: bool = False
    train_test_exp: bool = False
    other_cameras: bool = False
    sh_degree: int | None = None
    white_background: bool = False
    data_device: str = "auto"

    @classmethod
    def of(cls, args: object) -> Self:
        """Read the options from the attributes of `args`, such as a parsed command line."""
        given = {name: getattr(args, name, None) for name in cls._fields}
        unset = {name for name in cls._field_defaults if given[name] in (None, "")}
        return cls(**{name: given[name] for name in given.keys() - unset})  # type: ignore[arg-type]


@dataclass
class LoadedScene:
    """A scene's views and points, in the model's coordinates: the scene's own, less `origin`."""

    path: Path  # the file that lists the cameras
    train_views: list[View]
    test_views: list[View]
    extent: float
    origin: np.ndarray
    near: float
    warnings: list[str]
    notes: list[str]  # how it was read, where that is no cause for concern
    record: Callable[..., Record]  # hashes the photos
    points: np.ndarray  # [N, 3] float32; none for a trained model
    colors: np.ndarray  # [N, 3] float32, 0 to 1
    points_path: Path | None  # None for random points
    points_are_whole_ply: bool
    start_gaussians: "RawGaussians | None"  # on the CPU, if the start is a splat file
    start_is_antialiased: bool
    caveat: str = ""  # the warning that a partial scene gets; it is among `warnings` too

    def write_inputs(
        self,
        model_path: str | Path,
        refined: Refine = lambda view: view,
        record: Record | None = None,
    ) -> None:
        """Write input.ply, cameras.json, trained_on.json, and origin.json if it is needed."""
        target = Path(model_path, "input.ply")
        check_output(target.with_name("cameras.json"), overwrite=True, inputs=[self.path])
        if self.points_path and self.points_are_whole_ply:
            with open_input(self.points_path) as source, atomic_write(target) as file:
                shutil.copyfileobj(source, file)
        else:
            write_points(target, self.points, np.rint(255 * self.colors))
        self.write_cameras(model_path, refined)
        write_coordinates(model_path, self.origin, self.near)
        (record or self.record()).write(model_path)

    def write_cameras(self, model_path: str | Path, refined: Refine) -> None:
        views = map(refined, self.test_views + self.train_views)
        write_views(Path(model_path, "cameras.json"), views)

    def summary(self) -> list[str]:
        """Lines to print, without the warnings."""
        views = {view.name: view for view in self.test_views + self.train_views}.values()
        sizes = Counter("{}x{}".format(*view.size or view.lens.size) for view in views)
        shown = [f"{count} of {size}" for size, count in sizes.most_common(3)]
        lenses = {view.pinhole_lens for view in views}
        features = {
            "undistorted": sum(view.lens.model != "PINHOLE" for view in views),
            "with alpha": sum(view.has_alpha for view in views),
            "with a mask": sum(view.mask is not None for view in views),
            "with depth": sum(view.depth is not None for view in views),
        }
        shown += ["others"] * (len(sizes) > 3) + [f"{n} {k}" for k, n in features.items() if n]
        lines = [
            f"Scene: {self.path}",
            f"Views: {len(self.train_views)} training, {len(self.test_views)} test "
            f"({', '.join(shown)})",
            f"Cameras: {len(lenses)}, extent {self.extent:.4g}",
        ]
        if len(self.points):
            kind = " trained Gaussians" if self.start_gaussians else ""
            source = f" from {self.points_path}" if self.points_path else ", random"
            lines.append(f"Points: {len(self.points):,}{kind}{source}")
        if self.origin.any():
            offset = ", ".join(f"{value:.15g}" for value in self.origin)
            lines.append(
                f"Origin: ({offset}). Add this offset to the model's coordinates to get the "
                f"scene's; it is saved in {ORIGIN_FILE}."
            )
        if self.near != DEFAULT_NEAR:
            lines.append(f"Near plane: {self.near:g}, as the scene is too small for {DEFAULT_NEAR}")
        return lines + self.notes


@without_garbage_collection()  # which would walk all the views made so far, again and again
def load_scene(
    args: object,
    *,
    start_ply: str | Path | None = None,
    trained_model: str | Path | None = None,
    earlier_run: tuple[Path, Use] | None = None,
    resolution_scale: float = 1.0,
    cache_dir: str | None = None,
) -> LoadedScene:
    """Load the scene that `args`' `SceneOptions` name. It writes only to unpack a zip.

    With `trained_model`, a model folder, the origin and near plane are that model's, and neither
    points nor depth maps are read. The views must be that model's, and get its split, unless
    `other_cameras`; once checked, they get any cameras that its training refined. The check is
    made too for the `earlier_run` that a new one goes on from.
    """
    options = SceneOptions.of(args)
    source = unpacked(Path(os.path.abspath(os.path.expanduser(options.source_path))), cache_dir)
    if options.masks and options.no_masks:
        raise UserError("--masks and --no_masks contradict each other. Give one of them.")
    refined = {}
    if trained_model is not None and not options.other_cameras:
        earlier_run, refined = (Path(trained_model), "render"), read_refined(trained_model)
    earlier = recorded_reading(earlier_run[0]) if earlier_run and earlier_run[1] != "ply" else None
    dataset = read_dataset(source, options.images, bool(earlier and earlier.older_rules))
    dataset.split(options.eval)
    root, warnings = source.parent if source.is_file() else source, dataset.warnings
    if caveat := caveat_of(root):
        warnings.append(caveat)
    interpreter = Interpreter(dataset, root, options, earlier, trains=trained_model is None)
    start = interpreter.own_start([] if start_ply else warnings)
    interpreter.add_depth(start)
    views = _sized_views(interpreter.with_faces(), options.resolution, resolution_scale, warnings)
    if options.mask_mode == "isolate":
        views = [_isolated(view) for view in views]
    if earlier_run:
        views = follow_record(*earlier_run, views, options, warnings)
    dataset, halves = replace(dataset, views=views), options.train_test_exp
    test = [view for view in views if view.held_out]
    train = [view for view in views if not view.held_out or (halves and not dataset.is_blender)]
    if not train:
        raise UserError(f"--eval holds out all {len(test)} views of {dataset.path}: leave it out.")

    extent = survey.extent_of(train)
    if trained_model is not None:
        origin, near = read_coordinates(trained_model)
    else:
        # The scene's own points choose the coordinates, so that a resumed run finds the same.
        start = filled_start(start, dataset, [] if start_ply else warnings)
        seen = survey.visible_depths(dataset, start.xyz, start.path)
        origin, near = survey.choose_coordinates(views, seen)
        if start_ply:
            start = interpreter.named_start(Path(os.path.abspath(start_ply)), origin)
            if not any(map(len, survey.sightings(views, start.xyz))):
                raise UserError(
                    f"No point of {start.path} is visible: it belongs to another scene."
                )
        if options.mask_mode == "isolate":
            start = in_some_frame(start, train)
        # Cameras on a tripod: the learning rate and the density rules still need a length.
        if extent < 1e-4 * (distance := float(np.median(seen))):
            extent = distance
            warnings.append(
                f"The training cameras of {dataset.path} all stand at one position. With no "
                "baseline, depth cannot be recovered; if they did move, check the pose convention."
            )

    def placed(view: View, hidden: Half) -> View:
        half = hidden if halves and view.held_out else None
        view = replace(view, position=view.position - origin, near=near, hidden_half=half)
        if saved := refined.get(view.name):
            return replace(view, rotation=saved.rotation, position=saved.position, zoom=saved.zoom)
        return view

    points = np.subtract(start.xyz, origin, out=np.empty(start.xyz.shape, np.float32))
    if trained := start.gaussians:
        from scene.loading.gaussians import fitted_gaussians

        trained = fitted_gaussians(trained, points, options.sh_degree)
    return LoadedScene(
        dataset.path,
        [placed(view, "right") for view in train],
        [placed(view, "left") for view in test],
        extent or 1.0,
        origin,
        near,
        interpreter.reading.corrections + warnings,
        interpreter.notes(),
        partial(Record.of, views, options, interpreter.reading),
        points,
        start.rgb / np.float32(255),
        start.path,
        start.whole_ply and not origin.any(),
        trained,
        start.antialiased,
        caveat,
    )


def training_size(size: Size, resolution: float, scale: float = 1.0) -> Size:
    """A photo's size under -r: a divisor of 1, 2, 4 or 8, or a width; -1 caps it at 1600."""
    if resolution in _DIVISORS:
        width, height = (round(side / (scale * resolution)) for side in size)
    elif resolution == AUTOMATIC or resolution > 0:
        automatic = max(1, size[0] / AUTOMATIC_WIDTH)
        divisor = automatic if resolution == AUTOMATIC else size[0] / resolution
        width, height = (int(side / (divisor * scale)) for side in size)
    else:
        raise UserError(f"--resolution is {resolution}; allowed are -1, 1, 2, 4, 8 or a width.")
    return max(1, width), max(1, height)


def _sized_views(
    views: list[View], resolution: float, scale: float, warnings: list[str]
) -> list[View]:
    """The views at their training sizes. A fisheye's faces shrink as its whole photo would."""
    sized, widest = [], 0
    for view in views:
        assert view.photo_size
        is_panorama = view.lens.model == PANORAMA
        full = (max(1, view.photo_size[0] // 4),) * 2 if is_panorama else view.photo_size
        size, widest = training_size(full, resolution, scale), max(widest, full[0])
        if view.face and not is_panorama:
            share, face = size[0] / view.lens.width, view.face.lens
            size = max(1, round(face.width * share)), max(1, round(face.height * share))
        check_size("--resolution", *size)
        sized.append(replace(view, size=size))
    if resolution == AUTOMATIC and widest > AUTOMATIC_WIDTH:
        warnings.append(
            f"Photos up to {widest} pixels wide are reduced to {AUTOMATIC_WIDTH}. "
            "-r 1 keeps their size."
        )
    return sized


def _isolated(view: View) -> View:
    """Return the view with its mask as its alpha."""
    if not (view.mask or view.has_alpha):
        raise UserError(
            f"--mask_mode isolate needs a mask for every photo, and {view.photo} has none. "
            "Name their folder with --masks."
        )
    return replace(view, mask=view.mask and view.mask._replace(isolates=True), has_alpha=True)
