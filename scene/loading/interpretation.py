"""Completing and correcting what a reader returned, as a new `Reading` finds or an earlier says."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from scene.errors import UserError
from scene.images.decoding import read_header, read_orientation
from scene.images.faces import faces_of, image_circle
from scene.images.lenses import PANORAMA
from scene.loading import depths, masks
from scene.loading.agreement import OVERRIDE, Judge
from scene.loading.reading import CONVENTIONS, Reading, converted_views
from scene.loading.start import (
    NO_START,
    Start,
    dataset_start,
    placed_in_scene,
    read_start,
    transformed,
)
from scene.loading.survey import sightings
from scene.readers.dataset import Dataset
from scene.readers.files import find_masks
from scene.view import View, same_aspect

if TYPE_CHECKING:
    from scene.loading import SceneOptions


class Interpreter:
    """Changes a dataset's views in place: here their photos, masks and poses; then their depth.

    Each step first decides, unless an `earlier` reading has, and then follows `reading`.
    """

    def __init__(
        self,
        dataset: Dataset,
        root: Path,
        options: "SceneOptions",
        earlier: Reading | None,
        trains: bool,
    ) -> None:
        self.reading = reading = earlier or Reading()
        self._dataset, self._root, self._options = dataset, root, options
        self._is_new, self._trains = earlier is None, trains
        self._originals, self._notes = masks.Originals(root), list[str]()
        dataset.views = [_with_header(view) for view in dataset.views]
        if turned := [view.photo for view in dataset.views if view.orientation != 1]:
            dataset.warnings.append(
                f"{len(turned)} photos, starting with {turned[0]}, fit their camera only as their "
                "EXIF orientation turns them, and are read that way."
            )
        self._add_masks()
        self._judge = Judge(dataset) if self._is_new and not options.no_scene_check else None
        if self._judge and (convention := self._judge.pose_convention()):
            reading.poses = convention
            reading.corrections.append(
                f"The poses in {dataset.path} fit the photos only if they "
                f"{CONVENTIONS[convention].description}, and are read that way."
            )
        if reading.poses:
            dataset.views = converted_views(dataset, reading.poses)
        if self._judge and trains:
            self._judge.require_fitting_poses()

    def notes(self) -> list[str]:
        """Lines for the scene's summary."""
        if self._judge:
            return [*self._notes, self._judge.describe()]
        why = "--no_scene_check" if self._is_new else "the scene is read as the model's run read it"
        return [*self._notes, f"Check: none, as {why}" + " asks" * self._is_new]

    def own_start(self, warnings: list[str]) -> Start:
        """The scene's points, in the cameras' frame; none for a trained model."""
        dataset, reading = self._dataset, self.reading
        if self._is_new:
            reading.points_found = dataset.points_are_unlisted and bool(dataset.points)
        came_later = dataset.points_are_unlisted and not reading.points_found
        if not self._trains or reading.points_left_out or came_later:
            return NO_START
        start = dataset_start(dataset, warnings)
        if self._judge and start.path:
            matrix = self._judge.cloud_frame(start.xyz, start.rgb)
            if matrix is None and dataset.points_are_unlisted:
                matrix = None if any(map(len, sightings(dataset.views, start.xyz))) else np.zeros(9)
            if matrix is not None and not matrix.any():
                reading.points_left_out = True
                reading.corrections.append(f"{self._misplaced(start)} Its points are left out.")
                return NO_START
            reading.points_matrix = self._told(start, matrix)
        start = transformed(start, reading.points_matrix)
        if self._judge:
            self._judge.require_fitting_lens(start.xyz, start.rgb, self._originals)
        return start

    def named_start(self, path: Path, origin: np.ndarray) -> Start:
        """The start that --init_ply names, in the cameras' frame."""
        start = placed_in_scene(read_start(path, self._dataset.warnings), origin)
        if self._judge:
            matrix = self._judge.cloud_frame(start.xyz, start.rgb)
            if matrix is not None and not matrix.any():
                raise UserError(
                    f"{self._misplaced(start)} Align it with them, or leave --init_ply out. "
                    + OVERRIDE
                )
            self.reading.start_matrix = self._told(start, matrix)
        return transformed(start, self.reading.start_matrix)

    def add_depth(self, start: Start) -> None:
        """Give the views their depth maps, whose kind and unit the scene's surfaces show."""
        dataset, reading, name = self._dataset, self.reading, self._options.depths
        folder = self._root / name if name else None
        if not self._trains:
            dataset.views = depths.with_depths(dataset, None, 0.0)
            return
        is_undecided = self._is_new or (
            reading.depths != Path(name).name and not reading.older_rules
        )
        if is_undecided and (folder or any(view.depth for view in dataset.views)):
            points = (self._judge or Judge(dataset)).surface_points(start.xyz, start.rgb)
            reading.depths = Path(name).name
            reading.depth_scale = (
                depths.folder_scale(dataset.views, folder, points)
                if folder
                else depths.listed_scale(dataset.views, points, reading.corrections.append)
            )
        dataset.views = depths.with_depths(dataset, folder, reading.depth_scale)
        if first := next((view.depth for view in dataset.views if view.depth), None):
            unit = f"depth, in steps of {first.scale:.4g} of the scene's units"
            kind = unit if first.metric else "inverse depth"
            self._notes.append(f"Depth: the maps in {first.path.parent} hold {kind}")

    def with_faces(self) -> list[View]:
        """The views, with each panorama or wide fisheye replaced by its faces."""
        views, circles = self._dataset.views, self.reading.circles
        wide: dict[str, list[View]] = {}
        for view in () if self.reading.older_rules else views:
            if view.lens.model not in ("PINHOLE", PANORAMA) and faces_of(view.lens):
                wide.setdefault(_size_of(view), []).append(view)
        if self._is_new:
            measured = {size: image_circle(alike) for size, alike in wide.items()}
            circles |= {size: radius for size, radius in measured.items() if radius < math.inf}
        shared = []
        for view in views:
            is_panorama = view.lens.model == PANORAMA
            is_split = is_panorama or (wide and _size_of(view) in wide)
            faces = faces_of(view.lens, circles.get(_size_of(view), math.inf)) if is_split else ()
            shared += [
                replace(
                    view,
                    name=f"{view.name}#{face.name}",
                    rotation=view.rotation @ np.array(face.axes).T,
                    face=face,
                    # Depth counts along the photo's axis, and a panorama has none.
                    depth=view.depth if face.name == "front" and not is_panorama else None,
                )
                for face in faces
            ] or [view]
        if wide:
            count = sum(map(len, wide.values()))
            self._notes.append(
                f"Fisheyes: {count} photos are covered by {count + len(shared) - len(views)} views"
            )
        return shared

    def _add_masks(self) -> None:
        dataset, reading, options = self._dataset, self.reading, self._options
        found = [None if options.no_masks else view.mask for view in dataset.views]
        if options.masks:
            found = find_masks(dataset.views, self._root / options.masks)
            if not any(found) and (photo := dataset.views[0].photo):
                raise UserError(
                    f"--masks: {self._root / options.masks} holds no mask for any photo. "
                    f"That of {photo.name} is {photo.name}.png or {photo.stem}.png."
                )
        elif not (options.no_masks or any(found)):
            if self._is_new:
                reading.masks = masks.find_place(dataset, self._root)
            found = masks.masks_in(dataset, self._root, reading.masks) if reading.masks else found
        originals = None if reading.older_rules else self._originals
        dataset.views = masks.with_masks(dataset, found, originals)
        if not (used := [view.mask for view in dataset.views if view.mask]):
            return
        if len(used) < (count := len(found)):
            dataset.warnings.append(
                f"{len(used)} of {count} images have a mask; the other {count - len(used)} train "
                "unmasked."
            )
        self._notes.append(
            f"Masks: {len(used)} from {used[0].path.parent}"
            + ", undistorted as their photos were" * bool(used[0].lens)
            + f". {'White' if used[0].inverted else 'Black'} hides a pixel"
            + ", and the model will be empty there" * (options.mask_mode == "isolate")
            + "; --no_masks declines them" * (not options.masks)
        )

    def _misplaced(self, start: Start) -> str:
        return (
            f"{start.path} does not lie on what the photos show: it is in another frame than the "
            f"cameras in {self._dataset.path}, turned, moved or scaled."
        )

    def _told(self, start: Start, matrix: np.ndarray | None) -> list[float] | None:
        """Say that a cloud is corrected by this matrix, if there is one, and return its numbers."""
        if matrix is None:
            return None
        axes = np.abs(matrix).argmax(axis=1)
        terms = [
            {1: "", -1: "-"}.get(row[axis], f"{row[axis]:g} ") + "xyz"[axis]
            for row, axis in zip(matrix, axes, strict=True)
        ]
        self.reading.corrections.append(
            f"{start.path} is in another frame than the cameras. It fits the photos with (x, y, z) "
            f"changed to ({', '.join(terms)}), and is read that way."
        )
        return [*map(float, matrix.flat)]


def _size_of(view: View) -> str:
    return "{}x{}".format(*view.lens.size)


def _with_header(view: View) -> View:
    """The view with its photo's header. The stored pixels come before EXIF's orientation."""
    assert view.photo
    (size, has_alpha, _, stops), lens, orientation = read_header(view.photo), view.lens, 1
    if not same_aspect(size, lens.size):
        sideways = same_aspect(size[::-1], lens.size)
        if not sideways or (orientation := read_orientation(view.photo)) <= 4:
            cause = "turned" if sideways else "cropped or stretched"
            raise UserError(
                f"{view.photo} is {size[0]}x{size[1]}, but its camera is {lens.width}x"
                f"{lens.height}: the photo was {cause} after its pose was found"
                + ("." if sideways else ", or is the original of an undistorted one.")
            )
        size = size[::-1]
    return replace(view, photo_size=size, has_alpha=has_alpha, orientation=orientation, stops=stops)
