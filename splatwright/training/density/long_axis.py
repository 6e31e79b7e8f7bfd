"""Growth towards a budget, by halving the Gaussians that most need it along their longest axis.

The need is the absolute gradient of AbsGS (Ye et al., 2024), in which the pulls of a blurry
Gaussian's pixels do not cancel. The split is that of Improved-GS (Deng et al., 2025), which
disturbs the picture so little that few steps repair it.
"""

import math

import torch
from torch import Tensor

from diff_gaussian_rasterization.fused.adam import unpack_root
from diff_gaussian_rasterization.fused.raw import MEMBER, OPACITY, POSITION, ROTATION, SCALE
from diff_gaussian_rasterization.fused.state import GaussianState, Statistic
from diff_gaussian_rasterization.fused.step import Statistics
from splatwright.training.density import rows
from splatwright.training.density.free_space import FreeSpace
from splatwright.training.density.near_space import NearSpace
from splatwright.training.density.rows import Reserve
from splatwright.training.density.strategy import Strategy

CHILD_OFFSET = 1.35  # in standard deviations of the longest axis
LONG_AXIS_FACTOR = 0.55
SHORT_AXIS_FACTOR = 0.893
OPACITY_FACTOR = 0.6
USUAL_VIEWS = 100
LEAST_OPACITY = 0.02
FOG_OPACITY = 0.3  # at most: a real thing before a camera soon passes it
FULL_AT = 0.8  # share of the rounds after which the whole budget may be spent


