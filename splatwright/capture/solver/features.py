"""SIFT keypoints with RootSIFT descriptors, for a batch of photos at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, islice

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate, pad

from scene.images.decoding import open_image, read_mask, rgba_array
from scene.storage.system import in_threads
from splatwright.capture.solver.arrays import cross, ranks, take, unit, where
from splatwright.capture.solver.effort import Effort, across_cores
from splatwright.capture.solver.records import Photo
from splatwright.capture.solver.wide import to_mercator

_LEVELS = 3  # in an octave
_SIGMA = 1.6
_LEAST_CONTRAST = 0.003
_MOST_ELONGATION = 10
_BLOCK = 32  # pixels that one row of the blur's banded matrix product covers
_PATCH = 16  # gradients along a descriptor's side
_BYTES_PER_PIXEL = 150  # of the first octave, at the peak
_MASK_MARGIN = 2  # in keypoint scales


@dataclass(frozen=True)
class Features:
    """Each photo has the same number of slots, and fills the first `counts`, strongest first."""

    counts: Tensor  # [photos]
    keypoints: Tensor  # [photos, slots, 3]: x, y and scale, in the photo's pixels
    colors: Tensor  # [photos, slots, 3] uint8
    descriptors: Tensor  # [photos, slots, 128] uint8, of length 512


@dataclass(frozen=True)
class _Decoded:
    index: int
    pixels: np.ndarray  # [H, W, 4]: red, green, blue, and 0 where it is masked
    reduction: int
    longest: int  # side of its first octave, at most


def find_features(
    photos: Sequence[Photo],
    effort: Effort,
    device: torch.device,
    threads: int,
    advance: Callable[[int], object],
) -> Features:
    shape = len(photos), effort.features
    counts = torch.zeros(len(photos), dtype=torch.long, device=device)
    keypoints = torch.zeros(*shape, 3, device=device)
    colors, descriptors = (keypoints.new_zeros(*shape, n, dtype=torch.uint8) for n in (3, 128))
    by_lens = sorted(enumerate(photos), key=lambda entry: entry[1].lens)
    decoded = in_threads(lambda entry: _decode(*entry, effort.size), by_lens, threads, 2)

    def batches() -> Iterator[tuple[list[_Decoded], float]]:
        for (size, longest), alike in groupby(decoded, lambda d: (d.pixels.shape[:2], d.longest)):
            zoom = min(2, longest / max(size))
            at_once = max(1, int(effort.batch / 4 / (zoom**2 * math.prod(size))))
            while batch := list(islice(alike, at_once)):
                yield batch, zoom

    def describe(job: tuple[list[_Decoded], float]) -> int:
        batch, zoom = job
        pixels = torch.stack([torch.from_numpy(d.pixels).to(device) for d in batch])
        image, slot, *found = _sift(pixels, zoom, effort.features)
        photo, reduction = image.new_tensor([(d.index, d.reduction) for d in batch])[image].T
        keypoints[photo, slot], colors[photo, slot] = found[0] * reduction[:, None], found[1]
        descriptors[photo, slot] = found[2]
        counts.scatter_add_(0, photo, torch.ones_like(photo))
        return len(batch)

    largest = effort.size**2 * (4 if any(photo.is_panorama for photo in photos) else 1)
    for count in across_cores(describe, batches(), device, _BYTES_PER_PIXEL * largest):
        advance(count)
    return Features(counts, keypoints, colors, descriptors)


def _decode(index: int, photo: Photo, longest: int) -> _Decoded:
    """Reads a photo, halved as often as leaves its longer side at least half of `longest`."""
    longest *= 2 if photo.is_panorama else 1
    with open_image(photo.path) as stored:
        width, height = stored.size
        reduction = 1 << max(0, (2 * max(width, height) // longest).bit_length() - 1)
        stored.draft("RGB", (max(1, width // reduction), max(1, height // reduction)))
        left = reduction // round(width / stored.width)
        pixels = rgba_array(stored.convert("RGBA").reduce(left) if left > 1 else stored)
    if photo.mask:
        mask = Image.fromarray(read_mask(photo.mask)).convert("L")
        pixels[..., 3] *= np.asarray(mask.resize(pixels.shape[1::-1], Image.Resampling.BOX)) >= 128
    if photo.is_panorama:
        pixels = to_mercator(pixels, height / reduction)
    return _Decoded(index, pixels, reduction, longest)


def _sift(pixels: Tensor, zoom: float, most: int) -> tuple[Tensor, ...]:
    """For each keypoint: its image, its rank there, [x, y, scale], colour and descriptor."""
    red, green, blue, _ = pixels.unbind(-1)
    grey = (red * (0.299 / 255)).add_(green, alpha=0.587 / 255).add_(blue, alpha=0.114 / 255)
    base = interpolate(grey[:, None], scale_factor=zoom, mode="bilinear")[:, 0]
    base = _blur(base, math.sqrt(_SIGMA**2 - max(1, zoom) ** 2 / 4))
    octaves: list[Tensor] = []
    extrema = []
    while not octaves or (min(base.shape[1:]) >= 24 and len(octaves) < 5):
        levels = [base]
        for level in range(_LEVELS + 2):
            step = _SIGMA * 2 ** (level / _LEVELS) * math.sqrt(2 ** (2 / _LEVELS) - 1)
            levels.append(_blur(levels[-1], step))
        stack = torch.stack(levels, 1)
        extrema.append(_extrema(stack.diff(dim=1), len(octaves)))
        octaves.append(stack)
        base = levels[_LEVELS][:, ::2, ::2]
    cells, cubes = (torch.cat(column, -1) for column in zip(*extrema, strict=True))
    offset, contrast, good = _fit(cubes)
    octave, image, level = cells[:3]
    exact = cells[2:] + offset
    local = torch.stack([exact[2], exact[1], _SIGMA * 2 ** (exact[0] / _LEVELS)])
    keypoints = local * 2 ** octave.float() / zoom
    keypoints[:2] += 0.5 / zoom

    def pixel_at(dx: float, dy: float) -> Tensor:
        x = (keypoints[0] + dx * keypoints[2]).long().clamp(0, pixels.shape[2] - 1)
        y = (keypoints[1] + dy * keypoints[2]).long().clamp(0, pixels.shape[1] - 1)
        return pixels[image, y, x]

    colors = pixel_at(0, 0)
    if pixels[..., 3].amin() < 128:
        for dx, dy in np.ndindex(3, 3):
            good &= pixel_at(_MASK_MARGIN * (dx - 1), _MASK_MARGIN * (dy - 1))[:, 3] >= 128
    # Larger keypoints match across wider baselines, so they count for more.
    kept = where(good)
    kept = kept[(contrast * keypoints[2].sqrt())[kept].argsort(descending=True, stable=True)]
    kept = kept[image[kept].argsort(stable=True)]
    slot = ranks(image[kept], len(pixels))
    kept, slot = kept[slot < most], slot[slot < most]
    plane = (image * (_LEVELS + 3) + level)[kept]
    members = [where(octave[kept] == number) for number in range(len(octaves))]

    def gradients(angle: Tensor, side: int, spacing: float) -> Tensor:
        patches = local.new_empty(len(kept), side + 1, side + 1)
        frames = torch.cat([take(local, kept), angle[None]])
        for stack, rows in zip(octaves, members, strict=True):
            if len(rows):
                patches[rows] = _patches(stack, plane[rows], take(frames, rows), side + 1, spacing)
        down, up = (
            patches[:, 1:, 1:] - patches[:, :-1, :-1],
            patches[:, :-1, 1:] - patches[:, 1:, :-1],
        )
        return torch.stack([down + up, down - up]).flatten(2)

    angle = _orientation(gradients(local.new_zeros(len(kept)), 12, 0.7))
    descriptors = _describe(gradients(angle, _PATCH, 0.9))
    return image[kept], slot, take(keypoints, kept).T, colors[kept, :3], descriptors


@cache
def _band(sigma: float, device: torch.device) -> Tensor:
    radius = math.ceil(3.5 * sigma)
    distance = np.arange(_BLOCK + 2 * radius) - radius - np.arange(_BLOCK)[:, None]
    weights = np.exp(-0.5 * (distance / sigma) ** 2) * (abs(distance) <= radius)
    return torch.tensor(weights / weights.sum(1, keepdims=True), dtype=torch.float32, device=device)


def _blur(images: Tensor, sigma: float) -> Tensor:
    """As matrix products, which beat a convolution on a CPU and spare a GPU cuDNN's start."""
    band = _band(sigma, images.device)
    window, (height, width) = band.shape[1], images.shape[1:]
    radius = (window - _BLOCK) // 2
    margins = radius, radius + -width % _BLOCK, radius, radius + -height % _BLOCK
    padded = pad(images, margins, "replicate")
    across = (padded.unfold(2, window, _BLOCK).contiguous() @ band.T).flatten(2)
    blocks = across.unfold(1, window, _BLOCK).mT.flatten(0, 1)
    down = torch.bmm(band.expand(len(blocks), -1, -1), blocks)
    return down.view(len(images), -1, across.shape[2])[:, :height, :width]


