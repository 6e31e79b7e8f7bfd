"""The mapper alone, on made-up matches of paths that are too long to render."""

import numpy as np
import pytest
import torch

from benchmarks.poses import pose_errors
from splatwright.capture.solver import checks
from splatwright.capture.solver.effort import effort_for
from splatwright.capture.solver.graph import Matched, make_graph
from splatwright.capture.solver.mapper import Mapper
from splatwright.capture.solver.matching import Matches
from splatwright.capture.solver.records import LensHint, Photo
from splatwright.capture.solver.tracks import prune
from tests.support import rooms

LENS, SLOTS = rooms.lens(1000, 750), 400


def ring_road(count, noise, false_pairs=(), seed=0):
    """The poses and graph of photos that look outwards from a circle."""
    random, angles = np.random.default_rng(seed), np.arange(count) * 2 * np.pi / count

    def on_circle(angle, radius, height):
        return np.stack([radius * np.cos(angle), radius * np.sin(angle), height], -1)

    radius, total = count / (2 * np.pi), 40 * count
    turns, depths, heights = random.uniform([0, 3, -1.5], [2 * np.pi, 6, 1.5], (total, 3)).T
    points = on_circle(turns, radius + depths, heights)
    poses = [
        rooms.looking(on_circle(a, radius, 0), on_circle(a, radius + 9, np.sin(9 * a)))
        for a in angles
    ]
    keypoints, shown = np.ones((count, SLOTS, 3), np.float32), []
    for photo, (rotation, centre) in enumerate(poses):
        local = (points - centre) @ rotation.T
        xy = local[:, :2] / local[:, 2:] * LENS.fx + (LENS.cx, LENS.cy)
        seen = np.flatnonzero((local[:, 2] > 0) & ((xy > 5) & (xy < (995, 745))).all(1))[:SLOTS]
        keypoints[photo, : len(seen), :2] = xy[seen] + random.normal(0, noise, (len(seen), 2))
        shown.append(seen)
    pairs, ends = [], []
    for first in range(count):
        for second in ((first + step) % count for step in (1, 2, 3)):
            slots = np.intersect1d(shown[first], shown[second], return_indices=True)[1:]
            pairs.append((first, second))
            ends.append(np.array(slots) + SLOTS * np.array(pairs[-1])[:, None])
    for first, second in false_pairs:  # as if `second` showed a copy of what `first` shows
        keypoints[second, -40:] = keypoints[first, :40] + np.array([3, 0, 0])
        pairs.append((first, second))
        ends.append(np.arange(40) + np.array([[SLOTS * first], [SLOTS * (second + 1) - 40]]))
    counts, keypoints = torch.tensor([end.shape[1] for end in ends]), torch.from_numpy(keypoints)
    matches = Matches(torch.tensor(pairs).T, None, None, counts, torch.from_numpy(np.hstack(ends)))
    photos, hints = [Photo("", None, 0)] * count, [LensHint(*LENS.size)]
    guess = rooms.lens(1000, 750, 1.0)
    return poses, make_graph(photos, hints, [guess], Matched(None, keypoints, None, matches))[0]


def mapped(graph):
    effort = effort_for(len(graph.lens), torch.device("cpu"))
    (model,) = Mapper(graph, effort, torch.Generator().manual_seed(0), int).models(None)
    return model


def solved(poses, graph):
    """The one model, and its worst error of rotation."""
    model = mapped(graph)
    assert model.placed.all()
    found = model.rotations.double().numpy(), model.centres.double().numpy()
    return model, pose_errors(*found, *map(np.array, zip(*poses)))[0].max()


@pytest.mark.parametrize("closing", [True, False])
def test_a_long_loop_is_closed(monkeypatch, closing):
    if not closing:
        monkeypatch.setattr(Mapper, "_close_loops", lambda _, model: model)
    model = mapped(ring_road(100, noise=0.7)[1])
    joined, possible = checks.pair_agreement(model)
    assert (model.placed.all() & (joined >= 0.5 * possible).all()) == closing


def test_repeated_patterns_do_not_fold_the_model():
    poses, graph = ring_road(50, noise=0.3, false_pairs=[(i, i + 25) for i in range(0, 25, 4)])
    model, error = solved(poses, graph)
    assert error < 0.5 and not checks.doubt_of([model], graph)


def test_a_photo_that_only_pairs_hold_is_not_placed():
    model, _ = solved(*ring_road(48, noise=0.3))
    features, _ = model.observations(model.seen_by(torch.arange(48) == 20))
    model.point[features[(model.graph.photo[features] - 20.5).abs() > 1]] = -1
    prune(model, 4)
    assert (
        checks.photo_errors(model)[0][20] > 50 and checks.failed_photos(model)[20] == "few points"
    )


def test_a_fold_is_noticed():
    poses, graph = ring_road(48, noise=0.3)
    model, _ = solved(poses, graph)
    assert not checks.doubt_of([model], graph) and not checks.failed_photos(model)
    stretched = model.copy()
    stretched.centres[:6] += 0.02 * torch.randn(6, 3, generator=torch.Generator().manual_seed(0))
    prune(stretched, 4)
    assert checks.strained_share(model) == 0 and checks.strained_share(stretched) > 0.04
    turned = torch.arange(48) % 4 == 0
    model.rotations[turned] = model.rotations[turned].roll(1, 0)
    prune(model, 4)
    assert "contradict" in checks.doubt_of([model], graph)
    assert list(checks.failed_photos(model))[::-1] == list(range(0, 48, 4))
