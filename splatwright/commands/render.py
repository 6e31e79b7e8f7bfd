"""Render a trained model's training and test views, or a video."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arguments.command import command_line
from arguments.option import build, option, original, same_as
from arguments.options import (
    DeviceOptions,
    ModelOptions,
    OutputOptions,
    PipelineOptions,
    SavedModelOptions,
)
from arguments.parser import parse_flags
from arguments.video import VideoOptions
from scene.errors import UserError
from splatwright.commands import choose_device, running

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RenderOptions:
    model_path: str = same_as(
        ModelOptions, "model_path", help="a model folder or a splat file", required=True
    )
    iteration: int = same_as(SavedModelOptions, "iteration", in_original=True)
    skip_train: bool = original(False, "leave out the training views")
    skip_test: bool = original(False, "leave out the test views")
    other_cameras: bool = option(False, "-s is not the run's scene: render all its views to other/")
    depth: bool = option(False, "write depth images too")
    quiet: bool = same_as(OutputOptions, "quiet")


GROUPS = {
    "Output": RenderOptions,
    "Video": VideoOptions,
    "Scene (as trained, unless given)": ModelOptions,
    "Rendering": PipelineOptions,
    "Devices": DeviceOptions,
}
COMMON = """model_path source_path resolution iteration skip_train skip_test depth video camera_path
    video_seconds overwrite device"""


def main(argv: list[str] | None = None) -> None:
    flags = parse_flags(argv, GROUPS, about=__doc__, usage="-m MODEL", common=COMMON)
    options, video = build(RenderOptions, flags), build(VideoOptions, flags)
    if options.skip_train and options.skip_test and not video.video:
        raise UserError("--skip_train and --skip_test together leave nothing to render.")
    with running(options.quiet, flags):
        _render(flags, options, video)


def _render(flags: dict[str, Any], options: RenderOptions, video: VideoOptions) -> None:
    from scene.formats import splat_file_at
    from splatwright.evaluation.renders import write_split
    from splatwright.evaluation.saved_model import NO_TEST_VIEWS, SavedModel
    from splatwright.finishing.page.opening import ring_around
    from splatwright.viewer.video import checked_outputs, render_video

    named = Path(options.model_path)
    if splat_file_at(named):
        model = SavedModel.at(named, flags)
    else:
        model = SavedModel.in_folder(named, options.iteration, flags)
    if video.video:
        checked_outputs(video, options.depth, Path(model.settings.source_path or model.file))
    choice = choose_device(flags)
    log.info(choice.describe()[0])
    log.info(f"Rendering {named}" + f" at iteration {model.iteration}" * model.is_save)
    if not model.settings.source_path:  # a video needs cameras, but no photos
        if not video.video:
            raise UserError(
                f"{model.file} does not name its scene. Give the folder with -s to render its "
                "views, or name a file with --video."
            )
        cameras = [view.pinhole for view in model.stored_views()] or ring_around(model.gaussians())
        render_video(model.renderer(choice), cameras, model.background, video, depth=options.depth)
        return
    scene = model.scene()
    for warning in scene.warnings:
        log.warning(warning)
    if options.skip_train and not (scene.test_views or video.video or options.other_cameras):
        raise UserError(NO_TEST_VIEWS)
    renderer = model.renderer(choice)
    if video.video:
        render_video(
            renderer,
            [view.pinhole for view in scene.train_views],
            model.background,
            video,
            origin=scene.origin,
            scene_file=scene.path,
            depth=options.depth,
        )
    elif options.other_cameras:
        write_split(model, renderer, "other", scene.train_views, options.depth)
    else:
        if scene.train_views and not options.skip_train:
            write_split(model, renderer, "train", scene.train_views, options.depth)
        if scene.test_views and not options.skip_test:
            write_split(model, renderer, "test", scene.test_views, options.depth)
            log.info(f"Next: {command_line('metrics', '-m', model.renders_folder)}")
        elif not options.skip_test:
            log.info(NO_TEST_VIEWS)
