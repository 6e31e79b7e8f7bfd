"""The fused step against the reference's: autograd, then dense Adam."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from diff_gaussian_rasterization.cells import CellStep
from diff_gaussian_rasterization.exposure import ExposureStep
from diff_gaussian_rasterization.fused.adam import AdamSchedule, AdamSettings
from diff_gaussian_rasterization.fused.raw import MEMBER
from diff_gaussian_rasterization.fused.state import GaussianState, Statistic
from diff_gaussian_rasterization.fused.step import (
    Statistics,
    StepPlan,
    StepSettings,
    StepSetup,
)
from diff_gaussian_rasterization.geometry import covariance_matrices
from diff_gaussian_rasterization.native.renderer import NativeRenderer
from diff_gaussian_rasterization.native.stepper import NativeStepper
from diff_gaussian_rasterization.reference.renderer import ReferenceRenderer
from diff_gaussian_rasterization.reference.stepper import ReferenceStepper
from diff_gaussian_rasterization.targets import UNKNOWN_DEPTH, TargetLayout
from tests.support.splats import orbit_view, random_gaussians, relative_error

CPU = torch.device("cpu")
# Steps of the higher SH stand well above their rounding here, which has a test of its own.
RATES = np.array([1e-3, 2.5e-3, 5e-3, 0.025, 5e-3, 1e-3])
MIXED_VIEWS = [
    orbit_view(0.3, 50, 37, distance=2.5),
    orbit_view(2.1, 24, 41, distance=1.5, off_centre=(0.2, 0.1)),
    orbit_view(4.0, 33, 18, distance=1.2),
]


class Run:
    """The same steps on given stages, or on the reference."""

    def __init__(
        self, stages, *, count=150, stored_degree=3, views=MIXED_VIEWS, planes=(), **setup
    ):
        device = stages.device if stages else CPU
        adam = AdamSettings(sparse=setup.pop("sparse", False))
        rates = RATES * np.linspace(1, 0.5, 64)[:, None]
        self.start = random_gaussians(count, stored_degree, size=setup.pop("size", 0.12))
        self.state = GaussianState.from_raw(self.start, AdamSchedule(rates, adam), device)
        # Runs of rows, as a sorted model has them, and a few that belong to all.
        self.state.geometry[:, MEMBER] = (torch.arange(count)[:, None] // 19 % 4).to(device)
        self.exposure = None
        if setup.pop("exposure", False):
            self.exposure = ExposureStep(len(views), np.full(len(rates), 0.01), device)
            self.exposure.values += torch.linspace(-0.1, 0.1, 12).view(3, 4).to(device)
        # The last view has no extra planes, as in a scene with masks for some photos only.
        layouts = [TargetLayout(v.width, v.height, **dict.fromkeys(planes, True)) for v in views]
        layouts[-1] = TargetLayout(views[-1].width, views[-1].height)
        self.offsets = np.cumsum([0] + [layout.nbytes for layout in layouts])
        generator = torch.Generator().manual_seed(2)
        targets = torch.randint(256, (self.offsets[-1],), generator=generator).to(torch.uint8)
        for layout, offset in zip(layouts, self.offsets, strict=False):
            if layout.has_depth:
                depth = layout.planes(targets[offset:]).inverse_depth
                depth.uniform_(0, 1, generator=generator)[3:8, 5:12] = UNKNOWN_DEPTH
        self.targets = targets.to(device)
        self.cells = None
        if setup.pop("cells", False):
            pixels = max(layout.pixels for layout in layouts)
            self.cells = CellStep(len(views), setup.get("batch_size", 1), pixels, device)
            weights = torch.randint(-60, 320, self.cells.weights.shape, generator=generator)
            self.cells.weights[:] = weights.clamp(0, 255)
        extras = [extra for extra in (*setup.pop("extras", ()), self.exposure, self.cells) if extra]
        self.setup = StepSetup(views, layouts, extras=extras, **setup)
        self.stepper = (
            NativeStepper(stages, self.state, self.setup)
            if stages
            else ReferenceStepper(self.state, self.setup)
        )

    def plan(self, steps, degree=3, **settings):
        batch, first = self.setup.batch_size, self.state.step
        positions = np.arange(first * batch, (first + steps) * batch).reshape(steps, batch)
        views = positions % len(self.setup.views)
        backgrounds = np.sin(positions[..., None] + np.arange(3.0)) ** 2
        settings = StepSettings(**{"statistics": Statistics.ALL, **settings})
        return StepPlan(
            views,
            self.targets,
            self.offsets[views],
            backgrounds,
            np.full(steps, 0.5),
            degree,
            settings,
        )

    def attempt(self, steps, **options):
        self.stepper.begin(self.plan(steps, **options))
        for _ in range(steps):
            self.stepper.step()
        return np.stack(self.stepper.finish())

    def train(self, steps, **options):
        last, losses = self.state.step + steps, []
        while self.state.step < last:
            losses.append(self.attempt(last - self.state.step, **options))
        return np.concatenate(losses, axis=1)

    def gradients(self):
        """What shows them: Adam's m, and sqrt(v) for the higher SH, which have no m."""
        mean, square = self.state.moments()
        return mean._replace(features_rest=square.features_rest.sqrt())

    def movement(self):
        return [now - start for now, start in zip(self.state.raw(CPU), self.start, strict=True)]


