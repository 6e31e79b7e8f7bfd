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
from splatwright.capture.solver.reconstruction import Reconstruction
from splatwright.capture.solver.tracks import thinned

_FITTED = 256  # points of a photo, at most
_INDEPENDENT = 64  # More points than this say no more, since their errors are alike.
_STEPS = 8
_LONGEST_STEP = 0.3  # of the focal length
# Two focal lengths differ if they are this share apart, and this many standard deviations. On flat
# subjects, flaws such as a rolling shutter feign a quarter, and six deviations.
_APART = (0.3, 2.5), (0.05, 9), (0.015, 20)
# Standard deviations of a photo's focal length: the least, that of a subject with depth, the most
# for a lens of its own, and the most at which it shows a zoom to others.
_LEAST_SPREAD, _SHARP, _MOST_OPEN, _MOST_SPREAD = 0.0005, 0.005, 0.015, 0.08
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
    # What is held has next to none.
    return torch.full_like(model.lenses[0], _LEAST_SPREAD / 100).index_add(
        0, photos, spread + _LEAST_SPREAD
    )


def _deviations(focal: Tensor, spread: Tensor, other: Tensor) -> Tensor:
    """How far off `other` is. On a plane the misfit grows with the focal length's square."""
    return (2 * (other - focal)).expm1().abs() / (2 * spread)


def _differs(focal: Tensor, spread: Tensor, other: Tensor) -> Tensor:
    """Whether photos with these fits cannot have the `other` focal length; all are logarithms."""
    gap, deviations = (other - focal).abs(), _deviations(focal, spread, other)
    return torch.stack([(gap > share) & (deviations > count) for share, count in _APART]).any(0)


def _depths(model: Reconstruction) -> Tensor:
    """The logarithm of each photo's mean distance from its points."""
    features, point = model.observations()
    photo, count = model.graph.photo[features], len(model.placed)
    depths = (take(model.points, point) - take(model.centres.T, photo)).norm(dim=0).log()
    return sum_by(depths, photo, count) / count_by(photo, count)


def has_odd_focals(own: Reconstruction, shared: Tensor) -> bool:
    """Whether a photo of a model `with_own_focals` does not have its `shared` focal length.

    On a plane, a rolling shutter feigns any zoom, at random. So there the odd photo must come to be
    as far from the subject as others are. And either the rest fit their lenses, or most photos that
    seem as near as it does are odd in the same way.
    """
    spread = fit_focals(own := own.copy())
    focal, spread, shared, depth = torch.stack([own.lenses[0], spread, shared, _depths(own)])[
        :, own.placed
    ]
    odd, change = _differs(focal, spread, shared), focal - shared
    gap, seeming = change[odd].abs(), depth - change
    peers = (depth[odd, None] - depth[~odd]).abs() < gap[:, None] / 4
    alike = (seeming[odd, None] - seeming).abs() < gap[:, None] / 4
    agreeing = (alike & (change / change[odd, None] > 0.4)).sum(1)
    is_calm = (gap > 15 * change.abs().quantile(0.25)) & (
        _deviations(focal, spread, shared).quantile(0.4) < 2
    )
    is_likely = (peers.sum(1) > 0.1 * len(depth)) & (is_calm | (agreeing > 2 + 0.5 * alike.sum(1)))
    return bool(((spread[odd] < _SHARP) | is_likely).any())


