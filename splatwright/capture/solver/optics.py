"""The lens that the solver fits: six numbers, which cover COLMAP's common models.

They are the logarithms of fx and of fy / fx, then k1 and k2, then p1 and p2 or, for a fisheye, k3
and k4. Pixels count from the principal point.

A panorama counts as a perfect fisheye that looks straight up. That has no seam, and fails only
straight down, where no features are taken.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from scene.images.lenses import MODELS, PANORAMA
from scene.view import Lens
from splatwright.capture.solver.arrays import times, unit

FITTED_MODELS = (
    *("SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV"),
    *("SIMPLE_FISHEYE", "FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE", "OPENCV_FISHEYE"),
)
FLAT, FISHEYE, SPHERE = range(3)
Kind = int | Tensor  # one of those three, or [n] of them where a capture mixes them


def kind_of(model: str) -> int:
    return SPHERE if model == PANORAMA else FISHEYE if "FISHEYE" in model else FLAT


def free_numbers(model: str) -> list[bool]:
    return [True, MODELS[model].focals == 2, *(term < MODELS[model].terms for term in range(4))]


def numbers_of(lens: Lens, pixel: float) -> list[float]:
    """`pixel` is the size of the solver's pixel in the photo's."""
    return [math.log(lens.fx / pixel), math.log(lens.fy / lens.fx), *lens.terms, 0, 0, 0, 0][:6]


def with_numbers(lens: Lens, numbers: np.ndarray, pixel: float) -> Lens:
    """`numbers` are the six, then the principal point's shift."""
    fx, fy = (np.exp(numbers[:2].cumsum()) * pixel).tolist()
    cx, cy = (numbers[6:] * pixel + (lens.cx, lens.cy)).tolist()
    terms = tuple(numbers[2 : 2 + MODELS[lens.model].terms].tolist())
    return replace(lens, fx=fx, fy=fy, cx=cx, cy=cy, terms=terms)


def project(local: Tensor, lens: Tensor, kind: Kind) -> Tensor:
    """[2, n] pixels, from the principal point, of [3, n] points in the camera's frame."""
    if isinstance(kind, Tensor):
        return _mixed(kind, lambda each: project(local, lens, each))
    local, fisheye = _upwards(local) if kind == SPHERE else local, kind != FLAT
    return _focals(lens) * _distort(_flatten(local, fisheye), lens, fisheye)


def project_with_slopes(local: Tensor, lens: Tensor, kind: Kind) -> tuple[Tensor, Tensor]:
    """Also the [2, 3, n] derivatives by the points."""
    if isinstance(kind, Tensor):
        places, rates = zip(*(project_with_slopes(local, lens, each) for each in range(3)))
        return _mixed(kind, places.__getitem__), _mixed(kind, rates.__getitem__)
    local, fisheye = _upwards(local) if kind == SPHERE else local, kind != FLAT
    flat, focals = _flatten(local, fisheye), _focals(lens)
    bend = _distortion_slopes(flat, lens, fisheye) * focals[:, None]
    if fisheye:
        radius, distance = local[:2].square().sum(0).clamp_min(1e-20).sqrt(), local.square().sum(0)
        out, stretch = local[:2] / radius, radius.atan2(local[2]) / radius
        plane = out[:, None] * out * (local[2] / distance - stretch)
        plane.diagonal().add_(stretch[:, None])
        slopes = times(bend, torch.cat([plane, -local[:2, None] / distance], 1))
    else:
        slopes = torch.cat([bend, -times(bend, flat[:, None])], 1) / local[2]
    return focals * _distort(flat, lens, fisheye), _level(slopes) if kind == SPHERE else slopes


def lens_slopes(local: Tensor, lens: Tensor, kind: Kind, pixels: Tensor) -> Tensor:
    """[2, 6, n]: the derivatives of the projected `pixels` by the lens's numbers."""
    if isinstance(kind, Tensor):
        return _mixed(kind, lambda each: lens_slopes(local, lens, each, pixels))
    local, fisheye = _upwards(local) if kind == SPHERE else local, kind != FLAT
    flat = _flatten(local, fisheye)
    r2 = flat.square().sum(0)
    terms = [flat * r2, flat * r2**2]
    terms += [terms[1] * r2, terms[1] * r2**2] if fisheye else _tangential(flat, r2)
    aspect = torch.stack([torch.zeros_like(r2), pixels[1]])
    return torch.stack([pixels, aspect, *(torch.stack(terms) * _focals(lens))], 1)


