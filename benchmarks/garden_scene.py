"""Write a generated outdoor scene, or its centrepiece alone as an object scene.

    python -m benchmarks.garden_scene FOLDER [--object] [--views 184] [--width 1440]

Grass, leaves and gravel are finer than a pixel, so the default recipe grows to millions of
Gaussians, as on real outdoor photos. The world is itself made of small opaque Gaussians, drawn at
twice the resolution. The photos have noise, and slight errors of pose and exposure.
"""

import argparse
import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from diff_gaussian_rasterization.backends import choose
from diff_gaussian_rasterization.fused.factory import make_renderer
from diff_gaussian_rasterization.fused.frames import Frame
from diff_gaussian_rasterization.fused.raw import RawGaussians
from diff_gaussian_rasterization.views import PinholeView
from scene.formats.ply import write_points

SH_C0 = 0.28209479177387814
SKY = (0.72, 0.8, 0.9)
TARGET = np.array([0, 0, 0.7])
FOCAL_PER_WIDTH = 0.8
POINTS_PER_VIEW = 600
SAMPLES = 2  # a side, in each pixel
NOISE, EXPOSURE_ERROR, AIM_ERROR_PIXELS = 1.5 / 255, 0.015, 0.25


def pattern(points: Tensor, frequency: float, octaves: int) -> Tensor:
    """[n, 1] of about -1..1, with ever finer and fainter waves."""
    total = torch.zeros_like(points[:, :1])
    for octave in range(octaves):
        scaled = points * (frequency * 2.3**octave) + 11 * octave
        bent = scaled + 1.3 * (0.7 * scaled.roll(1, 1) + 0.9 * scaled.roll(2, 1)).sin()
        total += 0.4 * 0.75**octave * bent.sin().sum(1, keepdim=True)
    return total


def flakes(
    points: Tensor, axes: Tensor, sizes: Tensor, colors: Tensor, gloss: float = 0.03
) -> RawGaussians:
    """Opaque Gaussians with their z along `axes`, and a colour that varies with the view."""
    x, y, z = normalize(axes).unbind(1)
    return RawGaussians(
        points,
        ((colors.clamp(0, 1) - 0.5) / SH_C0)[:, None],
        gloss * normalize(axes)[:, [1, 2, 0], None].expand(-1, 3, 3) / SH_C0,
        torch.full_like(points[:, :1], 4.0),
        sizes.log().expand(len(points), 3),
        torch.stack([1.0001 + z, -y, x, torch.zeros_like(z)], dim=1),
    )