class LongAxis(Strategy):
    statistics = Statistics.ALL

    def densify(self, state: GaussianState, iteration: int, reserve: Reserve) -> None:
        # A Gaussian in view fades and shrinks unless its gradient holds it up. That frees the idle
        # ones, thins the layers that each pixel must blend, and leaves fewer floaters.
        everyone, caution = slice(0, state.count), self._caution()
        sightings = state.statistics[everyone, Statistic.VIEWS, None]
        state.shift_geometry(OPACITY, everyone, -self.options.opacity_fade * caution * sightings)
        state.shift_geometry(SCALE, everyone, -self.options.scale_fade * sightings)
        opacities = rows.opacities(state)
        if iteration - 1 in self.options.turns:  # as the steps drew them
            opacities *= 1 + (self.options.ensemble - 1) * rows.members(state).sign()
        if space := self.facts.near_space:
            fog = space.fog(state.current_geometry(POSITION), self.rounds.index(iteration))
            opacities.masked_fill_(fog & (opacities < FOG_OPACITY), 0)
        # Under a tiny cap all may have faded: the most opaque then stays, to be split.
        least = opacities.nan_to_num().max().clamp(max=LEAST_OPACITY) if state.count else 0.0
        rows.remove(state, ~(opacities >= least))

        sums = state.statistics[: state.count]
        pull, views = sums[:, Statistic.ABSOLUTE_GRADIENT], sums[:, Statistic.VIEWS].clamp_min(1)
        candidates = (pull > self.options.split_threshold * caution * views).nonzero()[:, 0]
        count = rows.room(state, len(candidates), self._allowance(iteration), reserve, self.team)
        _split(state, rows.best_rows(candidates, pull, count), self.options.clear_fog)

    def act(self, state: GaussianState, iteration: int, reserve: Reserve) -> None:
        if self.facts.free_space:
            _clear_fog(state, self.facts.free_space)
        if self.facts.near_space and self.options.turns:  # long runs let a few grow without end
            _shrink_giants(state, self.facts.near_space)
        super().act(state, iteration, reserve)
        if iteration in self.options.turns[:1]:
            self._make_members(state, reserve)

    def budget(self) -> int:
        return super().budget() * (self.options.ensemble if self.options.turns else 1)

    def _member_count(self) -> int:
        """Return the most Gaussians of one member. Under a low limit, members share some."""
        total = self.expected_count()
        if not self.options.turns:
            return total
        return max(min(total, super().budget()), total // self.options.ensemble, 1)

    def _make_members(self, state: GaussianState, reserve: Reserve) -> None:
        """Give each member a fainter copy of the Gaussians, or of as many as the limit allows."""
        members, total = self.options.ensemble, self.expected_count()
        wanted = state.count * (total - self._member_count()) // self._member_count()
        wanted = min(wanted, (members - 1) * state.count)
        count = rows.room(state, wanted, total, reserve, self.team) // (members - 1)
        first = torch.arange(count, device=state.device) * state.count // max(count, 1)
        logits = state.current_geometry(OPACITY, first)
        state.shift_geometry(OPACITY, first, (logits.sigmoid() / members).logit(1e-12) - logits)
        state.geometry[first, MEMBER] = 1
        for member in range(2, members + 1):
            state.move_rows(first, copies := rows.append(state, count))
            state.geometry[copies, MEMBER] = member

    def _caution(self) -> float:
        """Return a factor that rises with few views, whose small errors are more likely noise."""
        return min(max(USUAL_VIEWS / self.facts.views, 0.5), 2.0)

    def _allowance(self, iteration: int) -> int:
        progress = min((self.rounds.index(iteration) + 1) / len(self.rounds) / FULL_AT, 1)
        has_members = iteration > self.options.ensemble_from_iter
        final = self.expected_count() if has_members else self._member_count()
        first = min(self.facts.starting_points, final)
        return int(first + (final - first) * progress**self.options.growth_power)


def _clear_fog(state: GaussianState, space: FreeSpace) -> None:
    """Remove the Gaussians in the free space, and shrink those that would reach into it."""
    geometry = state.current_geometry(slice(SCALE.stop))
    log_scales = geometry[:, SCALE]
    near, is_inside, largest = space.fog(geometry[:, POSITION], log_scales.amax(1).exp())
    state.shift_geometry(SCALE, near, (largest.log()[:, None] - log_scales[near]).clamp(max=0))
    unwanted = torch.zeros(state.count, dtype=torch.bool, device=state.device)
    rows.remove(state, unwanted.index_put_((near,), is_inside))


def _shrink_giants(state: GaussianState, space: NearSpace) -> None:
    geometry = state.current_geometry(slice(SCALE.stop))
    log_scales = geometry[:, SCALE]
    giants, largest = space.giants(geometry[:, POSITION], log_scales.amax(1).exp())
    state.shift_geometry(SCALE, giants, (largest.log()[:, None] - log_scales[giants]).clamp(max=0))


def _split(state: GaussianState, parents: Tensor, as_seen: bool) -> None:
    geometry = state.current_geometry(slice(None), parents)
    log_scales = lengths = geometry[:, SCALE]
    if as_seen:
        # A split along the line of sight sharpens nothing, and spreads haze. Such an axis shows in
        # Adam's second moment: its scale has little effect on the loss.
        effects = unpack_root(state.geometry_moments[parents, SCALE])
        lengths = log_scales + effects.clamp(min=1e-30).log() / 2
    is_longest = lengths.argmax(1, keepdim=True) == torch.arange(3, device=state.device)
    offsets = rows.rotated(geometry[:, ROTATION], CHILD_OFFSET * log_scales.exp() * is_longest)
    log_scales += torch.where(is_longest, math.log(LONG_AXIS_FACTOR), math.log(SHORT_AXIS_FACTOR))
    geometry[:, OPACITY].sigmoid_().mul_(OPACITY_FACTOR).logit_()
    halves = torch.cat([parents, rows.append(state, len(parents))])
    state.clone_rows(parents.repeat(2), halves)
    geometry = geometry.repeat(2, 1)
    geometry[:, POSITION].add_(torch.cat([offsets, -offsets]))
    state.geometry.index_copy_(0, halves, geometry)  # at rest, as clones have no momentum
