"""A tiny clean scene: a ray-traced, textured ball on a disc, seen from a ring of cameras."""

import json
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

BALL_RADIUS, DISC_RADIUS, RING_RADIUS = 0.9, 1.7, 4.0
MODEL_IDS = {"SIMPLE_PINHOLE": 0, "PINHOLE": 1, "SIMPLE_RADIAL": 2, "RADIAL": 3, "OPENCV": 4}


def texture(points):
    waves = np.array([[3.0, 1.0, -2.0], [-1.0, 4.0, 1.5], [2.0, -1.5, 4.5]])
    return 0.5 + 0.4 * np.sin(points @ waves.T + [0.0, 2.0, 4.0])


def trace(position, directions):
    """The colour (black where nothing is hit) and the multiple of each direction that hits."""
    a, b = (directions**2).sum(-1), directions @ position
    with np.errstate(invalid="ignore", divide="ignore"):
        ball = (-b - np.sqrt(b**2 - a * (position @ position - BALL_RADIUS**2))) / a
        disc = (-BALL_RADIUS - position[2]) / directions[..., 2]
        reach = np.linalg.norm((position + disc[..., None] * directions)[..., :2], axis=-1)
    disc = np.where((disc > 0) & (reach < DISC_RADIUS), disc, np.inf)
    depth = np.minimum(np.where(ball > 0, ball, np.inf), disc)
    hit = np.isfinite(depth)[..., None]
    return texture(position + np.where(hit, depth[..., None], 0) * directions) * hit, depth


def ring_pose(angle):
    """Camera-to-world rotation in COLMAP's axes, and position."""
    position = np.array([np.cos(angle), np.sin(angle), 0.4 + 0.15 * np.sin(3 * angle)])
    forward = -position / np.linalg.norm(position)
    right = np.cross(forward, [0.0, 0.0, 1.0])
    right /= np.linalg.norm(right)
    return np.stack([right, np.cross(forward, right), forward], axis=1), -RING_RADIUS * forward


def quaternion(rotation):
    """(w, x, y, z), as the leading eigenvector of Bar-Itzhack's matrix."""
    (a, b, c), (d, e, f), (g, h, i) = rotation
    lower = [
        [a + e + i, 0, 0, 0],
        [h - f, a - e - i, 0, 0],
        [c - g, b + d, e - a - i, 0],
        [d - b, c + g, f + h, i - a - e],
    ]
    return np.linalg.eigh(np.array(lower))[1][:, -1]


@dataclass
class Photo:
    name: str
    rotation: np.ndarray  # camera to world
    position: np.ndarray
    pixels: np.ndarray  # [H, W, 3] uint8, or 4 channels
    depth: np.ndarray  # [H, W], infinite on the background
    camera_id: int = 1


