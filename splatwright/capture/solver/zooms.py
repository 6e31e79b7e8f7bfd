"""Finds the photos whose focal length is not their lens's, as after a zoom that no tag tells."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from splatwright.capture.solver.arrays import (
    count_by,
    evenly,
    inverse_root,
    rotation_by,
    starts,
    sum_by,
    take,
    times,
    where,
)
from splatwright.capture.solver.bundle import linearise, refit_points
from splatwright.capture.solver.optics import SPHERE
from splatwright.capture.solver.reconstruction import Graph, Reconstruction
from splatwright.capture.solver.tracks import thinned

_FITTED = 256  # points of a photo, at most
_INDEPENDENT = 64  # More points than this say no more, since their errors are alike.
_STEPS = 8
_LONGEST_STEP = 0.3  # of the focal length
# Two focal lengths differ if they are this share apart, and this many standard deviations. On flat
# subjects, flaws such as a rolling shutter feign a quarter, and six deviations.
_APART = (0.3, 2.5), (0.05, 9), (0.015, 20)
_LEAST_SPREAD, _MOST_SPREAD = 0.0005, 0.08  # the latter of a photo that shows its zoom
_MOST_ZOOMS = 3  # of a lens; more are a gradual one
_USUAL_STRIDE = 0.15  # the share by which the distance to the subject varies


def with_own_focals(model: Reconstruction) -> Reconstruction:
    """Each photo gets a copy of its lens, in which only the focal length is free."""
    graph, own = model.graph, torch.arange(len(model.placed), device=model.placed.device)
    lenses, shift = take(model.lenses, graph.lens), take(graph.shift, graph.lens)
    free = torch.zeros_like(lenses, dtype=torch.bool)
    free[0] = ~model.held & (graph.kinds != SPHERE)
    graph = replace(graph, lens=own, guess=lenses, free=free, shift=shift)
    return replace(model, graph=graph, lenses=lenses).copy()


def fit_focals(model: Reconstruction, goal: Tensor | None = None) -> Tensor:
    """Refits each photo of a model `with_own_focals`, as if the other photos were held.

    Returns the standard deviation of each focal length's logarithm. With a `goal` for those
    logarithms, the poses are fitted to that.
    """
    graph, (features, point) = model.graph, model.observations(thinned(model, 16))
    points, counts = take(model.points, point), count_by(graph.photo[features], len(model.placed))
    photos = where(model.placed & graph.free[0] & (counts > 0))
    picks, real = evenly(counts[photos], _FITTED)
    picks = (picks + starts(counts)[photos, None]).flatten()
    errors = (model.errors(features, points) * graph.weight[features]).clamp_min(0.01)
    noise = errors[picks].view_as(real).masked_fill(~real, torch.nan).nanmedian(1).values
    scale, worse = 3 * float(errors.median()), (noise / errors.median()).repeat_interleave(_FITTED)

    # Points made from a wrong pose would bear it out. So each photo moves its own copy of them,
    # against the [3, 3] stiffness and the pull of their other views.
    rows = linearise(model, features, points, scale, cameras=False).double()
    terms = times(rows[:, :3].transpose(0, 1), rows)
    others = take(sum_by(terms, point, model.points.shape[1]), point[picks]) - take(terms, picks)
    stiffness, pull = (others * worse.clamp_min(1) ** 2).split(3, 1)
    features, points = features[picks], take(points, picks)

    def products(rows: Tensor) -> Tensor:
        rows = (rows.unflatten(2, real.shape) * real).permute(2, 1, 0, 3).flatten(2)
        return rows @ rows.mT

    for _ in range(_STEPS):
        rows = linearise(model, features, points, scale * worse, cameras=True).double()
        by_point, rows = rows[:, -4:-1].transpose(0, 1), rows[:, [*range(7), -1]]
        blocks = stiffness + times(by_point, by_point.transpose(0, 1))
        blocks.diagonal().add_(blocks.diagonal().mean(1, True) * 1e-6)
        root, coupling = inverse_root(blocks), times(by_point, rows)
        coupling[:, 7:] += pull
        coupling, own = times(root, coupling), products(rows)
        variance = own[:, 7, 7] / real.sum(1).clamp_max(_INDEPENDENT)
        sums = own - products(coupling)
        sums[:, 6, 6] += variance  # It holds what the points leave open.
        inverse = torch.linalg.inv_ex(sums[:, :7, :7]).inverse
        step = -(inverse @ sums[:, :7, 7:])[..., 0]
        if goal is not None:
            short = (goal - model.lenses[0])[photos].expm1() - step[:, 6]
            step += inverse[:, 6] / inverse[:, 6, 6:] * short[:, None]
        step = pad(step, (0, 1), value=1) / (step[:, 6:].abs() / _LONGEST_STEP).clamp_min(1)
        step = step.nan_to_num(0, 0, 0)
        pushes = times(coupling, step.T.repeat_interleave(_FITTED, 1)[:, None])
        moves, step = -times(root.transpose(0, 1), pushes), step.float()
        points, pull = points + moves[:, 0].float(), pull + times(stiffness, moves)
        model.rotations[photos] = rotation_by(step[:, :3]) @ model.rotations[photos]
        model.centres[photos] += step[:, 3:6]
        model.lenses[0, photos] += step[:, 6].log1p()  # It grows in step with the distance.
        if not (step[:, 6].abs() > 0.005).any():
            break
    spread = (inverse[:, 6, 6] * variance).abs().sqrt().float().nan_to_num(1)
    return torch.full_like(model.lenses[0], _LEAST_SPREAD / 100).index_add(
        0, photos, spread + _LEAST_SPREAD
    )


def _deviations(focal: Tensor, spread: Tensor, other: Tensor) -> Tensor:
    """How far off `other` is. On a plane the misfit grows with the focal length's square."""
    return (2 * (other - focal)).expm1().abs() / (2 * spread)


