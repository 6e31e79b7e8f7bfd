"""Write a generated aerial survey: a grid of views, each of a small part of a hilly patchwork.

    python -m benchmarks.aerial_scene FOLDER [--side 45] [--width 400]

It tests recipes where the extent is many times the viewing distance and each view is seldom seen.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from diff_gaussian_rasterization.backends import choose
from scene.formats.ply import write_points

ALTITUDE, SPACING, TILT = 1.0, 0.2, 0.3
POINTS_PER_VIEW = 100
SAMPLES = 2  # a side, in each pixel


def height_at(ground: Tensor) -> Tensor:
    x, y = ground.unbind(-1)
    return 0.1 * (2.1 * x + y.cos()).sin() * (1.7 * y).cos() + 0.02 * (9 * x - 7 * y).sin()


def color_at(ground: Tensor, palette: Tensor) -> Tensor:
    """Fields with crooked borders, and ever smaller and fainter patches on them."""
    color = torch.full((*ground.shape[:-1], 3), 0.45, device=ground.device)
    for octave in range(4):
        scaled = ground * (3 * 2.7**octave) + 17 * octave
        cells = (scaled + 0.35 * (1.9 * scaled.flip(-1)).sin()).floor().long()
        names = (cells[..., 0] * 73856093 ^ cells[..., 1] * 19349663) % len(palette)
        color += 0.13 * 0.65**octave * palette[names]
    return color.clamp_(0, 1)


def photograph(pose: Tensor, width: int, height: int, palette: Tensor) -> np.ndarray:
    """`pose` is camera-to-world, with y up and z back. The focal length equals the width."""
    x, y = (
        ((torch.arange(SAMPLES * size, device=pose.device) + 0.5) / SAMPLES - size / 2) / width
        for size in (width, height)
    )
    rays = x[None, :, None] * pose[:3, 0] - y[:, None, None] * pose[:3, 1] - pose[:3, 2]
    slopes, eye = rays[..., :2] / -rays[..., 2:], pose[:3, 3]
    ground = eye[:2] + eye[2] * slopes
    for _ in range(10):  # converges, since the hills are less steep than any ray
        ground = eye[:2] + (eye[2] - height_at(ground))[..., None] * slopes
    color = color_at(ground, palette).view(height, SAMPLES, width, SAMPLES, 3).mean((1, 3))
    return (255 * color).round().byte().cpu().numpy()


def write_aerial_scene(folder: Path, side: int, width: int, device: torch.device) -> None:
    random = np.random.default_rng(0)
    shades = random.normal(size=(4093, 1)) + 0.5 * random.normal(size=(4093, 3))
    palette = torch.tensor(shades, dtype=torch.float32, device=device)
    height = width * 3 // 4
    (folder / "images").mkdir(parents=True, exist_ok=True)
    frames, saves = [], []
    with ThreadPoolExecutor() as pool:
        for index in range(side * side):
            back = np.array([*random.uniform(-TILT, TILT, 2), 1])
            up = np.cross(back, [1, 0, 0])
            axes = np.stack([np.cross(up, back), up, back], axis=1)
            pose = np.eye(4)
            pose[:3, :3] = axes / np.linalg.norm(axes, axis=0)
            pose[:3, 3] = [*(SPACING * np.array(divmod(index, side))), ALTITUDE]
            pixels = photograph(palette.new_tensor(pose), width, height, palette)
            name = f"images/{index:05}.jpg"
            frames.append({"file_path": name, "transform_matrix": pose.tolist()})
            saves.append(pool.submit(Image.fromarray(pixels).save, folder / name, quality=95))
    for save in saves:
        save.result()
    places = random.uniform(-0.5, SPACING * side + 0.3, (POINTS_PER_VIEW * side * side, 2))
    ground = palette.new_tensor(places)
    points = torch.cat([ground, height_at(ground)[:, None]], dim=1).cpu().numpy()
    write_points(folder / "points.ply", points, (255 * color_at(ground, palette)).cpu().numpy())
    lens = {"w": width, "h": height, "fl_x": width, "fl_y": width}
    transforms = {**lens, "ply_file_path": "points.ply", "frames": frames}
    (folder / "transforms.json").write_text(json.dumps(transforms))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--side", type=int, default=45, help="views along each side of the grid")
    parser.add_argument("--width", type=int, default=400, help="of each photo")
    args = parser.parse_args()
    write_aerial_scene(args.folder, args.side, args.width, choose().device)


if __name__ == "__main__":
    main()
