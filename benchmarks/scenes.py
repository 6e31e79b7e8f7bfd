"""Write three generated scenes, of kinds that the real photos lack.

    python -m benchmarks.scenes SCENES

garden: grass, leaves and gravel finer than a pixel, so the original recipe grows to millions of
    Gaussians. The world is itself made of small opaque Gaussians, drawn at twice the resolution.
    The photos have noise, and slight errors of pose and exposure.
object: the garden's centrepiece on plain ground.
aerial: a grid of views of a hilly patchwork, whose extent is many times the viewing distance.
"""

import json
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from benchmarks.runs import path_arguments
from diff_gaussian_rasterization.backends import choose
from diff_gaussian_rasterization.fused.factory import make_renderer
from diff_gaussian_rasterization.fused.frames import Frame
from diff_gaussian_rasterization.fused.raw import RawGaussians
from diff_gaussian_rasterization.sh import Y0, rgb_to_sh
from diff_gaussian_rasterization.views import PinholeView
from scene.formats.ply_elements import write_points
from scene.geometry import looking_at, resized

Photo = tuple[PinholeView, np.ndarray]  # a camera, and its uint8 pixels [H, W, 3]
POINTS_FILE = "points.ply"

SKY = (0.72, 0.8, 0.9)
TARGET = np.array([0, 0, 0.7])
WIDTH, HEIGHT = 1440, 960
FOCAL = 0.8 * WIDTH
POINTS_PER_VIEW = 600
SAMPLES = 2  # a side, in each pixel
NOISE, EXPOSURE_ERROR, AIM_ERROR_PIXELS = 1.5 / 255, 0.015, 0.25

AERIAL_SIDE = 45  # views along each side of the grid
AERIAL_WIDTH, AERIAL_HEIGHT = 400, 300  # the focal length equals the width
ALTITUDE, SPACING, TILT = 1.0, 0.2, 0.3


def write_photos(folder: Path, photos: Iterable[Photo], quality: int = 95) -> None:
    """Write the JPEG files and transforms.json. The caller adds `POINTS_FILE`."""
    (folder / "images").mkdir(parents=True, exist_ok=True)

    def write(numbered: tuple[int, Photo]) -> dict[str, object]:
        index, (camera, pixels) = numbered
        name = f"images/{index:05}.jpg"
        Image.fromarray(pixels).save(folder / name, quality=quality)
        pose = np.linalg.inv(np.r_[camera.world_to_camera, [[0, 0, 0, 1]]]) * [1, -1, -1, 1]
        lens = {"fl_x": camera.fx, "fl_y": camera.fy, "cx": camera.cx, "cy": camera.cy}
        size = {"w": camera.width, "h": camera.height}
        return {"file_path": name, "transform_matrix": pose.tolist(), **size, **lens}

    with ThreadPoolExecutor() as pool:
        frames = list(pool.map(write, enumerate(photos)))
    transforms = {"ply_file_path": POINTS_FILE, "frames": frames}
    (folder / "transforms.json").write_text(json.dumps(transforms))


def pixels_of(color: Tensor) -> np.ndarray:
    return (255 * color.clamp(0, 1)).round().byte().permute(1, 2, 0).cpu().numpy()


def pattern(points: Tensor, frequency: float, octaves: int) -> Tensor:
    """Return [n, 1] values of about -1..1, with ever finer and fainter waves."""
    total = torch.zeros_like(points[:, :1])
    for octave in range(octaves):
        scaled = points * (frequency * 2.3**octave) + 11 * octave
        bent = scaled + 1.3 * (0.7 * scaled.roll(1, 1) + 0.9 * scaled.roll(2, 1)).sin()
        total += 0.4 * 0.75**octave * bent.sin().sum(1, keepdim=True)
    return total


def flakes(
    points: Tensor, axes: Tensor, sizes: Tensor, colors: Tensor, gloss: float = 0.03
) -> RawGaussians:
    """Return opaque Gaussians with their z along `axes`, whose colour varies with the view."""
    x, y, z = normalize(axes).unbind(1)
    return RawGaussians(
        points,
        rgb_to_sh(colors.clamp(0, 1))[:, None],
        gloss * normalize(axes)[:, [1, 2, 0], None].expand(-1, 3, 3) / Y0,
        torch.full_like(points[:, :1], 4.0),
        sizes.log().expand(len(points), 3),
        torch.stack([1.0001 + z, -y, x, torch.zeros_like(z)], dim=1),
    )


