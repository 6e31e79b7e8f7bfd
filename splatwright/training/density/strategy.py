"""The base of the strategies, with their calendar: densification, resets and coarse images."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from dataclasses import dataclass

import torch

from arguments.optimization import OptimizationOptions
from diff_gaussian_rasterization.fused.raw import OPACITY, RawGaussians
from diff_gaussian_rasterization.fused.state import GaussianState
from diff_gaussian_rasterization.fused.step import Statistics, StepSettings
from splatwright.training.density import rows
from splatwright.training.density.free_space import FreeSpace
from splatwright.training.density.near_space import NearSpace
from splatwright.training.density.rows import Reserve
from splatwright.training.density.sky import Sky
from splatwright.training.distributed.team import Team

LEAST_OPACITY = 0.005
ROUNDS_BETWEEN_SORTS = 10
RESET_RECOVERY = 100  # iterations for which an opacity reset dims the model
STRUCTURE_GAIN = 4  # of SSIM's weight


@dataclass(frozen=True)
class SceneFacts:
    extent: float
    views: int
    pixels_per_view: float  # the mean
    starting_points: int
    white_background: bool
    free_space: FreeSpace | None = None  # which long_axis keeps clear, to the run's end
    spread: float = 1.0  # how many separate places the views show
    most_gaussians: int = 2**31  # that memory holds
    sky: Sky | None = None  # which is held far away, to the run's end
    near_space: NearSpace | None = None  # which long_axis keeps clear while it densifies


class Strategy(ABC):
    """A rule of density control. It keeps no state, so resuming needs only the Gaussians."""

    statistics = Statistics.NONE

    def __init__(self, options: OptimizationOptions, facts: SceneFacts, team: Team) -> None:
        self.options, self.facts, self.team = options, facts, team
        start, interval = options.densify_from_iter, options.densification_interval
        until = options.densify_until_iter
        self.rounds = range(max(start, 0) // interval * interval + interval, until, interval)
        reach = range(1, min(until, options.iterations + 1))
        resets = {*reach[options.opacity_reset_interval - 1 :: options.opacity_reset_interval]}
        if facts.white_background and start in reach:
            resets.add(start)
        # A reset just before the end would throw away what the run has learned.
        too_late = max(options.iterations - RESET_RECOVERY, RESET_RECOVERY + 1)
        resets -= {*range(too_late, options.iterations)}
        self.resets = sorted(resets) if options.opacity_reset_value < 1 else []
        coarsest = min(
            options.coarse_factor, math.isqrt(int(facts.pixels_per_view) // options.coarse_pixels)
        )
        # Each factor from the coarsest down to 2 gets an equal share of the coarse iterations.
        self._coarse_ends = [
            options.coarse_until_iter * done // (coarsest - 1) for done in range(1, coarsest)
        ]
        goes_on = facts.free_space or facts.sky or (facts.near_space and options.turns)
        end = options.iterations + 1 if goes_on else reach.stop
        rounds = range(self.rounds.start, end, interval)
        dropout_ends = [options.dropout_end] if options.dropout else []
        turns = [options.turns.start, options.turns.stop] if options.turns else []
        ends = {*self._coarse_ends, *dropout_ends, options.structure_until_iter} - {0}
        self._events = sorted({*rounds, *resets, *ends, *turns})

    @abstractmethod
    def densify(self, state: GaussianState, iteration: int, reserve: Reserve) -> None:
        """Do one round on this rank's shard. Limits count the Gaussians of all ranks."""

    def budget(self) -> int:
        """Return how many Gaussians the scene calls for. --cap_max overrides it."""
        return budget_for_pixels(self.facts, self.options.budget_factor)

    def expected_count(self) -> int:
        """Guess the most Gaussians that the run will hold, for planning memory."""
        budget = min(self.budget(), self.facts.most_gaussians)
        return self.options.cap_max or max(budget, self.facts.starting_points)

    def prepare(self, start: RawGaussians) -> RawGaussians:
        """Adapt the original's initial values, and thin them to the cap."""
        count, cap = len(start.xyz), self.options.cap_max
        if cap is None or count <= cap:
            return start
        generator = torch.Generator().manual_seed(self.options.seed)
        kept = torch.randperm(count, generator=generator, device="cpu")[:cap].sort().values
        thinned = start.map(lambda values: values[kept.to(values.device)])
        # Points lie on surfaces, so their spacing grows with the root of the thinning.
        return thinned._replace(scaling=thinned.scaling + 0.5 * math.log(count / cap))

    def next_event(self, iteration: int) -> int | None:
        """Return the first iteration after this one at which `act` is due."""
        place = bisect_right(self._events, iteration)
        return self._events[place] if place < len(self._events) else None

    def step_settings(self, iteration: int) -> StepSettings:
        """Return the settings for the iterations after this one, up to the next event."""
        gathering = bool(self.rounds) and iteration < self.rounds[-1]
        # MCMC's weights carry units of length, and were tuned on scenes of about this extent.
        unit = 1.0 if 1 <= self.facts.extent <= 10 else self.facts.extent / 5
        # L1 paints a blur of whoever lingers, which would hide them from the search for passers-by.
        gain = STRUCTURE_GAIN if iteration < self.options.structure_until_iter else 0
        return StepSettings(
            statistics=self.statistics if gathering else Statistics.NONE,
            shrink=1 + sum(end > iteration for end in self._coarse_ends),
            opacity_penalty=self.options.opacity_reg,
            scale_penalty=self.options.scale_reg / unit,
            position_noise=self.options.noise_lr / unit**2,
            dropout=self.options.dropout if iteration < self.options.dropout_end else 0.0,
            members=self.options.ensemble if iteration in self.options.turns else 1,
            # Any earlier, it would draw Gaussians to what only one photo shows.
            huber_weight=0.0 if gathering else self.options.lambda_huber,
            ssim_weight=min(gain * self.options.lambda_dssim, 1.0),
        )

    def act(self, state: GaussianState, iteration: int, reserve: Reserve) -> None:
        """Runs after the event's step, report and save, and before its checkpoint."""
        if self.facts.sky and self.rounds:
            since = (iteration - self.rounds[len(self.rounds) // 2]) / self.rounds.step
            if since >= 0 and since.is_integer():
                self.facts.sky.hold(state, int(since), self.options.cap_max, reserve, self.team)
        if iteration in self.rounds:
            self.densify(state, iteration, reserve)
            state.statistics.zero_()
            rounds_left = len(self.rounds) - 1 - self.rounds.index(iteration)
            if rounds_left % ROUNDS_BETWEEN_SORTS == 0:
                rows.sort_spatially(state)
        if iteration in self.resets:
            ceiling = self.options.opacity_reset_value
            logits = state.current_geometry(OPACITY).clamp_(max=math.log(ceiling / (1 - ceiling)))
            state.set_geometry(OPACITY, slice(0, state.count), logits)

    def generator(self, state: GaussianState, iteration: int) -> torch.Generator:
        # The CPU's generator reads only the low 32 bits of its seed.
        seed = (self.options.seed * 0x9E3779B1 + self.team.rank * 0x632BE5AB + iteration) % 2**32
        return torch.Generator(state.device).manual_seed(seed)


def budget_for_pixels(facts: SceneFacts, per_root_pixel: float) -> int:
    """Return a budget that grows with the root of each place's pixels, which overlap ever more."""
    return int(per_root_pixel * math.sqrt(facts.spread * facts.views * facts.pixels_per_view))