def vector(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def on_ground(count: int, inner: float, outer: float) -> tuple[Tensor, Tensor]:
    """Points that thin out with distance, and that distance [n, 1]."""
    radius = inner * (outer / inner) ** torch.rand(count, 1)
    angle = math.tau * torch.rand(count, 1)
    return torch.cat([radius * angle.cos(), radius * angle.sin(), 0 * radius], dim=1), radius


def ground(count: int, outer: float, roughness: float) -> RawGaussians:
    points, radius = on_ground(count, 0.15, outer)
    spacing = radius * math.sqrt(math.tau * math.log(outer / 0.15) / count)
    shade = 1 + 0.12 * pattern(points, 2, 3) + roughness * pattern(points, 40, 3)
    up = vector(0, 0, 1).expand(count, 3)
    return flakes(points, up, spacing * vector(1, 1, 0.1), vector(0.45, 0.41, 0.35) * shade)


def grass(count: int) -> RawGaussians:
    points, radius = on_ground(count, 1.6, 14)
    axes = vector(0, 0, 1) + 0.5 * torch.randn(count, 3)
    height = 0.02 * (1 + torch.rand(count, 1))
    sizes = torch.cat([0.0007 * radius, 0.0007 * radius, height], dim=1)
    shade = 1 + 0.15 * pattern(points, 1.5, 4) + 0.3 * torch.randn(count, 1)
    colors = vector(0.32, 0.43, 0.17) * shade + 0.025 * torch.randn(count, 3)
    return flakes(points + height * normalize(axes), axes, sizes, colors)


def foliage(count: int, centres: Tensor, radii: Tensor, leaf: Tensor) -> RawGaussians:
    """Lumpy crowns, darker inside and below. `radii` and `leaf` are [crowns, 1]."""
    crown = torch.randint(len(centres), (count,))
    outward, depth = normalize(torch.randn(count, 3)), torch.rand(count, 1) ** 2
    lumps = pattern(outward + centres[crown], 3, 2)
    points = centres[crown] + radii[crown] * outward * (1 + 0.15 * lumps - 0.4 * depth)
    shade = (1.1 - depth) * (1 + 0.3 * outward[:, 2:] + 0.2 * lumps + 0.3 * torch.randn(count, 1))
    tint = (vector(0.3, 0.42, 0.2) + 0.05 * torch.randn(len(centres), 3))[crown]
    axes = outward + torch.randn(count, 3)
    return flakes(points, axes, leaf[crown] * vector(1, 0.6, 0.05), tint * shade, gloss=0.05)


def hedges(count: int, crowns: int = 130) -> RawGaussians:
    feet, distance = on_ground(crowns, 6.5, 25)
    radii = distance * (0.07 + 0.09 * torch.rand(crowns, 1))
    lift = radii * (0.5 + distance / 10 * torch.rand(crowns, 1))
    return foliage(count, feet + lift * vector(0, 0, 1), radii, 0.0017 * distance)


def centrepiece(count: int) -> list[RawGaussians]:
    """A carved, painted and glossy stone, with a plant on it."""
    outward = normalize(torch.randn(count, 3))
    relief = pattern(outward, 2.5, 4)
    points = vector(0, 0, 0.5) + outward * (1 + 0.07 * relief) * vector(0.62, 0.5, 0.55)
    paint = torch.where(pattern(outward, 7, 2) > 0.3, vector(0.2, 0.3, 0.5), vector(0.7, 0.55, 0.4))
    shade = 0.85 + 0.2 * outward[:, 2:] + 0.1 * relief + 0.07 * pattern(outward, 50, 3)
    size = 0.7 * math.sqrt(4 * math.pi / count) * vector(1, 1, 0.3)
    plant = foliage(count // 100, vector(0.1, 0, 1.2)[None], vector(0.3)[None], vector(0.008)[None])
    return [flakes(points, outward, size, paint * shade, gloss=0.06), plant]


def build_world(is_object: bool, pixels: int) -> RawGaussians:
    torch.manual_seed(0)
    parts = centrepiece(pixels)
    if is_object:
        parts.append(ground(2 * pixels, 40, roughness=0.03))
    else:
        parts += [ground(2 * pixels, 40, roughness=0.15), grass(pixels // 2), hedges(pixels)]
    return RawGaussians(*map(torch.cat, zip(*parts, strict=True)))


def view_from(eye: np.ndarray, target: np.ndarray, width: int, height: int) -> PinholeView:
    forward = target - eye
    right = np.cross(forward, [0, 0, 1])
    rotation = np.stack([right, np.cross(forward, right), forward])
    rotation /= np.linalg.norm(rotation, axis=1, keepdims=True)
    focal = FOCAL_PER_WIDTH * width
    pose = np.c_[rotation, -rotation @ eye]
    return PinholeView(pose, width, height, focal, focal, width / 2, height / 2)


def surface_points(view: PinholeView, frame: Frame, random: np.random.Generator) -> np.ndarray:
    """[n, 6] of position and colour, as structure from motion might find them."""
    assert frame.alpha is not None and frame.inverse_depth is not None
    x, y = (random.integers(size, size=POINTS_PER_VIEW) for size in (view.width, view.height))
    planes = torch.cat([frame.alpha, frame.inverse_depth, frame.color])[:, y, x].cpu().numpy()
    rays = np.stack([(x + 0.5 - view.cx) / view.fx, (y + 0.5 - view.cy) / view.fy, 1 + 0 * x], 1)
    hit = planes[0] > 0.95
    local = rays[hit] * (planes[0, hit] / planes[1, hit])[:, None]
    return np.c_[view.position + local @ view.world_to_camera[:, :3], planes[2:, hit].T]


def write_garden_scene(
    folder: Path, is_object: bool, views: int, width: int, device: torch.device
) -> None:
    height, random = width * 2 // 3, np.random.default_rng(0)
    with device:
        renderer = make_renderer("auto", build_world(is_object, width * height), device)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    frames, points, saves = [], [], []
    with ThreadPoolExecutor() as pool:
        for index in range(views):
            turn, rise = 3 * math.tau * index / views, 0.15 + 0.5 * index / views
            distance = (2.1 if is_object else 3.3) * random.uniform(0.85, 1.15)
            eye = TARGET + distance * np.array([math.cos(turn), math.sin(turn), rise])
            target = TARGET + random.normal(0, 0.04 * distance, 3)
            miss = random.normal(0, AIM_ERROR_PIXELS * distance / (FOCAL_PER_WIDTH * width), 3)
            taken = view_from(eye, target + miss, SAMPLES * width, SAMPLES * height)
            frame = renderer.render(taken, SKY, depth_and_alpha=True)
            points.append(surface_points(taken, frame, random))
            photo = avg_pool2d(frame.color, SAMPLES) * random.normal(1, EXPOSURE_ERROR)
            photo = (255 * (photo + NOISE * torch.randn_like(photo)).clamp(0, 1)).round().byte()
            image, name = Image.fromarray(photo.permute(1, 2, 0).cpu().numpy()), f"{index:03}.jpg"
            saves.append(pool.submit(image.save, folder / "images" / name, quality=95))
            pose = np.r_[view_from(eye, target, width, height).world_to_camera, [[0, 0, 0, 1]]]
            y_up = np.linalg.inv(pose) * [1, -1, -1, 1]
            frames.append({"file_path": f"images/{name}", "transform_matrix": y_up.tolist()})
    for save in saves:
        save.result()
    found = np.concatenate(points)
    write_points(folder / "points.ply", found[:, :3], 255 * found[:, 3:].clip(0, 1))
    focal = FOCAL_PER_WIDTH * width
    lens = {"w": width, "h": height, "fl_x": focal, "fl_y": focal}
    transforms = {**lens, "ply_file_path": "points.ply", "frames": frames}
    (folder / "transforms.json").write_text(json.dumps(transforms))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--object", action="store_true", help="the centrepiece on plain ground")
    parser.add_argument("--views", type=int, help="default: 184, or 96 of the object")
    parser.add_argument("--width", type=int, default=1440, help="of each photo")
    args = parser.parse_args()
    views = args.views or (96 if args.object else 184)
    write_garden_scene(args.folder, args.object, views, args.width, choose().device)


if __name__ == "__main__":
    main()