@dataclass
class TinyScene:
    """Change any field, then write it."""

    cameras: dict  # id -> (model, width, height, parameters)
    photos: list
    points: np.ndarray
    colors: np.ndarray  # uint8

    def write_images(self, folder):
        for photo in self.photos:
            path = Path(folder, photo.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(photo.pixels).save(path)

    def write(self, folder, binary=False, model_folder="sparse/0"):
        self.write_images(Path(folder, "images"))
        self.write_model(Path(folder, model_folder), binary)
        return Path(folder)

    def write_model(self, folder, binary=False):
        folder.mkdir(parents=True, exist_ok=True)
        images = [
            (i, *quaternion(p.rotation.T), *(-p.rotation.T @ p.position), p.camera_id, p.name)
            for i, p in enumerate(self.photos, 1)
        ]
        points = [
            (i, *xyz, *rgb, 0.5)
            for i, (xyz, rgb) in enumerate(zip(self.points, self.colors, strict=True), 1)
        ]
        if binary:
            cameras = [
                struct.pack(f"<IiQQ{len(values)}d", i, MODEL_IDS[model], w, h, *values)
                for i, (model, w, h, values) in self.cameras.items()
            ]
            images = [struct.pack("<I7dI", *r[:-1]) + r[-1].encode() + bytes(9) for r in images]
            points = [struct.pack("<Q3d3BdQ", *row, 0) for row in points]
        else:
            cameras = [_line((i, *c[:3], *c[3])) for i, c in self.cameras.items()]
            images = [_line(row) + b"\n" for row in images]
            points = [_line(row) for row in points]
        for name, rows in {"cameras": cameras, "images": images, "points3D": points}.items():
            head = struct.pack("<Q", len(rows)) if binary else f"# {name}\n".encode()
            (folder / f"{name}.{'bin' if binary else 'txt'}").write_bytes(head + b"".join(rows))

    def transforms(self, photos=None):
        """The content of a nerfstudio transforms.json, for photos in images/."""
        _, width, height, (fx, fy, cx, cy) = self.cameras[1]
        frames = []
        for photo in self.photos if photos is None else photos:
            matrix = np.eye(4)
            matrix[:3] = np.column_stack([photo.rotation * [1, -1, -1], photo.position])
            frames.append(
                {"file_path": f"images/{photo.name}", "transform_matrix": matrix.tolist()}
            )
        lens = {"fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy, "w": width, "h": height}
        return {**lens, "frames": frames}

    def write_blender(self, folder):
        """Every 8th view is a test view. There are no starting points."""
        self.write_images(Path(folder, "images"))
        train = [photo for i, photo in enumerate(self.photos) if i % 8]
        for split, photos in {"train": train, "test": self.photos[::8]}.items():
            full = self.transforms(photos)
            for frame in full["frames"]:
                frame["file_path"] = "./" + frame["file_path"].removesuffix(".png")
            angle = 2 * np.arctan(full["w"] / (2 * full["fl_x"]))
            text = json.dumps({"camera_angle_x": angle, "frames": full["frames"]}, indent=1)
            Path(folder, f"transforms_{split}.json").write_text(text)
        return Path(folder)


def _line(values):
    return " ".join(map(str, values)).encode() + b"\n"


def make_scene(views=12, width=48, height=36, points=300, alpha=False):
    """With `alpha` the photos are RGBA, with junk colour under the transparent background."""
    focal = 1.1 * width
    x, y = np.meshgrid(np.arange(width) + 0.5 - width / 2, np.arange(height) + 0.5 - height / 2)
    rays = np.stack([x / focal, y / focal, np.ones_like(x)], axis=-1)
    photos = []
    for index in range(views):
        rotation, position = ring_pose(2 * np.pi * index / views + 0.1)
        color, depth = trace(position, rays @ rotation.T)
        pixels = np.rint(255 * color).astype(np.uint8)
        if alpha:
            pixels = np.dstack([pixels, np.full_like(pixels[..., 0], 255)])
            pixels[np.isinf(depth)] = (255, 0, 255, 0)
        photos.append(Photo(f"{index:03}.png", rotation, position, pixels, depth))
    random = np.random.default_rng(0)
    xyz = random.normal(size=(points, 3))
    xyz *= BALL_RADIUS / np.linalg.norm(xyz, axis=1, keepdims=True)
    xyz[::2] = xyz[::2] * [DISC_RADIUS / BALL_RADIUS] * [1, 1, 0] - [0, 0, BALL_RADIUS]
    camera = ("PINHOLE", width, height, (focal, focal, width / 2, height / 2))
    return TinyScene({1: camera}, photos, xyz, np.rint(255 * texture(xyz)).astype(np.uint8))


def write_scene(folder, binary=False, **options):
    """Write a clean COLMAP scene and return its folder. The options are `make_scene`'s."""
    return make_scene(**options).write(folder, binary)


def write_deep_png(path, values):
    """[H, W, 1 to 4 channels] at 16 bits, which Pillow cannot write in colour."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    height, width, channels = values.shape
    head = struct.pack(">IIBB3x", width, height, 16, [0, 4, 2, 6][channels - 1])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + head, b"IDAT" + zlib.compress(rows), b"IEND"]
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
