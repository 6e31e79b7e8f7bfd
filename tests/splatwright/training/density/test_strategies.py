import math

import numpy as np
import pytest
import torch

from arguments.optimization import OptimizationOptions
from arguments.presets import STRATEGY_VALUES
from diff_gaussian_rasterization.fused.adam import AdamSchedule, AdamSettings
from diff_gaussian_rasterization.fused.raw import OPACITY, POSITION
from diff_gaussian_rasterization.fused.state import GaussianState, Statistic
from diff_gaussian_rasterization.fused.step import Statistics
from diff_gaussian_rasterization.geometry import build_rotation
from scene.gaussian_model import GaussianModel
from splatwright.training.density import STRATEGIES, make_strategy
from splatwright.training.density.mcmc import shared_out
from splatwright.training.density.strategy import SceneFacts
from tests.support.splats import random_gaussians

CPU = torch.device("cpu")
EXTENT = 5.0


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


def strategy(name, count=400, pixels=10_000, white=False, **options):
    options = OptimizationOptions(densify=name, **STRATEGY_VALUES[name] | options)
    return make_strategy(options, SceneFacts(EXTENT, 100, pixels, count, white))


def trained_state(device, count=400):
    """In mid-run: with moments, rows that have been idle, and statistics."""
    raw = random_gaussians(count, size=0.05)
    raw = raw._replace(opacity=4 * raw.opacity, scaling=3 * raw.scaling + 5)
    raw.features_dc[:, 0, 0] = torch.arange(count)  # a name that children inherit
    mean = random_gaussians(count, seed=1)
    mean.features_dc.zero_()
    schedule = AdamSchedule(np.full((100, 6), 0.01), AdamSettings())
    moments = (mean, mean.map(lambda values: 1 + values.square()))
    state = GaussianState.from_raw(raw, schedule, device, step=20, moments=moments)
    state.step += 3
    generator = torch.Generator().manual_seed(0)
    views = torch.randint(4, (count, 1), generator=generator)
    state.statistics[:] = views * torch.rand(count, 4, generator=generator) * 1e-3
    state.statistics[:, Statistic.VIEWS] = views[:, 0]
    return state


def act(name, state, iteration=600, memory=10**9, **options):
    def reserve(wanted):
        state.reserve(min(wanted, memory))
        return min(wanted, memory)

    strategy(name, **options).act(state, iteration, reserve)


def by_name(raw):
    order = raw.features_dc[:, 0, 0].argsort(stable=True)
    return raw.map(lambda values: values.detach()[order])


def names_of(raw):
    return raw.features_dc[:, 0, 0].round().long()


def events(of):
    found = [0]
    while (event := of.next_event(found[-1])) is not None:
        found.append(event)
    return found[1:]


@pytest.mark.parametrize(
    ("iterations", "resets"),
    [(3000, [3000]), (3001, []), (3100, []), (3101, [3000]), (6050, [3000])],
)
def test_no_reset_spoils_the_end_of_a_run(iterations, resets):
    assert strategy("original", iterations=iterations).resets == resets


def test_the_published_calendar():
    assert events(strategy("original")) == list(range(600, 15_000, 100))
    assert events(strategy("original", white=True))[:2] == [500, 600]
    assert events(strategy("mcmc"))[-1] == 24_900
    settings = strategy("original").step_settings
    assert [settings(i).statistics for i in (0, 14_899, 14_900)] == [Statistics.GRADIENT] * 2 + [0]
    assert events(strategy("original", densify_until_iter=0)) == []


@pytest.mark.parametrize(("usual", "early"), [(0.2, 0.8), (0.5, 1), (0, 0)])
def test_ssim_weighs_more_at_first(usual, early):
    made = strategy("long_axis", structure_until_iter=150, lambda_dssim=usual)
    assert [made.step_settings(i).ssim_weight for i in (0, 149, 150)] == [early, early, 0]
    assert events(made)[0] == 150
    assert strategy("original").step_settings(0).ssim_weight == 0


def test_hubers_loss_follows_the_last_round_and_dropout_ends_before_the_run():
    made = strategy("long_axis", lambda_huber=5.0, dropout=0.2)
    assert [made.step_settings(i).huber_weight for i in (0, 14_899, 14_900)] == [0, 0, 5]
    assert [made.step_settings(i).dropout for i in (0, 26_999, 27_000)] == [0.2, 0.2, 0]
    assert events(made)[-2:] == [14_900, 27_000]
    assert strategy("original").step_settings(20_000).huber_weight == 0


