"""A `TinyScene` in the layouts of other programs. Each writer returns the file with the poses."""

import json
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import lzfse
import numpy as np
import OpenEXR
from PIL import Image

from scene.formats.ply_elements import write_points
from tests.support.scenes import make_scene, quaternion

TO_OPENGL = [1, -1, -1]


def words(values, separator=" "):
    return separator.join(map(repr, np.ravel(values).astype(float).tolist()))


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def _pinhole(tiny):
    _, width, height, (fx, _, cx, cy) = tiny.cameras[1]
    return width, height, fx, cx, cy


def metashape_camera(photo, attributes="", sensor=0):
    matrix = np.vstack([np.column_stack([photo.rotation, photo.position]), [0, 0, 0, 1]])
    return (
        f'<camera sensor_id="{sensor}" label="{Path(photo.name).stem}" {attributes}>'
        f"<transform>{words(matrix)}</transform></camera>\n"
    )


def write_metashape(tiny, folder, cameras=None, rest=""):
    """`cameras` and `rest` are XML: the content of <cameras>, and more for the chunk."""
    width, height, focal, cx, cy = _pinhole(tiny)
    tiny.write_images(folder / "images")
    write_points(folder / "cloud.ply", tiny.points, tiny.colors)
    size = f'<resolution width="{width}" height="{height}"/>'
    return _write(
        folder / "cameras.xml",
        f"""<?xml version="1.0" encoding="UTF-8"?>
<document version="2.0.0"><chunk label="Chunk 1" enabled="true">
<sensors><sensor id="0" type="frame">{size}
<calibration type="frame" class="initial">{size}<f>1</f></calibration>
<calibration type="frame" class="adjusted">{size}
<f>{focal}</f><cx>{cx - width / 2}</cx><cy>{cy - height / 2}</cy></calibration>
</sensor></sensors>
<cameras>{cameras or "".join(map(metashape_camera, tiny.photos))}</cameras>
{rest}</chunk></document>
""",
    )


def _realityscan_lens(tiny):
    width, height, focal, cx, cy = _pinhole(tiny)
    return (np.array([36 * focal, cx - width / 2, cy - height / 2]) / max(width, height)).tolist()


def write_realityscan_csv(tiny, folder):
    tiny.write_images(folder)
    write_points(folder / "cloud.ply", tiny.points, tiny.colors)
    lines = ["#name,x,y,alt,heading,pitch,roll,f,px,py,k1,k2,k3,k4,t1,t2"]
    for photo in tiny.photos:
        r = photo.rotation * TO_OPENGL
        angles = np.arctan2(r[0, 1], r[1, 1]), np.arcsin(r[2, 1]), np.arctan2(-r[2, 0], r[2, 2])
        numbers = [*photo.position, *np.degrees(angles), *_realityscan_lens(tiny)]
        lines.append(f"{photo.name},{words(numbers, ',')},0,0,0,0,0,0")
    return _write(folder / "cameras.csv", "\n".join(lines) + "\n")


def write_realityscan_xmp(tiny, folder):
    tiny.write_images(folder)
    write_points(folder / "cloud.ply", tiny.points, tiny.colors)
    focal, u, v = _realityscan_lens(tiny)
    for photo in reversed(tiny.photos):
        path = _write(
            (folder / photo.name).with_suffix(".xmp"),
            f"""<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:xcr="http://www.capturingreality.com/ns/xcr/1.1#" xcr:Coordinates="absolute"
 xcr:DistortionModel="brown3" xcr:DistortionCoeficients="0 0 0 0 0 0" xcr:Skew="0"
 xcr:FocalLength35mm="{focal}" xcr:PrincipalPointU="{u}" xcr:PrincipalPointV="{v}"
 xcr:AspectRatio="1" xcr:Rotation="{words(photo.rotation.T)}">
<xcr:Position>{words(photo.position)}</xcr:Position>
</rdf:Description></rdf:RDF></x:xmpmeta>
""",
        )
    return path


def write_polycam(tiny, folder, prefix=""):
    width, height, focal, cx, cy = _pinhole(tiny)
    tiny.write_images(folder / f"keyframes/{prefix}images")
    for photo in reversed(tiny.photos):
        matrix = np.column_stack([photo.rotation * TO_OPENGL, photo.position])
        values = {"fx": focal, "fy": focal, "cx": cx, "cy": cy, "width": width, "height": height}
        values |= {f"t_{row}{column}": value for (row, column), value in np.ndenumerate(matrix)}
        path = folder / f"keyframes/{prefix}cameras/{Path(photo.name).stem}.json"
        _write(path, json.dumps(values, indent=1))
    return path


