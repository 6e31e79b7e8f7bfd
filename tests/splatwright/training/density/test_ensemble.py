import pytest
import torch

from arguments.optimization import OptimizationOptions
from diff_gaussian_rasterization.fused.raw import MEMBER, OPACITY
from splatwright.training.density import rows
from splatwright.training.schedule import Schedule
from tests.splatwright.training.density.test_strategies import (
    CPU,
    act,
    device,  # noqa: F401 - a fixture
    strategy,
    trained_state,
)

# A budget of 1,000 for each member, and copies between two rounds.
THREE = {"ensemble": 3, "ensemble_from_iter": 650, "budget_factor": 1.0}


def sizes(state):
    return rows.members(state).long().bincount(minlength=4).tolist()


def test_each_member_starts_as_the_model_with_a_third_of_its_opacity(device):  # noqa: F811
    state = trained_state(device)
    before = state.raw(CPU)
    act("long_axis", state, 650, **THREE)
    for member in (1, 2, 3):
        own = state.raw(CPU).map(lambda values, m=member: values[rows.members(state).cpu() == m])
        torch.testing.assert_close(3 * own.opacity.sigmoid(), before.opacity.sigmoid())
        torch.testing.assert_close(own._replace(opacity=before.opacity), before)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({"cap_max": 10_000}, [0, 400, 400, 400]),
        ({"cap_max": 2000}, [200, 200, 200, 200]),
        ({"cap_max": 1000}, [400, 0, 0, 0]),
        ({"cap_max": 400}, [400, 0, 0, 0]),
        ({"memory": 601}, [300, 100, 100, 100]),
    ],
)
def test_under_a_limit_the_members_share_gaussians(limits, expected):
    state = trained_state(CPU)
    act("long_axis", state, 650, **THREE, **limits)
    assert sizes(state) == expected


def test_the_model_grows_to_one_budget_before_it_is_copied_and_to_three_after():
    options = THREE | {"densify_until_iter": 801, "ensemble_from_iter": 750, "split_threshold": 0}
    counts = []
    for iteration, count in ((700, 900), (800, 2900)):
        state = trained_state(CPU, count)
        state.set_geometry(OPACITY, slice(0, count), torch.zeros(count, 1))
        act("long_axis", state, iteration, **options, growth_power=0.1)
        counts.append(state.count)
    assert 950 < counts[0] <= 1000 and counts[1] == 3000


def test_a_member_keeps_its_children_and_its_faint_gaussians_and_is_sorted_apart(device):  # noqa: F811
    state = trained_state(device)
    members = torch.arange(400, device=device)[:, None] % 4
    state.geometry[:, MEMBER] = members
    state.set_geometry(OPACITY, slice(0, 400), torch.full_like(members * 1.0, 0.01).logit())
    act("long_axis", state, 14_900, **THREE)
    names = state.raw().features_dc[:, 0, 0].round()
    assert torch.equal(rows.members(state), names % 4)
    assert torch.equal(rows.members(state), rows.members(state).sort().values)
    assert sizes(state)[0] == 0 and min(sizes(state)[1:]) > 100


def test_members_take_turns_at_lower_rates_until_the_last_tenth():
    rule = strategy("long_axis", **THREE)
    members = [rule.step_settings(done).members for done in (649, 650, 26_999, 27_000)]
    assert members == [1, 3, 3, 1]
    assert (rule.next_event(600), rule.next_event(15_000)) == (650, 27_000)
    ours, usual = (Schedule(OptimizationOptions(**o), 1.0, False).adam.rates for o in (THREE, {}))
    steps = [650, 651, 27_000, 27_001]
    assert (usual[steps, 0] / ours[steps, 0]) ** 2 == pytest.approx([1, 3, 3, 1])