def differs(focal: Tensor, spread: Tensor, other: Tensor) -> Tensor:
    """Whether photos with these fits cannot have the `other` focal length; all are logarithms."""
    gap, deviations = (other - focal).abs(), _deviations(focal, spread, other)
    return torch.stack([(gap > share) & (deviations > count) for share, count in _APART]).any(0)


def with_shared_zooms(model: Reconstruction, first: Graph, share: bool) -> Reconstruction:
    """Photos that shared a lens in `first`, and whose own focal lengths agree, share one again.

    Those whose zoom stays open are no longer placed. Without `share`, each keeps its own lens.
    """
    spread, lens = fit_focals(model := model.copy()), model.graph.lens.clone()
    features, point = model.observations()
    photo = model.graph.photo[features]
    depths = (take(model.points, point) - take(model.centres.T, photo)).norm(dim=0).log()
    depth = sum_by(depths, photo, len(lens)) / count_by(photo, len(lens))
    fits = torch.stack([model.lenses[0], spread, depth]).cpu()
    for number in first.lens[model.placed].unique() if share else ():
        own = where(model.placed & (first.lens == number))
        zoom, is_sure = (t.to(own.device) for t in _zooms(*fits[:, own.cpu()]))
        lens[own], model.placed[own] = own[zoom], is_sure | model.held[own]
    fit_focals(model, model.lenses[0, lens])
    refit_points(model, model.seen_by(model.placed), 2, 3)
    free = torch.cat([model.graph.free[:1], take(first.free[1:], first.lens)])
    guess = torch.cat([model.lenses[:1], take(first.guess[1:], first.lens)])
    return replace(model, graph=replace(model.graph, lens=lens, guess=guess, free=free))


def _zooms(focal: Tensor, spread: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
    """For each photo, the photo whose focal length it takes, and whether it surely has that."""
    shown = where(spread <= spread.min().clamp_min(_MOST_SPREAD))
    shown = shown[focal[shown].argsort()]
    gaps = focal[shown].diff() > (3 * spread[shown[1:]].hypot(spread[shown[:-1]])).clamp_min(0.015)
    zooms, sizes = list[int](), list[int]()
    for run in sorted(shown.tensor_split(where(gaps) + 1), key=len, reverse=True):
        weights = (spread[run] ** -2).cumsum(0)
        middle = int(run[(weights < weights[-1] / 2).sum()])
        if differs(focal[middle], spread[middle] / min(len(run), 4) ** 0.5, focal[zooms]).all():
            zooms.append(middle)
            sizes.append(len(run))

    if len(zooms) > _MOST_ZOOMS:
        return torch.arange(len(focal)), torch.ones_like(focal, dtype=torch.bool)

    # Where a plane leaves it open, the camera more likely kept its distance than its zoom.
    strides = (depth - depth[shown].median() - focal)[:, None] + focal[zooms]
    misses = _deviations(focal[:, None], spread[:, None], focal[zooms]), strides / _USUAL_STRIDE
    odds = torch.tensor(sizes) * ((1 + torch.stack(misses) ** 2 / 4) ** -2.5).prod(0)  # Student's
    choice = odds.argmax(1, keepdim=True)
    best = torch.tensor(zooms)[choice[:, 0]]
    is_sure = (odds * ((focal[zooms] - focal[best, None]).abs() > 0.1)).sum(1) < 0.1 * odds.sum(1)
    is_sure &= (strides.gather(1, choice)[:, 0].abs() < 3 * _USUAL_STRIDE) | (spread < 0.02)
    is_sure &= ((focal - focal[best]).abs() < 0.4) | ~differs(focal, spread, focal[best])
    is_sure[zooms], best[zooms] = True, torch.tensor(zooms)
    return best, is_sure