def rays(pixels: Tensor, lens: Tensor, kind: Kind) -> Tensor:
    """[3, n] unit vectors in the camera's frame, by Newton's method."""
    if isinstance(kind, Tensor):
        return _mixed(kind, lambda each: rays(pixels, lens, each))
    if kind == SPHERE:
        return _level(rays(pixels, lens, FISHEYE))
    fisheye = kind == FISHEYE
    flat = goal = pixels / _focals(lens)
    for _ in range(3):
        (a, b), (c, d) = _distortion_slopes(flat, lens, fisheye)
        x, y = goal - _distort(flat, lens, fisheye)
        flat = flat + torch.stack([d * x - b * y, a * y - c * x]) / (a * d - b * c).clamp_min(0.05)
    if fisheye:
        angle = flat.square().sum(0, keepdim=True).sqrt()
        return torch.cat([unit(flat, 0) * angle.sin(), angle.cos()])
    return unit(torch.cat([flat, torch.ones_like(flat[:1])]), 0)


def around_zenith(pixels: Tensor, lens: Tensor) -> Tensor:
    """Where [2, n] pixels of a panorama, from its middle, lie in the fisheye that it counts as."""
    longitude, latitude = pixels / _focals(lens)
    outwards = torch.stack([longitude.sin(), longitude.cos()])
    return _focals(lens) * outwards * (latitude + math.pi / 2)


def _mixed(kinds: Tensor, result: Callable[[int], Tensor]) -> Tensor:
    wide = torch.where(kinds == FISHEYE, result(FISHEYE), result(SPHERE))
    return torch.where(kinds == FLAT, result(FLAT), wide)


def _upwards(vectors: Tensor) -> Tensor:
    """[..., 3, n] vectors from a panorama's frame into its fisheye's. `_level` turns them back."""
    x, y, z = vectors.unbind(-2)
    return torch.stack([x, z, -y], -2)


def _level(vectors: Tensor) -> Tensor:
    x, y, z = vectors.unbind(-2)
    return torch.stack([x, -z, y], -2)


def _focals(lens: Tensor) -> Tensor:
    return torch.stack([lens[0], lens[0] + lens[1]]).exp()


def _flatten(local: Tensor, fisheye: bool) -> Tensor:
    if fisheye:
        radius = local[:2].square().sum(0).clamp_min(1e-20).sqrt()
        return local[:2] * (radius.atan2(local[2]) / radius)
    return local[:2] / local[2]


def _radial(r2: Tensor, terms: Tensor) -> Tensor:
    """terms[0] + terms[1] r2 + ..."""
    return terms[0] if len(terms) == 1 else terms[0].addcmul(r2, _radial(r2, terms[1:]))


def _tangential(flat: Tensor, r2: Tensor) -> list[Tensor]:
    """The shifts for p1 = 1 and for p2 = 1."""
    xy, (xx, yy) = 2 * flat[0] * flat[1], r2.addcmul(flat, flat, value=2)
    return [torch.stack([xy, yy]), torch.stack([xx, xy])]


def _distort(flat: Tensor, lens: Tensor, fisheye: bool) -> Tensor:
    r2 = flat.square().sum(0)
    if fisheye:
        return flat.addcmul(flat, r2 * _radial(r2, lens[2:]))
    p = lens[4:].flip(0)
    return flat.addcmul(flat, r2 * _radial(r2, lens[2:4]) + 2 * (p * flat).sum(0)).addcmul(p, r2)


def _distortion_slopes(flat: Tensor, lens: Tensor, fisheye: bool) -> Tensor:
    r2, terms = flat.square().sum(0), lens[2:] if fisheye else lens[2:4]
    powers = torch.arange(2, 2 * len(terms) + 1, 2, device=r2.device)[:, None]
    slopes = flat[:, None] * (flat * _radial(r2, terms * powers))
    factor = 1 + r2 * _radial(r2, terms)
    if not fisheye:
        mixed = 2 * flat[:, None] * lens[4:].flip(0)
        slopes += mixed + mixed.transpose(0, 1)
        factor += mixed[0, 0] + mixed[1, 1]
    slopes[0, 0] += factor
    slopes[1, 1] += factor
    return slopes
