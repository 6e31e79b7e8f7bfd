"""Finds the poses that cannot be trusted, and the solves that have folded."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from splatwright.capture.solver.arrays import count_by, cross, runs, sum_by, take, unit
from splatwright.capture.solver.bundle import Bundle, linearise, refit_points
from splatwright.capture.solver.pairs import groups
from splatwright.capture.solver.reconstruction import Graph, Reconstruction
from splatwright.capture.solver.resection import FEWEST_POINTS
from splatwright.capture.solver.tracks import meet, thinned

FEWEST_PHOTOS = 3
_MOST_UNCERTAINTY = 3  # pixels
_MOST_FOCAL_UNCERTAINTY = 0.015
_LONGEST_FOCAL = 6  # in longer sides
_MISSED_BY = math.radians(0.7)
_MOST_CONTRADICTION = 0.15
_AMPLE_POINTS = 150
_LEAST_PLACED = 0.9
SURE_MATCHES = 30  # fewer may be chance


def pair_agreement(model: Reconstruction) -> tuple[Tensor, Tensor]:
    """For each pair: its matches whose features share a point, and those that both have one."""
    graph = model.graph
    first, second = model.point[graph.ends]
    possible = (first >= 0) & (second >= 0)
    votes = torch.stack([possible & (first == second), possible]).long()
    joined, possible = sum_by(votes, graph.pair, len(graph.pair_matches))
    return joined, possible


def contradictions(model: Reconstruction, photos: Tensor) -> Tensor:
    """[2, pairs]: the matches whose rays cannot meet, of all that join `photos` to placed ones."""
    graph = model.graph
    judged = model.placed[graph.pairs].all(0) & photos[graph.pairs].any(0)
    matches = runs(graph.pair_matches, judged)
    first, second = model.point[take(graph.ends, matches)]
    matches = matches[(first != second) | (first < 0)]
    (here, first), (there, second) = map(model.rays, take(graph.ends, matches))
    baseline = unit(there - here, 0)
    near, far, sine = meet(first, second, baseline, 0)
    a, b = cross(first, baseline, 0), cross(second, baseline, 0)
    miss = (a * second).sum(0) / (a.square() + b.square()).sum(0).sqrt()
    wrong = (miss.abs() > _MISSED_BY) | ((near.minimum(far) < 0) & (sine > 3 * _MISSED_BY))
    counts = count_by(graph.pair[matches[wrong]], len(judged))
    return torch.stack([counts, graph.pair_matches * judged])


def contradicted(model: Reconstruction, by_pair: Tensor, share: float = 0.6) -> Tensor:
    """[photos] bool: over that `share` of the photo's matches are among the `contradictions`."""
    wrong, matches = sum_by(by_pair.repeat(1, 2), model.graph.pairs.flatten(), len(model.placed))
    return wrong > share * matches


def failed_photos(model: Reconstruction) -> dict[int, str]:
    """The placed photos that fail a check, each with the first of these that it fails.

    few points:  too few of its points are seen by two other photos
    uncertain:   its points are so bunched that they leave the rest of the picture open
    open focal:  its lens is its own, and a flat subject does not tell zooming from stepping back
    large error: it fits its points far worse than the others do, as with blur or a wrong lens
    disagrees:   most of its matches point to another pose, or a third if few points hold it
    """
    error, by_pair = photo_errors(model)[1], contradictions(model, model.placed)
    # A point of two views fits wherever the photo slides along their baseline.
    firm = count_by(model.graph.photo[model.observations(model.track_lengths() > 2)[0]], len(error))
    is_wrong = contradicted(model, by_pair)
    is_weak = contradicted(model, by_pair * ~is_wrong[model.graph.pairs].any(0), 0.35)
    checks = {
        "few points": firm < FEWEST_POINTS,
        "uncertain": ~(_uncertainty(model) * error < _MOST_UNCERTAINTY),
        "open focal": _focal_uncertainty(model) * error > _MOST_FOCAL_UNCERTAINTY,
        "large error": error > (4 * error.nanmedian()).clamp_min(1.5),
        "disagrees": is_wrong | (is_weak & (firm < _AMPLE_POINTS)),
    }
    failed = (
        torch.stack(list(checks.values()), 1) & (model.placed & ~model.held)[:, None]
    ).nonzero()
    return {index: list(checks)[check] for index, check in reversed(failed.tolist())}


def photo_errors(model: Reconstruction) -> tuple[Tensor, Tensor]:
    """Each photo's number of points, and their mean error."""
    features, point = model.observations()
    errors, photo = model.errors(features, take(model.points, point)), model.graph.photo[features]
    seen, sums = sum_by(torch.stack([torch.ones_like(errors), errors]), photo, len(model.placed))
    return seen, sums / seen


def mean_error(model: Reconstruction) -> float:
    """Each photo counts the same, since those that fit badly see few points."""
    return float(photo_errors(model)[1].nanmean())


