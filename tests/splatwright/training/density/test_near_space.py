"""Cameras along the x axis look up the z axis at a wall, 30 away."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from diff_gaussian_rasterization.fused.raw import OPACITY, POSITION, SCALE
from splatwright.training.density.near_space import NearSpace
from tests.splatwright.training.density.test_free_space import WALL, cameras, strategy_and_state

ROW = cameras(*range(-12, 30, 6))


def fog(views, points, *positions, turn=0):
    return NearSpace(views, points, 30).fog(torch.tensor(positions).float(), turn).tolist()


def test_only_what_lies_just_before_a_camera_is_fog():
    assert all(fog(ROW, WALL, (0, 0, 0.1), (0.5, 0.4, 2), (3, 0, 8), (24, 0, 14)))
    behind, beside, above, past_halfway = (0, 0, -1), (3, 0, 2), (0, -2, 2), (24, 0, 16)
    assert not any(fog(ROW, WALL, behind, beside, above, past_halfway, (0, 0, 30)))


def test_a_thing_with_points_of_its_own_stays_but_stray_points_shield_nothing():
    pillar = np.float32([(0, y, 4) for y in np.linspace(-0.5, 0.5, 9)])
    assert fog(ROW, np.concatenate([WALL, pillar]), (0, 0, 4), (0, 0, 1)) == [False, True]
    assert fog(ROW, np.concatenate([WALL, pillar[:2]]), (0, 0, 4)) == [True]


def test_a_subject_without_points_stays_if_many_cameras_frame_it():
    assert fog(cameras(-2, -1, 0, 1, 2, 20, 25), WALL, (0, 0, 8), (20, 0, 4)) == [False, True]


def test_a_subject_without_points_stays_if_cameras_surround_it():
    opposite = replace(ROW[0], rotation=np.diag([-1.0, 1, -1]), position=np.array([0, 0, 8.0]))
    assert fog(ROW, WALL, (0, 0, 4)) == [True]
    assert fog([*ROW, opposite], WALL, (0, 0, 4)) == [False]


def test_a_camera_that_sees_few_points_or_far_ones_clears_little():
    assert fog(ROW, -WALL, (0, 0, 1)) == [False]
    assert fog(ROW, WALL * [1, 1, 100], (24, 0, 14), (24, 0, 16)) == [True, False]


@pytest.mark.parametrize("count", [8, 9, 43])
def test_every_camera_gets_its_turn(count):
    xs = np.linspace(-10, 20, count).tolist()
    before = [(x, 0, 0.1) for x in xs]
    turns = [fog(cameras(*xs), WALL, *before, turn=turn) for turn in range(7, 7 - count // -8)]
    assert np.sum(turns, 0).tolist() == [1] * count


def test_densifying_removes_the_fog_but_nothing_solid():
    places = [(0.0, 0, 2), (0.0, 0, 3), (0.0, 0, 30)]
    strategy, state = strategy_and_state(places, [(0.1, 0.1, 0.1)] * 3)
    state.shift_geometry(OPACITY, torch.tensor([0, 2]), torch.tensor(-2.0))
    strategy.facts = replace(strategy.facts, near_space=NearSpace(ROW, WALL, 30))
    strategy.densify(state, strategy.rounds[0], lambda wanted: wanted)
    assert sorted(state.current_geometry(POSITION)[:, 2].tolist()) == [3, 30]


@pytest.mark.parametrize(("ensemble", "longest"), [(3, 12), (1, 20)])
def test_an_ensembles_giants_shrink_until_the_run_ends(ensemble, longest):
    places = [(0.0, 0, 30), (0.0, 0, 30), (0.0, 0, 1)]
    scales = [(20.0, 0.1, 1), (0.1, 0.1, 11), (0.1, 0.1, 2)]
    strategy, state = strategy_and_state(places, scales, ensemble=ensemble, ensemble_from_iter=1000)
    facts = replace(strategy.facts, near_space=NearSpace(ROW, WALL, 30))
    strategy = type(strategy)(strategy.options, facts, strategy.team)
    assert strategy.next_event(5900) == (5940 if ensemble > 1 else None)
    strategy.act(state, 5940, lambda wanted: wanted)
    expected = torch.tensor([(longest, 0.1, 1), *scales[1:]])
    torch.testing.assert_close(state.current_geometry(SCALE).exp(), expected)


def test_a_model_may_have_no_giants():
    rows, limits = NearSpace(ROW, WALL, 30).giants(torch.zeros(2, 3), torch.ones(2))
    assert len(rows) == len(limits) == 0
