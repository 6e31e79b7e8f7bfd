"""Matches the features of pairs of photos, and keeps the matches that fit an epipolar geometry."""

from dataclasses import dataclass

import torch
from torch import Tensor

from splatwright.capture.solver.arrays import count_by, evenly, random, starts, take, unit, where
from splatwright.capture.solver.effort import Effort
from splatwright.capture.solver.features import Features

FEWEST_MATCHES = 16
_RATIO = 0.85
_LEAST_SIMILARITY = 0.76
_FOLDS = 32
_SCORED = 256  # matches of a pair that judge RANSAC's samples
_TOLERANCE = 0.003  # of the longer side
_LEAST_MOVE = 0.0005
# In a pair this clean, what the fit misses is mostly a lens's distortion, or lies off a plane.
_CLEAN_SHARE = 0.7


@dataclass(frozen=True)
class Matches:
    pairs: Tensor  # [2, pairs] photos
    fundamental: Tensor  # [9, pairs], for centred positions in units of the longer side
    flat: Tensor  # [pairs] bool: a homography fits as well
    counts: Tensor  # [pairs]
    ends: Tensor  # [2, matches] features, as photo * slots + slot, pair after pair


def match_pairs(
    features: Features, places: Tensor, pairs: Tensor, effort: Effort, generator: torch.Generator
) -> Matches:
    """`places` are [3, photos * slots] homogeneous positions; see `places_of`."""
    used = max(1, -(-int(features.counts[pairs].max()) // _FOLDS)) * _FOLDS
    at_once = min(max(1, 4 * effort.batch // used**2), pairs.shape[1])
    kind = torch.half if pairs.is_cuda else torch.float
    room = places.new_empty(at_once, used, used, dtype=kind)  # a CPU pays for each fresh page
    found = [
        _nearest(features.descriptors[some, :used].to(kind) / 512, room[: some.shape[1]])
        for some in pairs.split(at_once, 1)
    ]
    partner, ratio = (torch.cat(column) for column in zip(*found, strict=True))
    # What stays put in the picture, such as a logo or the car's bonnet, is no part of the scene.
    xy = places.view(3, len(features.counts), -1)
    moves = xy[:, pairs[0, :, None], partner] - xy[:, pairs[1], :used]
    ratio.masked_fill_(moves.square().sum(0) < _LEAST_MOVE**2, 1)
    ratio, order = ratio.sort(dim=1, stable=True)
    counts = (ratio < _RATIO**2).sum(1)
    enough = counts >= FEWEST_MATCHES
    pair, rank = ((ratio < _RATIO**2) & enough[:, None]).nonzero().T
    slot = order[pair, rank]
    ends = take(pairs, pair) * features.descriptors.shape[1] + torch.stack(
        [partner[pair, slot], slot]
    )
    return _verified(pairs[:, enough], counts[enough], ends, places, effort, generator)


def _nearest(descriptors: Tensor, room: Tensor) -> tuple[Tensor, Tensor]:
    """For each feature of the second photos: its mutual nearest, and Lowe's ratio squared or 1."""
    similarity = torch.bmm(descriptors[0], descriptors[1].mT, out=room)
    # A plain maximum is far quicker than one with indices, so it first folds the matrix small.
    folded = similarity.unflatten(1, (_FOLDS, -1))
    peaks = folded.amax(1)
    row = peaks.max(1, keepdim=True).indices
    rivals = folded.gather(2, row[:, None].expand(-1, _FOLDS, -1, -1))[:, :, 0]
    best, fold = rivals.max(1, keepdim=True)
    second = peaks.scatter_(1, row, 0).amax(1).maximum(rivals.scatter_(1, fold, 0).amax(1))
    partner, best = (fold * folded.shape[2] + row)[:, 0], best[:, 0]
    mutual = (similarity.amax(2).gather(1, partner) == best) & (best > _LEAST_SIMILARITY)
    ratio = (1.002 - best.float()) / (1.002 - second.float()).clamp_min(1e-6)
    return partner, torch.where(mutual, ratio, 1)


def _verified(
    pairs: Tensor,
    counts: Tensor,
    ends: Tensor,
    places: Tensor,
    effort: Effort,
    generator: torch.Generator,
) -> Matches:
    if not len(counts):
        return Matches(pairs, places.new_zeros(9, 0), counts > 0, counts, ends)
    points = torch.stack([take(places, end) for end in ends])
    picks, real = evenly(counts, _SCORED)
    picked = points[..., picks + starts(counts)[:, None]].permute(2, 0, 1, 3)
    at_once = max(1, effort.batch // (effort.samples * _SCORED))
    batches = zip(picked.split(at_once), real.split(at_once), strict=True)
    fundamental = torch.cat([_ransac(*some, effort.samples, generator) for some in batches])
    for _ in range(2):
        fundamental = _refit(fundamental, picked, real)
    flat = _is_flat(
        picked, real & (_sampson(fundamental, picked)[0][:, 0] < _TOLERANCE**2), generator
    )
    fundamental = fundamental[:, 0].T.contiguous()
    pair = torch.repeat_interleave(counts)
    matrix = take(fundamental, pair).view(3, 3, -1)
    there, back = (matrix * points[0]).sum(1), (matrix * points[1, :, None]).sum(0)
    slope = (there[:2].square() + back[:2].square()).sum(0)
    fits = (there * points[1]).sum(0).square() < slope * _TOLERANCE**2
    inliers = count_by(pair[fits], len(counts))
    good = inliers >= FEWEST_MATCHES + counts // 8
    clean = (inliers > _CLEAN_SHARE * counts) & (inliers > 100)
    kept = where(good[pair] & (fits | clean[pair]))
    counts = count_by(pair[kept], len(counts))
    return Matches(pairs[:, good], fundamental[:, good], flat[good], counts[good], take(ends, kept))


def _outer(a: Tensor, b: Tensor) -> Tensor:
    """[pairs, 9, n] of two [pairs, 3, n]"""
    return (a[:, :, None] * b[:, None]).flatten(1, 2)


def _sampson(fundamental: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """[pairs, k, n] squared distances and their divisors, for k fits to [pairs, 2, 3, n] points."""
    first, second = points.unbind(1)
    matrix = fundamental.mT.unflatten(1, (3, 3))
    rows, columns = ([_outer(v, v) for v in matrix.unbind(dim)[:2]] for dim in (1, 2))
    forms = torch.cat([rows[0] + rows[1], columns[0] + columns[1]], 1)
    slope = forms.mT @ torch.cat([_outer(first, first), _outer(second, second)], 1)
    return (fundamental @ _outer(second, first)).square_().div_(slope.clamp_min_(1e-7)), slope


def _cost(fundamental: Tensor, points: Tensor, real: Tensor) -> Tensor:
    distances = _sampson(fundamental, points)[0].clamp_max_(_TOLERANCE**2)
    return (distances @ real[..., None].float()).nan_to_num(1)


def _ransac(points: Tensor, real: Tensor, samples: int, generator: torch.Generator) -> Tensor:
    """[pairs, 1, 9]: the best eight-point fit. Early samples draw on the most distinct matches."""
    count = real.sum(1)[:, None, None]
    reach = (count * torch.linspace(0.2, 1.5, samples, device=real.device)).clamp_min(12)
    picks = (random(generator, len(real), 8, samples) * reach.minimum(count - 0.01)).long()
    rows = _outer(points[:, 1], points[:, 0]).gather(2, picks.flatten(1)[:, None].expand(-1, 9, -1))
    fits = _orthogonal_to(rows.unflatten(2, (8, samples)), generator)
    return fits.gather(1, _cost(fits, points, real).argmin(1, keepdim=True).expand(-1, 1, 9))


def _orthogonal_to(rows: Tensor, generator: torch.Generator) -> Tensor:
    """[pairs, samples, 9]: what Gram-Schmidt leaves of a random row after the eight others."""
    rows = torch.cat([rows, random(generator, *rows[:, :, :1].shape) - 0.5], 2)
    for _ in range(8):
        first, rows = unit(rows[:, :, :1], 1), rows[:, :, 1:]
        rows = rows.addcmul((rows * first).sum(1, keepdim=True), first, value=-1)
    return unit(rows[:, :, 0], 1).mT


def _refit(fundamental: Tensor, points: Tensor, real: Tensor) -> Tensor:
    """Least squares on the matches near the fit, where that does better."""
    distances, slope = _sampson(fundamental, points)
    weights = real[:, None] / (1 + distances / _TOLERANCE**2) ** 3 / (slope + slope.mean(2, True))
    fit = _null_vector(_outer(points[:, 1], points[:, 0]), weights, fundamental)
    return torch.where(
        _cost(fit, points, real) < _cost(fundamental, points, real), fit, fundamental
    )


def _is_flat(points: Tensor, inliers: Tensor, generator: torch.Generator) -> Tensor:
    """Whether a homography explains nearly all of each pair's inliers."""
    first, second = points.unbind(1)
    (x, y, one), zero = second.unbind(1), torch.zeros_like(second[:, 0])
    lines = torch.stack([one, zero, -x], 1), torch.stack([zero, one, -y], 1)
    rows = torch.stack([_outer(line, first) for line in lines], 2)

    def near(fits: Tensor) -> Tensor:
        moved = (fits.reshape(len(fits), -1, 3) @ first).unflatten(1, (-1, 3))
        moved = moved[:, :, :2] / moved[:, :, 2:] * second[:, None, 2:]
        misses = (moved - second[:, None, :2]).square().sum(2)
        return (misses < (2 * _TOLERANCE) ** 2) & inliers[:, None]

    picks = (random(generator, *inliers.shape) * inliers).topk(16).indices
    picks = torch.cat([picks.roll(shift, 1) for shift in (0, 1, 3, 7)], 1)
    samples = rows.gather(3, picks[:, None, None].expand(-1, 9, 2, -1)).view(len(rows), 9, 8, 16)
    fits = _orthogonal_to(samples, generator)
    fit = fits.gather(1, near(fits).sum(2, keepdim=True).argmax(1, keepdim=True).expand(-1, 1, 9))
    fit = _null_vector(rows.flatten(2), near(fit).repeat(1, 1, 2), fit)
    return near(fit).sum((1, 2)) > 0.8 * inliers.sum(1)


def _null_vector(rows: Tensor, weights: Tensor, guess: Tensor) -> Tensor:
    """[pairs, 1, 9]: the unit vector most nearly orthogonal to weighted [pairs, 9, n] rows."""
    rows = rows.double()
    normal = (rows * weights) @ rows.mT + 1e-9 * torch.eye(9, device=rows.device)
    inverse = torch.linalg.inv_ex(normal).inverse
    return unit(unit(guess.double() @ inverse) @ inverse @ inverse).float()