def _uncertainty(model: Reconstruction) -> Tensor:
    """How far each photo's corners may be off, if its points are off by a pixel."""
    graph, photos = model.graph, len(model.placed)
    features, point = model.observations()
    photo, points = graph.photo[features], take(model.points, point)
    slopes = linearise(model, features, points, math.inf, cameras=True)[:, :6].double()
    rows = [sum_by((slopes[:, row, None] * slopes).sum(0), photo, photos) for row in range(6)]
    covariance = torch.linalg.inv_ex(torch.stack(rows).permute(2, 0, 1)).inverse
    nearness = (points - take(model.centres.T, photo)).square().sum(0).rsqrt()
    count, nearness = sum_by(torch.stack([torch.ones_like(nearness), nearness]), photo, photos)

    each = torch.arange(4 * photos, device=photo.device)
    sides = torch.stack([each % 2, each // 2 % 2]) - 0.5
    xy = sides * graph.xy.abs().amax(1, keepdim=True) * 1.5
    corners = replace(graph, xy=xy, weight=torch.ones_like(xy[0]), photo=each // 4)
    centres, directions = (probe := replace(model, graph=corners)).rays(each)
    points = centres + directions * (count / nearness)[corners.photo]
    moves = linearise(probe, each, points, math.inf, cameras=True)[:, :6].double()
    moves = moves.unflatten(2, (photos, 4)).permute(2, 0, 3, 1).flatten(1, 2)
    return ((moves @ covariance * moves).sum((1, 2)) / 8).sqrt()


def _focal_uncertainty(model: Reconstruction) -> Tensor:
    """By what share a focal length that one photo alone shows may be off, for a pixel of error."""
    graph, photos = model.graph, len(model.placed)
    shown_by = count_by(graph.lens[model.placed], graph.free.shape[1])
    alone = model.placed & (graph.free[0] & (shown_by == 1))[graph.lens]
    if not alone.any():
        return torch.zeros_like(alone, dtype=torch.float)
    features, point = model.observations(model.seen_by(alone))
    slopes = linearise(model, features, take(model.points, point), math.inf, cameras=True)[:, :7]
    normal = sum_by(
        (slopes[:, :, None].double() * slopes[:, None]).sum(0), graph.photo[features], photos
    )
    variance = torch.linalg.inv_ex(normal.permute(2, 0, 1)).inverse[:, 6, 6]
    return variance.abs().sqrt().nan_to_num(1) * alone


def only_turns(model: Reconstruction, flat: Tensor, batch: int) -> bool:
    """Whether cameras that all stand on one spot fit about as well. `flat` is of the pairs.

    Under a wrong focal length, turning on the spot passes for a walk along a wall.
    """
    graph, trial, chosen = model.graph, model.copy(), thinned(model, 16)
    matches = graph.pair_matches * model.placed[graph.pairs].all(0)
    if model.held.any() or (matches * flat).sum() < 0.9 * matches.sum():
        return False
    features, point = model.observations()
    trial.points = unit(sum_by(model.rays(features)[1], point, len(chosen)), 0)
    trial.centres.zero_()
    for scale in (100, 10, 1, 0.1):
        bundle = Bundle(trial, trial.placed, chosen, 12, batch)
        bundle.hold_centres()
        trial = bundle.adjust(scale, 1e-3)
        refit_points(trial, chosen, scale, 3)
    # An endless focal length would make a turn of any walk along a wall.
    is_likely = trial.lenses[0].exp().max() < _LONGEST_FOCAL * 2 * graph.xy.abs().max()
    return bool(is_likely) and trial.median_error(chosen) < 2 * model.median_error(chosen) + 0.05


def explained(model: Reconstruction) -> int:
    """The number of matches that the model makes points of. Of two solves, the better has more."""
    return int(pair_agreement(model)[0].sum())


def strained_share(model: Reconstruction) -> float:
    """The share of the photos that both keep fewer of their matches than most, and fit worse.

    A stretch of the model that has grown from a wrong first pair shows so, and in no other check.
    """
    graph, photos = model.graph, len(model.placed)
    inside = graph.pair_matches * model.placed[graph.pairs].all(0)
    by_pair = torch.stack([pair_agreement(model)[0], inside]).repeat(1, 2)
    joined, matches = sum_by(by_pair, graph.pairs.flatten(), photos)[:, model.placed]
    kept, error = joined / matches, photo_errors(model)[1][model.placed]
    strained = (kept < 0.75 * kept.nanmedian()) & (error > 1.5 * error.nanmedian())
    return float(strained.float().mean())


def doubt_of(models: Sequence[Reconstruction], graph: Graph) -> str:
    """What is wrong with a solve whose models come largest first, or "".

    A fold leaves the reprojection errors low, but contradicts many matches.
    """
    group = groups(len(graph.lens), graph.pairs[:, graph.pair_matches >= SURE_MATCHES])
    joined = int((group == 0).sum())
    placed = max((int((model.placed & (group == 0)).sum()) for model in models), default=0)
    if placed < _LEAST_PLACED * joined and joined >= FEWEST_PHOTOS:
        return f"only {placed} of {joined} photos that overlap fit into one part"
    if models:
        wrong, matches = contradictions(models[0], models[0].placed)
        # Good pairs hold false matches too, on a repeated pattern a fifth of them.
        share = float(wrong[2 * wrong > matches].sum() / matches.sum())
        if share > _MOST_CONTRADICTION:
            return f"{share:.0%} of the matches contradict the poses"
    return ""