def with_shared_zooms(
    model: Reconstruction, before: Reconstruction, share: bool
) -> Reconstruction | None:
    """Photos that shared a lens `before`, and whose own focal lengths agree, share one again.

    Those whose zoom stays open are no longer placed. Without `share`, each keeps its own lens.
    Returns None if the zooms are likely feigned: the subject is flat, and most photos are alone
    with an open focal length, or their distances from it vary more than before.
    """
    spread, lens = fit_focals(model := model.copy()), model.graph.lens.clone()
    first, fits = before.graph, torch.stack([model.lenses[0], spread, _depths(model)]).cpu()
    for number in first.lens[model.placed].unique() if share else ():
        own = where(model.placed & (first.lens == number))
        zoom, is_sure = (t.to(own.device) for t in _zooms(*fits[:, own.cpu()]))
        lens[own], model.placed[own] = own[zoom], is_sure | model.held[own]
    is_open = (count_by(lens, len(lens))[lens] == 1) & (spread > _MOST_OPEN)
    fit_focals(model, model.lenses[0, lens])
    refit_points(model, model.seen_by(model.placed), 2, 3)
    now, then = (_depths(m)[m.placed & before.placed].std() for m in (model, before))
    if spread[model.placed].median() > _SHARP and (
        now > then + 0.01 or 2 * is_open[model.placed].sum() > model.placed.sum()
    ):
        return None
    model.placed &= ~is_open
    free = torch.cat([model.graph.free[:1], take(first.free[1:], first.lens)])
    guess = torch.cat([model.lenses[:1], take(first.guess[1:], first.lens)])
    return replace(model, graph=replace(model.graph, lens=lens, guess=guess, free=free))


def _runs(focal: Tensor, spread: Tensor, depth: Tensor, least_gap: float) -> dict[int, Tensor]:
    """The runs of focal lengths that are zooms, the longest first, each under its middle photo."""
    shown = where(spread <= spread.min().clamp_min(_MOST_SPREAD))
    shown = shown[focal[shown].argsort()]
    gaps = focal[shown].diff() > (3 * spread[shown[1:]].hypot(spread[shown[:-1]])).clamp_min(
        least_gap
    )
    runs, found = (
        sorted(shown.tensor_split(where(gaps) + 1), key=len, reverse=True),
        dict[int, Tensor](),
    )
    for run in runs:
        weights = (spread[run] ** -2).cumsum(0)
        middle = int(run[(weights < weights[-1] / 2).sum()])
        stride = depth[run].median() - depth[runs[0]].median()
        is_steady = stride.abs() <= (stride - focal[run].median() + focal[runs[0]].median()).abs()
        mean_spread = spread[middle] / min(len(run), 4) ** 0.5
        is_new = _differs(focal[middle], mean_spread, focal[list(found)]).all()
        if run is runs[0] or (is_new and (is_steady or spread[middle] < _MOST_OPEN)):
            found[middle] = run
    return found


def _zooms(focal: Tensor, spread: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
    """For each photo, the photo whose focal length it takes, and whether it surely has that."""
    runs = _runs(focal, spread, depth, 0.015)
    if len(runs) > _MOST_ZOOMS:  # The distortion that the wrong lens took on may blur the steps.
        runs = _runs(focal, spread, depth, max(0.015, float(focal.sort().values.diff().max()) / 4))
    if len(runs) > _MOST_ZOOMS:
        return torch.arange(len(focal)), torch.ones_like(focal, dtype=torch.bool)
    zooms, sizes = list(runs), list(map(len, runs.values()))

    # Where a plane leaves it open, the camera more likely kept its distance than its zoom.
    strides = (depth - depth[runs[zooms[0]]].median() - focal)[:, None] + focal[zooms]
    misses = _deviations(focal[:, None], spread[:, None], focal[zooms]), strides / _USUAL_STRIDE
    odds = torch.tensor(sizes) * ((1 + torch.stack(misses) ** 2 / 4) ** -2.5).prod(0)  # Student's
    choice = odds.argmax(1, keepdim=True)
    best = torch.tensor(zooms)[choice[:, 0]]
    stride = strides.gather(1, choice)[:, 0].abs()
    is_sure = (odds * ((focal[zooms] - focal[best, None]).abs() > 0.1)).sum(1) < 0.1 * odds.sum(1)
    # Even a clear choice is in doubt if it is an unusual distance, or far from the photo's own fit.
    is_sure &= (stride < 3 * _USUAL_STRIDE) | (spread < _MOST_OPEN)
    is_sure &= ((focal - focal[best]).abs() < 0.4) | ~_differs(focal, spread, focal[best])
    is_sure |= (stride < _USUAL_STRIDE / 2) & (spread > _MOST_OPEN)
    is_sure[zooms], best[zooms] = True, torch.tensor(zooms)
    return best, is_sure
