"""Features and matches of lenses that no plane holds: fisheyes, and 360-degree panoramas."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from scene.images.lenses import PANORAMA
from scene.view import Lens
from splatwright.capture.solver import optics
from splatwright.capture.solver.arrays import count_by, evenly, starts, unit, where
from splatwright.capture.solver.reconstruction import Reconstruction
from splatwright.capture.solver.records import LensHint, Photo

if TYPE_CHECKING:
    from splatwright.capture.solver.matching import Matches

_RAY_SCALE = 0.45  # the focal length, in longer sides, that a ray's errors count at
_PAIRS, _SCORED = 32, 96  # that judge a lens, and the matches of each
_SPANS = np.radians([1, 45, 65, 80, 95, 110, 125, 140, 155, 170, 190])  # across the longer side
_NARROWEST_FISHEYE = math.radians(75)
_LEAST_GAIN = 0.1  # of the cost, over a lens that bends less than any fisheye
# A picture's width, as a share of a pinhole's that sees as much: below the first it is taken for a
# fisheye's, and above the second no longer.
_MOST_SQUEEZE = 0.92, 0.95
_NOISE = 0.0005  # of the longer side


def to_mercator(pixels: np.ndarray, height: float) -> np.ndarray:
    """A panorama in Mercator's projection, up to 66 degrees from the horizon, at the same size.

    That keeps small shapes as they are, as SIFT needs, and leaves out a tripod.
    """
    rows = (np.arange(len(pixels)) + 0.5) / height - 0.5
    rows = (np.arctan(np.sinh(np.pi * rows)) / np.pi + 0.5) * height - 0.5
    above = rows.astype(int)
    share = np.rint(256 * (rows - above)).astype(np.uint16)[:, None, None]
    below = pixels[(above + 1).clip(max=len(pixels) - 1)]
    return ((pixels[above] * (256 - share) + below * share + 128) >> 8).astype(np.uint8)


def from_mercator(keypoints: Tensor, photos: Sequence[Photo], hints: Sequence[LensHint]) -> None:
    """Moves the panoramas' keypoints back to where their photos show them."""
    if own := [index for index, photo in enumerate(photos) if photo.is_panorama]:
        height = keypoints.new_tensor([hints[photos[index].lens].height for index in own])[:, None]
        latitude = (math.pi * (keypoints[own, :, 1] / height - 0.5)).sinh().atan()
        keypoints[own, :, 1] = (latitude / math.pi + 0.5) * height
        keypoints[own, :, 2] *= latitude.cos()


def places_of(
    keypoints: Tensor,
    photos: Sequence[Photo],
    hints: Sequence[LensHint],
    fisheyes: Mapping[int, float],
) -> Tensor:
    """[3, photos * slots] homogeneous positions, which a fundamental matrix relates.

    They are (x, y, 1), from the middle and in longer sides; a wide lens's are its rays.
    """
    sizes = [(hints[photo.lens].width, hints[photo.lens].height) for photo in photos]
    size = keypoints.new_tensor(sizes).T[..., None]
    pixels = keypoints[..., :2].permute(2, 0, 1) - size / 2
    places = torch.cat([pixels / size.amax(0), torch.ones_like(pixels[:1])])
    for index, hint in enumerate(hints):
        if hint.known:
            kind, numbers = optics.kind_of(hint.known.model), optics.numbers_of(hint.known, 1)
        elif index in fisheyes:
            kind, numbers = optics.FISHEYE, [math.log(fisheyes[index]), 0, 0, 0, 0, 0]
        else:
            continue
        if kind != optics.FLAT:
            own = [number for number, photo in enumerate(photos) if photo.lens == index]
            xy, lens = pixels[:, own].flatten(1), keypoints.new_tensor(numbers)[:, None]
            if hint.known and hint.known.model == PANORAMA:
                xy = optics.around_zenith(xy, lens)
            rays = optics.rays(xy, lens, kind).view(3, len(own), -1)
            places[:2, own], places[2, own] = _RAY_SCALE * rays[:2], rays[2]
    return places.flatten(1).contiguous()


