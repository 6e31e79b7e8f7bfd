"""Shards simulated in one process, against the same batch on one device."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from diff_gaussian_rasterization.fused.raw import MEMBER
from diff_gaussian_rasterization.fused.state import GaussianState
from diff_gaussian_rasterization.fused.step import Statistics
from diff_gaussian_rasterization.native import sharded
from diff_gaussian_rasterization.native.renderer import NativeRenderer
from diff_gaussian_rasterization.native.sharded import ShardedStepper
from diff_gaussian_rasterization.native.transfers import simulate
from tests.submodules.kernels.test_step import CPU, MIXED_VIEWS, Run, assert_close
from tests.support.splats import orbit_view

FEW = {"statistics": Statistics.GRADIENT}


class Shards(Run):
    """A `Run` whose rows are cut into shards of these sizes."""

    def __init__(self, stages, sizes, **setup):
        super().__init__(stages, count=sum(sizes), **setup)
        self.ranks = []
        for rank, rows in enumerate(torch.arange(sum(sizes)).split(sizes)):
            raw = self.start.map(lambda values, rows=rows: values[rows])
            state = GaussianState.from_raw(raw, self.state.schedule, stages.device)
            state.geometry[:, MEMBER] = self.state.geometry[rows, MEMBER]
            setup = replace(self.setup, extras=deepcopy(self.setup.extras))
            self.ranks.append(ShardedStepper(stages, state, setup, rank, len(sizes), None))

    def attempt(self, steps, **options):
        simulate([rank.beginning(self.plan(steps, **options)) for rank in self.ranks])
        for _ in range(steps):
            simulate([rank.stepping() for rank in self.ranks])
        losses = [np.stack(each) for each in simulate([rank.finishing() for rank in self.ranks])]
        assert all(np.array_equal(each, losses[0]) for each in losses)
        for name in GaussianState.ARRAYS:
            setattr(self.state, name, torch.cat([getattr(r.state, name) for r in self.ranks]))
        (self.state.step,) = {rank.state.step for rank in self.ranks}
        return losses[0]


def assert_same_training(ours, whole):
    # Moments are rounded at random to 8 bits, and a shard draws other numbers than the whole.
    for moments in zip(ours.state.moments(), whole.state.moments(), strict=True):
        assert_close(*moments, 2e-2)
    assert_close(ours.movement(), whole.movement(), 3e-2)
    assert_close(ours.state.statistics.T, whole.state.statistics.T, 1e-2)


CASES = {
    "dropout": ([150], {}, {"dropout": 0.3}),
    "members": ([80, 70], {"batch_size": 2}, {"members": 3}),
    "two": ([80, 70], {"batch_size": 2}, FEW),
    "an empty shard": ([90, 0, 60], {"batch_size": 3, "antialiasing": True}, {}),
    "more ranks than views": ([1, 300, 20, 29], {"batch_size": 4, "stored_degree": 1}, FEW),
    "two views each": ([70, 80], {"batch_size": 4, "exposure": True}, {"shrink": 2}),
    "depth": ([80, 70], {"batch_size": 2, "planes": ["has_depth", "has_mask"]}, FEW),
    "penalties": ([30, 120], {"batch_size": 2}, {"opacity_penalty": 0.1, "scale_penalty": 0.1}),
    "cells": ([80, 70], {"batch_size": 4, "cells": True}, FEW),
    "sparse": ([80, 70], {"batch_size": 2, "sparse": True}, FEW),
    "one": ([150], {}, FEW),
}


@pytest.mark.parametrize("case", CASES)
def test_shards_train_as_the_whole(stages, case):
    sizes, setup, options = CASES[case]
    ours, whole = Shards(stages, sizes, **setup), Run(stages, count=sum(sizes), **setup)
    np.testing.assert_allclose(ours.train(1, **options), whole.train(1, **options), rtol=1e-5)
    assert_close(ours.state.statistics.T, whole.state.statistics.T, 1e-4)
    np.testing.assert_allclose(ours.train(2, **options), whole.train(2, **options), rtol=2e-4)
    assert_same_training(ours, whole)
    if whole.exposure:
        first, second = (rank.setup.extras[0].values for rank in ours.ranks)
        assert torch.equal(first, second)
        assert_close([first], [whole.exposure.values], 1e-4)
    if whole.cells:
        first, second = (rank.setup.extras[-1].values for rank in ours.ranks)
        assert torch.equal(first, second)
        assert_close(first, whole.cells.values, 1e-3)


def test_images_and_gradients_are_the_same_to_rounding(stages, monkeypatch):
    views = [orbit_view(angle, 90, 60, distance=1.5) for angle in (0.3, 2.0)]
    ours = Shards(stages, [250, 150], views=views, batch_size=2, size=0.06)
    whole = Run(stages, count=400, views=views, batch_size=2, size=0.06)
    monkeypatch.setattr(stages, "update", lambda model: None)  # which would clear the gradients
    for run in (ours, whole):
        run.train(1)

    def gradients(stepper):
        return stepper._splats.gradients.view(torch.float32).view(2, -1, 12)

    gathered = torch.cat([gradients(rank) for rank in ours.ranks], dim=1)
    assert_close(gathered.unbind(2), gradients(whole.stepper).unbind(2), 1e-4)
    assert gathered.count_nonzero() > 2000
    assert_close(ours.ranks[-1]._images, whole.stepper._images, 1e-4)


def test_a_slot_that_is_outgrown_stops_every_rank_at_that_step(stages, monkeypatch):
    setup = {"batch_size": 2, "exposure": True}
    ours, whole = Shards(stages, [200, 200], **setup), Run(stages, count=400, **setup)
    ours.train(3)  # in which the tile lists find their size
    expected = whole.train(7)[:, 3:]
    sizes_of = ours.ranks[1]._slot_sizes

    def too_small_at_the_third_step(plan):
        sizes = sizes_of(plan)
        sizes[4] = 4
        return sizes

    with monkeypatch.context() as patch:
        patch.setattr(ours.ranks[1], "_slot_sizes", too_small_at_the_third_step)
        before = ours.attempt(4)
    assert ours.state.step == 5
    assert ours.ranks[1].margin > ours.ranks[0].margin
    np.testing.assert_allclose(np.hstack([before, ours.train(2)]), expected, rtol=5e-4)
    assert_same_training(ours, whole)


def test_lists_that_overflow_on_one_rank_stop_all(cuda_stages):
    ours, whole = Shards(cuda_stages, [80, 70], batch_size=4), Run(cuda_stages, batch_size=4)
    ours.ranks[1].lists.pair_capacity = 3
    assert ours.attempt(2).size == 0
    np.testing.assert_allclose(ours.train(2), whole.train(2), rtol=2e-4)
    assert_same_training(ours, whole)


def test_slots_follow_each_view_from_a_sample_of_the_rows(stages, monkeypatch):
    monkeypatch.setitem(sharded._MOST_SAMPLES, stages.device.type, 2000)
    views = [orbit_view(0.3, 16, 12, distance=distance) for distance in (3.0, 1.0, 0.3)]
    run = Shards(stages, [8000], views=views, size=0.003)
    plan, renderer = run.plan(3), NativeRenderer(stages, run.state)
    run.ranks[0]._prepare(plan)
    needed = np.array([len(renderer.visible_splats(view, 0, 1.0)) for view in views])
    assert needed[0] > 4 * needed[2] > 0
    spare = run.ranks[0]._slot_sizes(plan) - needed
    assert (spare > 0).all()
    assert (spare < 0.15 * needed + 400).all()


def test_the_splats_of_shards_blend_to_the_picture_of_the_whole(stages):
    run = Shards(stages, [90, 0, 60], batch_size=3)
    renderers = [NativeRenderer(stages, rank.state) for rank in run.ranks]
    for view in MIXED_VIEWS:
        splats = torch.cat([renderer.visible_splats(view, 2, 0.8) for renderer in renderers])
        expected = NativeRenderer(stages, run.state.raw(CPU)).render(
            view, (1, 0, 0.5), sh_degree=2, scale_modifier=0.8, depth_and_alpha=True
        )
        assert_close(renderers[0].blend(splats, view, (1, 0, 0.5), True), expected, 1e-6)
