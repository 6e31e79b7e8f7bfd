"""Agisoft Metashape's and PhotoScan's camera XML (File > Export > Export Cameras)."""

from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from scene.errors import UserError
from scene.formats.ply_elements import read_points
from scene.images.lenses import PANORAMA, brown_lens, checked_lens
from scene.readers.dataset import Dataset, Points
from scene.readers.exports import (
    by_name,
    files_in,
    find_cloud,
    head_of,
    largest_part,
    locate_photos,
    only_listing,
    posed_views,
)
from scene.storage.text import read_xml, text_numbers, to_integer
from scene.view import Lens

_MODELS = {
    "frame": "BROWN",
    "fisheye": "BROWN_FISHEYE",
    "equidistant_fisheye": "BROWN_FISHEYE",
    "equisolid_fisheye": "BROWN_EQUISOLID_FISHEYE",
}
_FARTHEST_POINTS = 1e5  # metres from georeferenced cameras


class _Aligned(NamedTuple):
    """A <camera> that is enabled and has a pose."""

    element: Element
    group: str
    chunk: Element
    to_world: Element | None  # the <transform> of its component or chunk


def find(source: Path) -> Path | None:
    return next(iter(_documents(source)), None)


def read(found: Path, source: Path, images: str) -> Dataset:
    """The views of the largest chunk or component, in the order of their names."""
    roots = {path: read_xml(path) for path in _documents(source)}
    # An export of markers or masks has a chunk too, but no poses.
    posed = [path for path, root in roots.items() if root.find(".//camera/transform") is not None]
    path = only_listing(posed or [found])
    warnings: list[str] = []
    parts = [part for chunk in roots[path].iter("chunk") for part in _parts(path, chunk, warnings)]
    cameras = largest_part(path, parts, "chunks or components", warnings)
    chunk = cameras[0].chunk
    sensors = {sensor.get("id"): sensor for sensor in chunk.iterfind("sensors/sensor")}
    labels = [camera.element.get("label", "") for camera in cameras]

    @cache
    def lens(sensor_id: str | None) -> Lens:
        if sensor_id not in sensors:
            raise UserError(f"{path}: a camera uses sensor {sensor_id}, which the file lacks.")
        return _lens(f"{path}: sensor {sensor_id}", sensors[sensor_id])

    lenses = [lens(camera.element.get("sensor_id")) for camera in cameras]
    poses = np.array([_pose(path, camera) for camera in cameras])
    photos = locate_photos(path, path.parent, images, labels, [c.group for c in cameras])
    dataset = Dataset(path, by_name(posed_views(path, photos, poses, lenses)), warnings=warnings)
    dataset.points = cloud = find_cloud(path, warnings)
    if cloud and _is_georeferenced(chunk):
        dataset.points = partial(_geocentric_points, cloud, dataset.views[0].position, warnings)
    return dataset


def _documents(source: Path) -> list[Path]:
    return [path for path in files_in(source, ".xml") if b"<chunk" in head_of(path)]


def _parts(path: Path, chunk: Element, warnings: list[str]) -> list[list[_Aligned]]:
    """A chunk's usable cameras, in lists that share their coordinates."""
    if not _is_enabled(chunk):
        return []
    components = {c.get("id"): c.find("transform") for c in chunk.iterfind("components/component")}
    groups = {camera: group.get("label", "") for group in chunk.iter("group") for camera in group}
    # Every component has a transform of some kind. Only measured positions tie them together.
    is_tied = _is_georeferenced(chunk) or chunk.find(".//reference[@x]") is not None
    cameras = [c for c in chunk.iterfind("cameras//camera") if c.get("type") != "keyframe"]
    parts, chunk_to_world = defaultdict(list), chunk.find("transform")
    for camera in cameras:
        if _is_enabled(camera) and camera.find("transform") is not None:
            component = camera.get("component_id")
            own = components.get(component)
            to_world = chunk_to_world if own is None else own
            part = "world" if is_tied and own is not None else component
            parts[part].append(_Aligned(camera, groups.get(camera, ""), chunk, to_world))
    if unused := len(cameras) - sum(map(len, parts.values())):
        warnings.append(
            f"{path}: {unused} of {len(cameras)} cameras are disabled or have no pose, and are "
            "not used."
        )
    return list(parts.values())