@pytest.mark.parametrize(
    ("pixels", "factors"), [(50_000, [1, 1, 1, 1]), (400_000, [2, 2, 2, 1]), (8e6, [4, 3, 2, 1])]
)
def test_coarse_images_suit_the_resolution(pixels, factors):
    coarse = strategy("original", pixels=pixels, coarse_until_iter=450)
    assert [coarse.step_settings(i).shrink for i in (149, 150, 449, 450)] == factors
    assert (450 in events(coarse)) == (factors[0] > 1)


@pytest.mark.parametrize("iteration", [600, 3100])
def test_the_original_rules_match_the_gaussian_model(device, iteration):
    state = trained_state(device)
    before = state.raw(CPU)
    model = GaussianModel.from_raw(before.map(torch.clone))
    model.percent_dense = 0.01
    model.xyz_gradient_accum, model.denom = state.statistics[:, :2].cpu().clone().split(1, dim=1)
    model.densify_and_prune(0.0002, 0.005, EXTENT, 20 if iteration > 3000 else None)
    act("original", state, iteration)

    ours, expected = by_name(state.raw(CPU)), by_name(model.raw())
    torch.testing.assert_close(ours[1:], expected[1:], atol=1e-5, rtol=1e-5)
    parents = before.map(lambda values: values[names_of(ours)])
    is_split = (parents.scaling - ours.scaling)[:, 0] > 0.1
    assert 100 < is_split.sum() < len(is_split) - 100
    torch.testing.assert_close(ours.xyz[~is_split], expected.xyz[~is_split])
    local = ((ours.xyz - parents.xyz)[:, None] @ build_rotation(parents.rotation))[:, 0]
    assert (local / parents.scaling.exp())[is_split].std() == pytest.approx(1, abs=0.1)
    assert not state.statistics.any()


def test_survivors_keep_their_moments_and_new_rows_have_none(device):
    state = trained_state(device)
    before, square = state.raw(CPU), state.moments(CPU)[1]
    act("original", state)
    after, square_after = state.raw(CPU), state.moments(CPU)[1]
    names = names_of(after)
    kept = square_after.xyz.any(1)
    unsplit = names[(after.scaling - before.scaling[names]).abs().amax(1) < 1e-4].unique()
    assert torch.equal(names[kept].sort().values, unsplit)
    assert torch.equal(square_after.features_rest[kept], square.features_rest[names[kept]])
    assert not square_after.features_rest[~kept].any()


def test_a_reset_lowers_opacities_and_clears_their_moments(device):
    state = trained_state(device)
    before = state.raw(CPU)
    act("original", state, 3000, densification_interval=7)
    torch.testing.assert_close(
        state.raw(CPU).opacity.sigmoid(), before.opacity.sigmoid().clamp(max=0.01)
    )
    mean, square = state.moments(CPU)
    assert not mean.opacity.any()
    assert not square.opacity.any()
    assert mean.xyz.any(1).all()


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("limit", ["cap_max", "memory"])
def test_growth_stops_at_a_limit(device, name, limit):
    state = trained_state(device)
    act(name, state, 600, densify_until_iter=601, **{limit: 410})
    assert state.count == 410
    assert all(values.isfinite().all() for values in state.raw())


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_cap_below_the_starting_count_thins_the_points(name):
    assert len(strategy(name, cap_max=30).prepare(random_gaussians(400)).xyz.unique(dim=0)) == 30


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_round_is_a_function_of_seed_and_iteration(name):
    states = [trained_state(CPU), trained_state(CPU)]
    for state in states:
        act(name, state)
    assert all(map(torch.equal, *(state.arrays() for state in states)))


def test_mcmc_shrinks_its_start_but_for_points_that_stand_alone():
    start = random_gaussians(9)
    start.scaling.fill_(0)[0] = 2
    prepared = strategy("mcmc").prepare(start)
    assert prepared.scaling[:, 0].exp().tolist() == pytest.approx([7.389] + [0.1] * 8, abs=1e-3)
    assert prepared.opacity[0] == start.opacity[0] and not prepared.opacity[1:].any()


