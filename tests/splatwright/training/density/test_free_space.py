"""Cameras along the x axis look up the z axis at a wall."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from arguments.training import resolve
from diff_gaussian_rasterization.fused.adam import pack_moments
from diff_gaussian_rasterization.fused.raw import POSITION, SCALE
from diff_gaussian_rasterization.fused.state import GaussianState, Statistic
from scene.view import Lens, View
from splatwright.training.density import make_strategy
from splatwright.training.density.free_space import FreeSpace
from splatwright.training.density.strategy import SceneFacts
from splatwright.training.schedule import Schedule
from tests.support.splats import random_gaussians

WALL = np.random.default_rng(0).uniform([-20, -10, 30], [30, 10, 30], (500, 3)).astype(np.float32)


def cameras(*xs):
    lens = Lens(64, 48, 64, 64, 32, 24)
    return [View(str(x), np.eye(3), np.array([x, 0.0, 0.0]), lens) for x in xs]


def is_fog(space, *position):
    rows, is_inside, _ = space.fog(torch.tensor([position]), torch.tensor([0.01]))
    return bool(len(rows) and is_inside[0])


def test_only_the_view_from_a_wide_gap_is_kept_clear():
    space = FreeSpace(cameras(8, 0, 9, 10, 11, 12, 13, 14), WALL, 30)
    assert space.gaps == 1
    assert all(is_fog(space, x, 0.0, z) for x in np.arange(1, 7, 0.25).tolist() for z in (0.1, 2.5))
    behind, below, far_ahead, among_close = (4.0, 0, -1), (4.0, 1.6, 1), (4.0, 0, 4), (12.0, 0, 1)
    assert not any(is_fog(space, *place) for place in (behind, below, far_ahead, among_close))


def test_a_thing_with_points_of_its_own_stays():
    pillar = np.float32([(4, y, 1.5) for y in np.linspace(-0.5, 0.5, 9)])
    assert not is_fog(FreeSpace(cameras(0, 8), np.concatenate([WALL, pillar]), 30), 4.0, 0.0, 1.5)


def test_no_path_joins_cameras_that_are_close_far_apart_opposed_or_alone():
    first, second = cameras(0, 8)
    opposed = [first, replace(second, rotation=np.diag([-1.0, 1, -1]))]
    for views in (cameras(0, 1, 2), cameras(0, 20), opposed, cameras(0), cameras(0, 0)):
        assert FreeSpace(views, WALL, 30).gaps == 0


def strategy_and_state(positions, scales, space=None, **flags):
    recipe = resolve({"preset": "fast", "opacity_fade": 0, "scale_fade": 0} | flags).optimization
    count = len(positions)
    raw = random_gaussians(count, 0)._replace(
        xyz=torch.tensor(positions),
        scaling=torch.tensor(scales).log(),
        opacity=torch.zeros(count, 1),
        rotation=torch.eye(4)[[0] * count],
    )
    state = GaussianState.from_raw(raw, Schedule(recipe, 1, False).adam, torch.device("cpu"))
    return make_strategy(recipe, SceneFacts(1, 100, 3072, count, False, space)), state


def test_fog_is_removed_and_large_neighbours_shrink_until_the_run_ends():
    places = [(4.0, 0, 1), (4.0, 2, 0.0), (4.0, 0, -2), (4.0, 0, 30)]
    space = FreeSpace(cameras(0, 8), WALL, 30)
    strategy, state = strategy_and_state(places, [(1.0, 0.1, 0.1)] * 4, space, clear_fog=True)
    assert strategy.next_event(5900) == 5940
    strategy.act(state, 5940, lambda wanted: wanted)
    by_depth = state.current_geometry(SCALE).exp()[state.current_geometry(POSITION)[:, 2].argsort()]
    expected = torch.tensor([(1.0, 0.1, 0.1), (0.28, 0.1, 0.1), (1.0, 0.1, 0.1)])
    assert torch.allclose(by_depth, expected, atol=0.02)


@pytest.mark.parametrize(("clear_fog", "axis"), [(False, 2), (True, 0)])
def test_a_split_avoids_the_axis_that_the_loss_hardly_feels(clear_fog, axis):
    strategy, state = strategy_and_state([(0.0, 0, 9)], [(0.2, 0.1, 0.4)], clear_fog=clear_fog)
    squares = torch.tensor([[1.0, 1.0, 1e-4]])
    state.geometry_moments[:, SCALE] = pack_moments(0 * squares, squares, 1e-15, None)
    state.statistics[:, Statistic.ABSOLUTE_GRADIENT] = 1
    state.reserve(2)
    strategy.densify(state, strategy.rounds[0], lambda wanted: wanted)
    first, second = state.current_geometry(POSITION)
    assert (first - second).nonzero().tolist() == [[axis]]


def test_no_gaussian_that_is_near_the_path_or_large_is_overlooked():
    space, noise = FreeSpace(cameras(0, 1, 10, 11), WALL, 30), torch.Generator().manual_seed(0)
    positions = 10 * torch.randn(20000, 3, generator=noise) + torch.tensor([5.0, 0, 0])
    sizes = 2 * torch.rand(20000, generator=noise) ** 4
    rows = space.fog(positions, sizes)[0].tolist()
    distances = torch.cdist(positions, space._positions).amin(1)
    due = ((distances < space._reach) | (sizes > 0.2 * distances)).nonzero()[:, 0].tolist()
    assert set(due) <= set(rows) and 500 < len(due) < len(rows) < 2 * len(due)