def write_record3d(tiny, folder, photos="rgb", name="metadata.json"):
    width, height, focal, cx, cy = _pinhole(tiny)
    (folder / photos).mkdir(parents=True)
    poses = []
    for index, photo in enumerate(tiny.photos):
        Image.fromarray(photo.pixels).save(folder / photos / f"{index}.png")
        poses.append([*np.roll(quaternion(photo.rotation * TO_OPENGL), -1), *photo.position])
    content = {"w": width, "h": height, "K": [focal, 0, 0, 0, focal, 0, cx, cy, 1], "poses": poses}
    return _write(folder / name, json.dumps(content))


def _measured(tiny):
    """Each photo's depth at half size, and its confidence. The background has a wrong guess."""
    for small in make_scene(len(tiny.photos), *(side // 2 for side in tiny.cameras[1][1:3])).photos:
        hit = np.isfinite(small.depth)
        yield np.where(hit, small.depth, 9).astype(np.float32), 2 * hit.astype(np.uint8)


def write_polycam_with_depth(tiny, folder):
    write_polycam(tiny, folder)
    for photo, (metres, confidence) in zip(tiny.photos, _measured(tiny), strict=True):
        planes = {"depth": np.rint(1000 * metres).astype(np.uint16), "confidence": 127 * confidence}
        for name, plane in planes.items():
            (folder / "keyframes" / name).mkdir(exist_ok=True)
            Image.fromarray(plane).save(folder / "keyframes" / name / photo.name)


def write_exr_sequence(tiny, folder):
    write_record3d(tiny, folder)
    (folder / "depth").mkdir()
    for index, (metres, confidence) in enumerate(_measured(tiny)):
        red = np.where(confidence, metres, np.float32("nan"))
        channels = {"B": np.zeros_like(red), "G": np.zeros_like(red), "R": red}
        OpenEXR.File({}, channels).write(str(folder / f"depth/{index}.exr"))


def write_r3d(tiny, folder):
    write_record3d(tiny, folder, "rgbd", "metadata")
    for index, planes in enumerate(_measured(tiny)):
        for suffix, plane in zip(("depth", "conf"), planes, strict=True):
            (folder / f"rgbd/{index}.{suffix}").write_bytes(lzfse.compress(plane.tobytes()))


def write_opensfm(tiny, folder):
    width, height, focal, cx, cy = _pinhole(tiny)
    tiny.write_images(folder / "images")
    side = max(width, height)
    camera = {"projection_type": "brown", "width": width, "height": height, "k1": 0}
    camera |= {"focal_x": focal / side, "focal_y": focal / side}
    camera |= {"c_x": (cx - width / 2) / side, "c_y": (cy - height / 2) / side}
    shots = {}
    for photo in reversed(tiny.photos):
        w, *axis = quaternion(photo.rotation.T)
        sine = np.linalg.norm(axis)
        shots[photo.name] = {
            "camera": "lens",
            "rotation": (2 * np.arctan2(sine, w) / sine * np.array(axis)).tolist(),
            "translation": (-photo.rotation.T @ photo.position).tolist(),
        }
    points = {
        str(index): {"coordinates": xyz.tolist(), "color": rgb.astype(float).tolist()}
        for index, (xyz, rgb) in enumerate(zip(tiny.points, tiny.colors, strict=True))
    }
    content = [{"cameras": {"lens": camera}, "shots": shots, "points": points}]
    return _write(folder / "reconstruction.json", json.dumps(content))


def write_llff(tiny, folder):
    """The stated size is four times the photos', as where only smaller copies are kept."""
    width, height, focal, _, _ = _pinhole(tiny)
    tiny.write_images(folder / "images")
    rows = []
    for photo in tiny.photos:
        right, down, forward = photo.rotation.T
        columns = down, right, -forward, photo.position, 4 * np.array([height, width, focal])
        rows.append([*np.column_stack(columns).ravel(), 2.0, 6.0])
    np.save(folder / "poses_bounds.npy", rows)
    return folder / "poses_bounds.npy"


def write_zip(folder, path, prefix="", compression=ZIP_DEFLATED):
    with ZipFile(path, "a", compression) as archive:
        for file in sorted(folder.rglob("*")):
            member = ZipInfo(prefix + file.relative_to(folder).as_posix() + "/" * file.is_dir())
            archive.writestr(member, b"" if file.is_dir() else file.read_bytes(), compression)
    return path


WRITERS = {
    "cameras.xml": write_metashape,
    "cameras.csv": write_realityscan_csv,
    "000.xmp": write_realityscan_xmp,
    "keyframes/cameras/000.json": write_polycam,
    "metadata.json": write_record3d,
    "reconstruction.json": write_opensfm,
    "poses_bounds.npy": write_llff,
}
DEPTH_WRITERS = {"depth/0.exr": write_exr_sequence, "rgbd/0.depth": write_r3d}