def assert_close(ours, expected, tolerance):
    errors = [relative_error(a.cpu(), b.cpu()) for a, b in zip(ours, expected, strict=True)]
    assert all(error < tolerance for error in errors), errors


CASES = {
    "plain": ({}, {"statistics": Statistics.GRADIENT}),
    "no statistics": ({}, {"statistics": Statistics.NONE}),
    "antialiased": ({"antialiasing": True}, {"degree": 2}),
    "degree 0 of 3": ({}, {"degree": 0}),
    "degree 0": ({"stored_degree": 0}, {"degree": 0}),
    "degree 2": ({"stored_degree": 2}, {"degree": 2}),
    "alpha and mask": ({"planes": ["has_alpha", "has_mask"]}, {}),
    "depth": ({"planes": ["has_depth", "has_mask"]}, {}),
    "depth, few statistics": ({"planes": ["has_depth"]}, {"statistics": Statistics.GRADIENT}),
    "exposure": ({"exposure": True, "ssim_weight": 0.7}, {}),
    "sparse": ({"sparse": True}, {}),
    "batch": ({"batch_size": 2, "exposure": True}, {}),
    "shrunk": ({"planes": ["has_alpha", "has_mask", "has_depth"]}, {"shrink": 2}),
    "cells": ({"cells": True, "planes": ["has_alpha", "has_mask", "has_depth"]}, {}),
    "cells, shrunk": ({"cells": True, "planes": ["has_mask"], "batch_size": 2}, {"shrink": 2}),
    "large cells": ({"cells": True, "exposure": True, "views": [orbit_view(0.5, 2200, 9)]}, {}),
    "penalties": ({}, {"opacity_penalty": 0.01, "scale_penalty": 0.01}),
    "huber": ({"planes": ["has_mask"], "exposure": True}, {"huber_weight": 6.0}),
    "more ssim": ({"planes": ["has_mask"]}, {"ssim_weight": 0.8}),
    "dropout": ({"batch_size": 2, "seed": 5}, {"dropout": 0.3}),
    "members": ({}, {"members": 3}),
    "members and dropout": ({"batch_size": 2}, {"members": 3, "dropout": 0.3}),
    "several loss blocks": ({"views": [orbit_view(0.5, 119, 53)]}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_steps_match_the_reference(stages, case):
    setup, options = CASES[case]
    ours, expected = Run(stages, **setup), Run(None, **setup)
    np.testing.assert_allclose(ours.train(3, **options), expected.train(3, **options), rtol=5e-4)
    # Adam's m and sqrt(v) show the gradients, to the 8 bits that each step rounds them to.
    (mean, square), (expected_mean, expected_square) = (r.state.moments() for r in (ours, expected))
    assert_close(mean, expected_mean, 2e-2)
    assert_close(square.map(torch.sqrt), expected_square.map(torch.sqrt), 2e-2)
    assert_close(ours.movement(), expected.movement(), 3e-2)
    assert_close(ours.state.statistics.T, expected.state.statistics.T, 1e-2)
    if ours.exposure:
        assert_close([ours.exposure.mean], [expected.exposure.mean], 2e-3)
        assert_close([ours.exposure.values], [expected.exposure.values], 1e-4)
    if ours.cells:
        assert_close(ours.cells.values, expected.cells.values, 2e-3)


def test_a_step_trains_one_member_and_the_rows_of_all(stages):
    run = Run(stages)
    members = run.state.geometry[:, MEMBER].flatten().cpu().clone()
    run.train(1, members=3)
    for touched in run.state.statistics[:, Statistic.VIEWS], run.gradients().xyz.norm(dim=1):
        assert members[touched.cpu() > 0].unique().tolist() == [0, 2]
    run.train(2, members=3)
    assert members[run.gradients().xyz.cpu().any(1)].unique().tolist() == [0, 1, 2, 3]
    assert torch.equal(run.state.geometry[:, MEMBER].flatten().cpu(), members)


def test_unseen_gaussians_move_as_under_dense_adam_without_being_written(stages):
    away = replace(MIXED_VIEWS[2], world_to_camera=np.c_[np.eye(3), [0, 0, -9.0]])
    views = [MIXED_VIEWS[2], *[away] * 9]
    ours, expected = Run(stages, count=60, views=views), Run(None, count=60, views=views)
    for run in (ours, expected):
        run.train(1)
    stored = [array.clone() for array in ours.state.arrays()]
    after_one = ours.movement()[0].norm()
    for run in (ours, expected):
        run.train(9)
    assert all(map(torch.equal, stored, ours.state.arrays()))
    assert ours.movement()[0].norm() > 3 * after_one
    assert_close(ours.movement(), expected.movement(), 5e-3)
    for run in (ours, expected):
        run.train(14)  # seen again twice, after nine idle steps each time
    assert_close(ours.movement(), expected.movement(), 2e-2)


def test_culling_on_resting_values_loses_no_gaussian_that_coasts_into_view(cuda_stages):
    view = orbit_view(0.7, 40, 24, distance=0.3, off_centre=(0.3, -0.2))
    runs = [
        Run(s, count=1000, stored_degree=0, size=0.02, views=[view]) for s in (cuda_stages, None)
    ]
    for run in runs:
        raw = run.start._replace(xyz=2 * run.start.xyz)
        run.state.schedule.coast[:] *= 30
        mean = raw._replace(xyz=raw.rotation[:, :3], scaling=raw.rotation[:, 1:].abs())
        run.state.assign(raw, (mean.map(lambda m: 7 * m.sign()), raw.map(torch.ones_like)))
        run.train(1, degree=0)
    seen, expected = (run.state.statistics[:, Statistic.VIEWS].cpu() for run in runs)
    assert 0.03 < expected.mean() < 0.5 and torch.equal(seen, expected)


def test_a_large_sh_value_is_kept_and_steps_below_its_rounding_add_up(stages):
    coarse, fine = Run(stages), Run(stages)
    # Out of the active bands it changes no colour, but its channel then counts in 1/32.
    coarse.start.features_rest.mul_(32).round_().div_(32)[:, -1] = 1000.0
    fine.start.features_rest[:, :-1] = coarse.start.features_rest[:, :-1]
    for run in (coarse, fine):
        run.state.assign(run.start)
        run.train(4, degree=2)
    moved, expected = (run.movement()[2] for run in (coarse, fine))
    assert not moved[:, 8:].any()
    assert (moved * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.1)


def test_noise_is_standard_normal_times_the_covariance_and_spares_the_opaque(stages):
    away = replace(MIXED_VIEWS[2], world_to_camera=np.c_[np.eye(3), [0, 0, -9.0]])
    run = Run(stages, count=3000, views=[away])
    run.start.opacity[:2000], run.start.opacity[2000:] = -30.0, 0.0
    run.state.assign(run.start)
    run.train(1, position_noise=1000.0)
    rotations = torch.nn.functional.normalize(run.start.rotation)
    covariances = covariance_matrices(run.start.scaling.exp(), rotations)
    samples = torch.linalg.solve(covariances, run.movement()[0])
    faint = samples[:2000] / (1000 * RATES[0] * torch.tensor(0.5).sigmoid())
    assert faint.mean(0).abs().max() < 0.08
    assert (faint.T.cov() - torch.eye(3)).abs().max() < 0.1
    assert samples[2000:].abs().max() < 1e-6


@pytest.mark.parametrize("capacity", ["pair_capacity", "segment_capacity"])
def test_an_overflow_changes_nothing_and_the_step_is_redone(cuda_stages, capacity):
    ours, roomy = Run(cuda_stages, exposure=True), Run(cuda_stages, exposure=True)
    first = ours.train(2)
    before = [array.clone() for array in (*ours.state.arrays(), ours.exposure.values)]
    setattr(ours.stepper.lists, capacity, 3)
    assert ours.attempt(3).size == 0
    assert ours.state.step == 2
    assert all(map(torch.equal, before, (*ours.state.arrays(), ours.exposure.values)))
    np.testing.assert_allclose(np.hstack([first, ours.train(3)]), roomy.train(5), rtol=1e-4)
    assert_close(ours.movement(), roomy.movement(), 1e-2)


def test_steps_before_an_overflow_are_kept(cuda_stages):
    run = Run(cuda_stages, views=[orbit_view(0, 8, 8), orbit_view(0, 8, 8), orbit_view(0, 90, 60)])
    run.stepper.lists.pair_capacity = 160
    assert run.attempt(5).shape == (3, 2)
    assert run.state.step == 2


def test_a_model_without_gaussians_steps(stages):
    np.testing.assert_allclose(
        Run(stages, count=0).train(2), Run(None, count=0).train(2), rtol=1e-4
    )


@pytest.mark.parametrize("live", [False, True])
def test_the_renderer_draws_current_values(stages, live):
    run = Run(stages)
    run.train(4)
    renderer = NativeRenderer(stages, run.state if live else run.state.raw(CPU), antialiasing=True)
    expected = ReferenceRenderer(run.state.raw(CPU), CPU, antialiasing=True)
    options = {"sh_degree": 1, "scale_modifier": 0.7, "depth_and_alpha": True}
    for view in MIXED_VIEWS:
        frames = [each.render(view, (1, 0, 0.5), **options) for each in (renderer, expected)]
        assert_close(*frames, 2e-4)
        assert_close(*([r.render(view, (0, 0, 0)).color] for r in (renderer, expected)), 2e-4)


@pytest.mark.gpu
def test_a_step_is_one_replay_and_never_waits():
    from diff_gaussian_rasterization.native.stages import load_stages

    run = Run(load_stages("cuda", torch.device("cuda", 0)))
    run.train(3)
    run.stepper.begin(run.plan(6))
    assert isinstance(run.stepper._replay.__self__, torch.cuda.CUDAGraph)
    torch.cuda._sleep(500_000_000)
    for _ in range(6):
        run.stepper.step()
    assert not torch.cuda.current_stream().query()
    assert len(run.stepper.finish().total) == 6