def _extrema(differences: Tensor, octave: int) -> tuple[Tensor, Tensor]:
    """[5, n] octave, image, level, row and column, and the [3, 3, 3, n] values around each."""
    peak = size = differences.abs()
    for dim in (1, 2, 3):
        before, middle, after = (peak.narrow(dim, i, max(0, peak.shape[dim] - 2)) for i in range(3))
        peak = torch.maximum(before, after).clamp_min_(middle)
    cells = (size[:, 1:-1, 1:-1, 1:-1] >= peak.clamp_min_(0.8 * _LEAST_CONTRAST)).nonzero().T
    image, level, row, column = cells
    _, levels, height, width = differences.shape
    steps = torch.arange(3, device=cells.device)
    cube = (steps[:, None, None] * height + steps[:, None]) * width + steps
    corner = ((image * levels + level) * height + row) * width + column
    cells = torch.cat([torch.full_like(image, octave)[None], image[None], cells[1:] + 1])
    return cells, differences.flatten()[cube[..., None] + corner]


def _fit(cubes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A quadratic's peak in each cube: its [3, n] offset, its height, and whether it is a blob."""
    centre = cubes[1, 1, 1]
    lines = torch.stack([cubes[:, 1, 1], cubes[1, :, 1], cubes[1, 1, :]], 1)
    planes = torch.stack([cubes[1], cubes[:, 1], cubes[:, :, 1]], 2)
    slope = (lines[2] - lines[0]) / 2
    ss, yy, xx = lines[2] + lines[0] - 2 * centre
    yx, sx, sy = (planes[2, 2] + planes[0, 0] - planes[2, 0] - planes[0, 2]) / 4
    hessian = torch.stack([ss, sy, sx, sy, yy, yx, sx, yx, xx]).view(3, 3, -1)
    adjugate = cross(hessian.roll(-1, 0), hessian.roll(-2, 0), 1)
    offset = -(adjugate * slope).sum(1) / (adjugate[0] * hessian[0]).sum(0)
    contrast = (centre + (slope * offset).sum(0) / 2).abs()
    round_ = (xx + yy) ** 2 < adjugate[0, 0] * (_MOST_ELONGATION + 1) ** 2 / _MOST_ELONGATION
    good = round_ & (offset.abs().amax(0) < 1) & (contrast > _LEAST_CONTRAST)
    return torch.where(good, offset, 0), contrast, good


def _patches(stack: Tensor, plane: Tensor, frames: Tensor, side: int, spacing: float) -> Tensor:
    """Samples around [x, y, scale, angle] frames, from the octave seen as one tall image."""
    height, width = stack.shape[2:]
    tall = stack.view(1, 1, -1, width)
    x, y, scale, angle = frames[..., None, None]
    steps = (torch.arange(side, device=stack.device) - (side - 1) / 2) * spacing
    along, across = scale * angle.cos() * steps, scale * angle.sin() * steps
    columns = (x + 0.5 + along - across.mT) * (2 / width) - 1
    rows = (y + across + along.mT).clamp_(0, height - 1) + (plane * height + 0.5)[:, None, None]
    grid = torch.stack([columns, rows * (2 / tall.shape[2]) - 1], -1).view(1, -1, side * side, 2)
    return grid_sample(tall, grid, "bilinear", "border", False).view(-1, side, side)


def _orientation(gradients: Tensor) -> Tensor:
    """The strongest direction among [2, n, 144] gradients."""
    bins, steps = 36, torch.arange(36, device=gradients.device)
    window = (-(((steps[:12] - 5.5) * 0.7 / 1.8) ** 2) / 2).exp()
    weights = gradients.square().sum(0).sqrt() * (window[:, None] * window).flatten()
    which = (gradients[1].atan2(gradients[0]) * (bins / math.tau) + (bins + 0.5)).long() % bins
    histogram = weights.new_zeros(len(weights), bins).scatter_add_(1, which, weights)
    histogram = histogram @ (8 * (((steps[:, None] - steps) * (math.tau / bins)).cos() - 1)).exp()
    best = histogram.argmax(1, keepdim=True)
    before, peak, after = histogram.gather(1, (best + steps[:3] - 1) % bins).T
    shift = (after - before) / (2 * (2 * peak - before - after)).clamp_min(1e-12)
    return (best[:, 0] + shift) * (math.tau / bins)


@cache
def _pooling(device: torch.device) -> tuple[Tensor, Tensor]:
    """Weights from (x, y, length) of a gradient to 8 directions, and from samples to 16 cells."""
    angles = np.arange(8) * math.tau / 8
    directions = np.stack([np.cos(angles), np.sin(angles), np.full(8, -math.cos(0.9))], 1)
    places = (np.arange(_PATCH) - (_PATCH - 1) / 2) * 0.3  # in cells
    shares = (1 - abs(places[:, None] - np.arange(4) + 1.5)).clip(0)
    shares *= np.exp(-(places[:, None] ** 2) / 8)
    return torch.tensor(directions).float().to(device), torch.tensor(
        np.kron(shares, shares)
    ).float().to(device)


def _describe(gradients: Tensor) -> Tensor:
    directions, cells = _pooling(gradients.device)
    lifted = torch.cat([gradients, gradients.square().sum(0, keepdim=True).sqrt()])
    binned = (directions @ lifted.flatten(1)).clamp_min_(0).view(8, -1, _PATCH**2)
    clipped = unit((binned @ cells).transpose(0, 1).flatten(1)).clamp_max(0.2)
    return (512 * unit(clipped.sqrt()) + 0.5).clamp_max(255).byte()