def _is_enabled(element: Element) -> bool:
    return element.get("enabled", "true").strip().lower() not in ("false", "0")


def _is_georeferenced(chunk: Element) -> bool:
    """Whether the chunk's world is the Earth. Its transform then gives geocentric metres."""
    system = chunk.findtext("reference", "").strip()
    return bool(system) and not system.startswith("LOCAL_CS")


def _pose(path: Path, camera: _Aligned) -> np.ndarray:
    """[3, 4], camera to world."""
    where = f"{path}: camera {camera.element.get('label')}"
    pose = text_numbers(where, "transform", camera.element.findtext("transform"), 16)
    pose = pose.reshape(4, 4)[:3]
    if (transform := camera.to_world) is None:
        return pose
    where = f"{path}: the chunk's transform"
    rotation, translation, scale = (
        text_numbers(where, key, transform.findtext(key, usual), len(usual.split()))
        for key, usual in (
            ("rotation", "1 0 0 0 1 0 0 0 1"),
            ("translation", "0 0 0"),
            ("scale", "1"),
        )
    )
    pose = scale * rotation.reshape(3, 3) @ pose
    pose[:, 3] += translation
    return pose


def _lens(where: str, sensor: Element) -> Lens:
    calibrations = sensor.findall("calibration")
    adjusted = [element for element in calibrations if element.get("class") == "adjusted"]
    calibration = next(iter(adjusted + calibrations), sensor)
    width, height = _resolution(where, calibration, sensor)
    kind = calibration.get("type") or sensor.get("type", "frame")
    if kind == "spherical":
        return checked_lens(where, PANORAMA, width, height, (width, height))
    if kind not in _MODELS:
        raise UserError(
            f"{where} is of the type {kind[:40]}. Read are {', '.join(_MODELS)} and spherical."
        )

    def number(key: str) -> float:
        return float(text_numbers(where, key, calibration.findtext(key, "0"), 1)[0])

    p1, p2, p3, p4 = map(number, ("p1", "p2", "p3", "p4"))
    if calibration.find("f") is not None:
        focals, skew = (number("f") + number("b1"), number("f")), number("b2")
        centre, (p1, p2) = (width / 2 + number("cx"), height / 2 + number("cy")), (p2, p1)
    elif calibration.find("fx") is not None:  # early PhotoScan, which follows OpenCV
        focals, skew = (number("fx"), number("fy")), number("skew")
        centre = number("cx"), number("cy")
    else:
        raise UserError(f"{where} has no calibration. Align the photos, then export.")
    radial = [number(f"k{index}") for index in range(1, 5)]
    size = width, height
    return brown_lens(where, size, focals, centre, radial, (p1, p2, p3, p4), skew, _MODELS[kind])


def _resolution(where: str, *elements: Element) -> tuple[int, int]:
    size = next((size for element in elements for size in element.iterfind("resolution")), None)
    if size is None:
        raise UserError(f"{where} has no resolution.")
    try:
        return to_integer(size.get("width", "")), to_integer(size.get("height", ""))
    except ValueError as error:
        raise UserError(f"{where}: in its resolution, {error}.") from None


def _geocentric_points(cloud: Path, camera: np.ndarray, warnings: list[str]) -> Points:
    """A cloud's points, or none if it is in the map's coordinates, as Metashape proposes."""
    xyz, rgb = read_points(cloud)
    if (np.abs(xyz - camera) < _FARTHEST_POINTS).all(axis=1).any():
        return Points(xyz, rgb, cloud)
    warnings.append(
        f"{cloud} is not used: the cameras are georeferenced, and it is not in their coordinates. "
        "Export it in WGS 84 geocentric (EPSG::4978)."
    )
    return Points(xyz[:0], rgb[:0])