def vector(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def on_ground(count: int, inner: float, outer: float) -> tuple[Tensor, Tensor]:
    """Return points that thin out with distance, and that distance [n, 1]."""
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
    """Return lumpy crowns, darker inside and below. `radii` and `leaf` are [crowns, 1]."""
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
    """Return a carved, painted and glossy stone, with a plant on it."""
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


def camera_at(eye: np.ndarray, target: np.ndarray) -> PinholeView:
    lens = PinholeView(np.eye(4)[:3], WIDTH, HEIGHT, FOCAL, FOCAL, WIDTH / 2, HEIGHT / 2)
    return looking_at(lens, eye, target, up=np.array([0, 0, 1]))


def surface_points(view: PinholeView, frame: Frame, random: np.random.Generator) -> np.ndarray:
    """Return [n, 6] positions and colours, as structure from motion might find them."""
    assert frame.alpha is not None and frame.inverse_depth is not None
    x, y = (random.integers(size, size=POINTS_PER_VIEW) for size in (view.width, view.height))
    planes = torch.cat([frame.alpha, frame.inverse_depth, frame.color])[:, y, x].cpu().numpy()
    rays = np.stack([(x + 0.5 - view.cx) / view.fx, (y + 0.5 - view.cy) / view.fy, 1 + 0 * x], 1)
    hit = planes[0] > 0.95
    local = rays[hit] * (planes[0, hit] / planes[1, hit])[:, None]
    return np.c_[view.position + local @ view.world_to_camera[:, :3], planes[2:, hit].T]


def write_garden(folder: Path, is_object: bool, device: torch.device) -> None:
    count, radius = (96, 2.1) if is_object else (184, 3.3)
    random, points = np.random.default_rng(0), []
    with device:
        renderer = make_renderer("auto", build_world(is_object, WIDTH * HEIGHT), device)

    def photo(index: int) -> Photo:
        turn, rise = 3 * math.tau * index / count, 0.15 + 0.5 * index / count
        distance = radius * random.uniform(0.85, 1.15)
        eye = TARGET + distance * np.array([math.cos(turn), math.sin(turn), rise])
        target = TARGET + random.normal(0, 0.04 * distance, 3)
        miss = random.normal(0, AIM_ERROR_PIXELS * distance / FOCAL, 3)
        taken = resized(camera_at(eye, target + miss), SAMPLES * WIDTH, SAMPLES * HEIGHT)
        frame = renderer.render(taken, SKY, depth_and_alpha=True)
        points.append(surface_points(taken, frame, random))
        color = avg_pool2d(frame.color, SAMPLES) * random.normal(1, EXPOSURE_ERROR)
        return camera_at(eye, target), pixels_of(color + NOISE * torch.randn_like(color))

    write_photos(folder, map(photo, range(count)))
    found = np.concatenate(points)
    write_points(folder / POINTS_FILE, found[:, :3], 255 * found[:, 3:].clip(0, 1))


def height_at(ground: Tensor) -> Tensor:
    x, y = ground.unbind(-1)
    return 0.1 * (2.1 * x + y.cos()).sin() * (1.7 * y).cos() + 0.02 * (9 * x - 7 * y).sin()


def color_at(ground: Tensor, palette: Tensor) -> Tensor:
    """Return the colour of fields with crooked borders, and ever smaller patches on them."""
    color = torch.full((*ground.shape[:-1], 3), 0.45, device=ground.device)
    for octave in range(4):
        scaled = ground * (3 * 2.7**octave) + 17 * octave
        cells = (scaled + 0.35 * (1.9 * scaled.flip(-1)).sin()).floor().long()
        names = (cells[..., 0] * 73856093 ^ cells[..., 1] * 19349663) % len(palette)
        color += 0.13 * 0.65**octave * palette[names]
    return color.clamp_(0, 1)


def aerial_pixels(pose: Tensor, palette: Tensor) -> np.ndarray:
    """Return the pixels seen from `pose`, which is camera-to-world with y up and z back."""
    x, y = (
        ((torch.arange(SAMPLES * n).to(pose) + 0.5) / SAMPLES - n / 2) / AERIAL_WIDTH
        for n in (AERIAL_WIDTH, AERIAL_HEIGHT)
    )
    rays = x[None, :, None] * pose[:3, 0] - y[:, None, None] * pose[:3, 1] - pose[:3, 2]
    slopes, eye = rays[..., :2] / -rays[..., 2:], pose[:3, 3]
    ground = eye[:2] + eye[2] * slopes
    for _ in range(10):  # converges, since the hills are less steep than any ray
        ground = eye[:2] + (eye[2] - height_at(ground))[..., None] * slopes
    return pixels_of(avg_pool2d(color_at(ground, palette).permute(2, 0, 1), SAMPLES))


def write_aerial(folder: Path, device: torch.device, side: int = AERIAL_SIDE) -> None:
    random = np.random.default_rng(0)
    shades = random.normal(size=(4093, 1)) + 0.5 * random.normal(size=(4093, 3))
    palette = torch.tensor(shades, dtype=torch.float32, device=device)
    w, h = AERIAL_WIDTH, AERIAL_HEIGHT

    def photo(index: int) -> Photo:
        back = np.array([*random.uniform(-TILT, TILT, 2), 1])
        up = np.cross(back, [1, 0, 0])
        axes = np.stack([np.cross(up, back), up, back], axis=1)
        axes /= np.linalg.norm(axes, axis=0)
        eye = np.array([*(SPACING * np.array(divmod(index, side))), ALTITUDE])
        rotation = (axes * [1, -1, -1]).T
        camera = PinholeView(np.c_[rotation, -rotation @ eye], w, h, w, w, w / 2, h / 2)
        return camera, aerial_pixels(palette.new_tensor(np.c_[axes, eye]), palette)

    write_photos(folder, map(photo, range(side**2)))
    places = random.uniform(-0.5, SPACING * side + 0.3, (100 * side**2, 2))
    ground = palette.new_tensor(places)
    points = torch.cat([ground, height_at(ground)[:, None]], dim=1).cpu().numpy()
    write_points(folder / POINTS_FILE, points, (255 * color_at(ground, palette)).cpu().numpy())


def main() -> None:
    (scenes,), device = path_arguments(__doc__, "scenes"), choose().device
    write_garden(scenes / "garden", is_object=False, device=device)
    write_garden(scenes / "object", is_object=True, device=device)
    write_aerial(scenes / "aerial", device)


if __name__ == "__main__":
    main()