@pytest.mark.parametrize("sharers", [1, 2, 5, 50])
@pytest.mark.parametrize("opacity", [0.01, 0.5, 0.99])
def test_mcmc_sharing_keeps_the_peak_and_the_integral(opacity, sharers):
    each, factor = (x.item() for x in shared_out(torch.tensor([opacity]), torch.tensor([sharers])))
    x = np.linspace(-20, 20, 4001)
    together = 1 - (1 - each * np.exp(-0.5 * (x / factor) ** 2)) ** sharers
    assert together.max() == pytest.approx(opacity, rel=1e-5)
    assert np.trapezoid(together, x) == pytest.approx(opacity * math.sqrt(2 * math.pi), rel=1e-4)


def test_mcmc_moves_the_dead_onto_the_living_and_grows_by_a_twentieth(device):
    state = trained_state(device)
    before = state.raw(CPU)
    dead = before.opacity[:, 0].sigmoid() <= 0.005
    act("mcmc", state)
    after = state.raw(CPU)
    assert state.count == 420
    assert dead.sum() > 10
    assert not dead[names_of(after)].any()
    torch.testing.assert_close(after.xyz, before.xyz[names_of(after)])


@pytest.mark.parametrize(
    ("name", "weights"), [("mcmc", (0.01, 0.01, 5e5)), ("original", (0, 0, 0))]
)
def test_only_mcmc_steps_with_the_published_regularisers_and_noise(name, weights):
    step = strategy(name).step_settings(0)
    assert (step.opacity_penalty, step.scale_penalty, step.position_noise) == weights


def test_the_last_round_leaves_the_rows_in_morton_order():
    cells = torch.arange(512)
    # A cell's place on the curve interleaves the bits of its x, y and z.
    bits = (cells[:, None] >> torch.arange(9) & 1).view(512, 3, 3)
    curve = (bits << torch.arange(3)[:, None]).sum(1).float()
    state = trained_state(CPU, count=512)
    shuffled = torch.randperm(512, generator=torch.Generator().manual_seed(0))
    state.set_geometry(POSITION, slice(0, 512), curve[shuffled])
    state.set_geometry(OPACITY, slice(0, 512), torch.zeros(512, 1))
    act("mcmc", state, iteration=24_900, cap_max=512)
    torch.testing.assert_close(state.raw(CPU).xyz, curve)


def test_a_long_axis_split_straddles_its_parent(device):
    state = trained_state(device)
    before = state.raw(CPU)
    act("long_axis", state)
    after = by_name(state.raw(CPU))
    names = names_of(after)
    first = (names[1:] == names[:-1]).nonzero()[:, 0]
    parents = before.map(lambda values: values[names[first]])
    assert len(first) > 50
    torch.testing.assert_close((after.xyz[first] + after.xyz[first + 1]) / 2, parents.xyz)
    longest = parents.scaling.argmax(1)
    axes = build_rotation(parents.rotation)[torch.arange(len(first)), :, longest]
    gaps = torch.nn.functional.normalize(after.xyz[first] - after.xyz[first + 1])
    assert (gaps * axes).sum(1).abs().min() > 0.999
    assert (after.scaling[first] < parents.scaling).all()


def test_long_axis_keeps_the_last_of_a_faded_model(device):
    state = trained_state(device, count=5)
    state.set_geometry(OPACITY, slice(0, 5), -torch.arange(9.0, 14, device=device)[:, None])
    act("long_axis", state, cap_max=1)
    assert names_of(state.raw(CPU)).tolist() == [0]


@pytest.mark.parametrize(("views", "splits"), [(50, False), (200, True)])
def test_long_axis_is_more_cautious_with_few_views(views, splits):
    state = trained_state(CPU)
    state.set_geometry(OPACITY, slice(0, 400), torch.zeros(400, 1))
    options = OptimizationOptions(densify="long_axis")
    state.statistics[:, Statistic.VIEWS] = 1
    state.statistics[:, Statistic.ABSOLUTE_GRADIENT] = options.split_threshold
    state.reserve(800)
    make_strategy(options, SceneFacts(EXTENT, views, 10_000, 400, False)).act(state, 600, int)
    assert state.count == (800 if splits else 400)