def find_fisheyes(
    places: Tensor, matches: "Matches", photos: Sequence[Photo], hints: Sequence[LensHint]
) -> dict[int, float]:
    """The lenses whose matches bend as a fisheye's do, with their focal lengths in pixels."""
    lens_of = matches.pairs.new_tensor([photo.lens for photo in photos])[matches.pairs]
    first, found = starts(matches.counts), {}
    for index, hint in enumerate(hints):
        side = max(hint.width, hint.height)
        if hint.known or (hint.focal or 0) > side / _NARROWEST_FISHEYE:
            continue
        own = where((lens_of == index).all(0) & (matches.counts >= _SCORED // 2))
        if len(own) < 2 or matches.flat[own].float().mean() > 0.9:  # Those fit any lens.
            continue
        own = own[:: -(-len(own) // _PAIRS)]
        picks, real = evenly(matches.counts[own], _SCORED)
        xy = places[:2, matches.ends[:, picks + first[own, None]]]
        costs = _epipolar_costs(xy.permute(1, 2, 0, 3).cpu(), real.cpu()).numpy()
        best = int(costs.argmin())
        if costs[best] < (1 - _LEAST_GAIN) * costs[_SPANS < _NARROWEST_FISHEYE].min():
            found[index] = side / float(_SPANS[best])
    return found


def other_fisheyes(
    model: Reconstruction, lenses: Sequence[Lens], assumed: Mapping[int, float]
) -> list[dict[int, float]]:
    """Other guesses to try, if the lenses that a solve has fitted belie the `assumed` fisheyes.

    A solve is surer: a camera that moves straight ahead shows its lens only to three
    photos. Even then, a wrong kind of lens may give a far too long focal length.
    """
    graph, found = model.graph, dict(assumed)
    numbers, guesses = model.lenses.cpu(), graph.guess[0].tolist()
    is_shown = graph.free[0] & (count_by(graph.lens[model.placed], len(lenses)) >= 3)
    for index in where(is_shown).tolist():
        lens, fitted = lenses[index], numbers[:, index, None]
        focal = lens.fx * math.exp(fitted[0] - guesses[index])
        edge = max(lens.size) / 2 / focal
        pixel = torch.tensor([[edge], [0]]) * fitted[0].exp()
        x, _, z = optics.rays(pixel, fitted, optics.kind_of(lens.model))[:, 0].tolist()
        if edge * z / x < _MOST_SQUEEZE[index in assumed]:
            found[index] = focal
        else:
            found.pop(index, None)
    if found.keys() == assumed.keys():
        return []
    short = {index: min(focal, max(lenses[index].size) / 2) for index, focal in found.items()}
    return [found] if short == found else [found, short]


def _epipolar_costs(xy: Tensor, real: Tensor) -> Tensor:
    """How badly [2 ends, pairs, 2, n] matches fit their epipolar curves, for each of the spans."""
    span = xy.new_tensor(_SPANS)[:, None, None, None]
    xy = xy[:, None].expand(-1, len(span), -1, -1, -1)
    angle = (span * xy.square().sum(3, keepdim=True).sqrt()).clamp(0.05, 2.5)
    # A fisheye's ray is (x, y, z), and z changes with x and y at the rate `lean`.
    z = angle / angle.tan()
    lean = xy * span**2 * (z / angle**2 - angle.sin() ** -2)
    first, second = torch.cat([xy, z], 3)
    rows = (second[:, :, :, None] * first[:, :, None]).flatten(2, 3)
    weights, fit = real.to(xy.dtype).expand(len(span), -1, -1), torch.ones_like(rows[..., :1])
    for noise in (16 * _NOISE, 4 * _NOISE, 2 * _NOISE, _NOISE, _NOISE):
        normal = (rows * weights[:, :, None]).double() @ rows.mT.double()
        inverse = torch.linalg.inv_ex(normal + 1e-9 * torch.eye(9)).inverse
        fit = unit(inverse @ (inverse @ (inverse @ fit.double())), 2).float()
        matrix = fit.view(len(span), -1, 3, 3)
        lines = torch.stack([matrix.mT @ second, matrix @ first])
        slope = (lines[:, :, :, :2] + lines[:, :, :, 2:] * lean).square().sum((0, 3)) + 1e-9
        misses = (lines[0] * first).sum(2).square() / slope / noise**2
        weights = real / (1 + misses) / (slope + slope.mean(2, keepdim=True) / 10)
    return (misses.log1p() * real).sum((1, 2))
