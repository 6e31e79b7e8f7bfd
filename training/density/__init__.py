"""Density control: when Gaussians are added, moved and removed. One file a strategy."""

from arguments.optimization import OptimizationOptions

from ..ranks.team import ALONE, Team
from .long_axis import LongAxis
from .mcmc import Mcmc
from .original import Original
from .periodic import Periodic
from .strategy import SceneFacts, Strategy

STRATEGIES: dict[str, type[Periodic]] = {"original": Original, "mcmc": Mcmc, "long_axis": LongAxis}


def make_strategy(options: OptimizationOptions, facts: SceneFacts, team: Team = ALONE) -> Strategy:
    return STRATEGIES[options.densify](options, facts, team)
