"""3D Gaussian Splatting as Markov Chain Monte Carlo (Kheradmand et al., 2024).

Dead Gaussians move onto live ones, and new ones are born there, in a way that keeps the picture.
The method's noise and regularisers are options, which the step applies.
"""

import math

import torch
from torch import Tensor

from diff_gaussian_rasterization.fused.raw import OPACITY, SCALE, RawGaussians
from diff_gaussian_rasterization.fused.state import GaussianState

from . import rows
from .periodic import LEAST_OPACITY, Periodic, budget_for_pixels
from .strategy import Reserve

GROWTH = 0.05
MOST_ON_A_SITE = 50  # beyond this, the alternating sum below loses its digits


class Mcmc(Periodic):
    def budget(self) -> int:
        return budget_for_pixels(self.facts, self.options.budget_factor)

    def prepare(self, start: RawGaussians) -> RawGaussians:
        start = super().prepare(start)
        return start._replace(
            opacity=torch.zeros_like(start.opacity), scaling=start.scaling + math.log(0.1)
        )

    def densify(self, state: GaussianState, iteration: int, reserve: Reserve) -> None:
        generator = self.generator(state, iteration)
        opacities = rows.opacities(state)
        is_dead = ~(opacities > LEAST_OPACITY)
        dead = is_dead.nonzero()[:, 0]
        if len(dead) == state.count:
            return
        sites = _draw(opacities.masked_fill(is_dead, 0), len(dead), generator)
        _share(state, sites)
        state.clone_rows(sites, dead)

        wanted = math.ceil(GROWTH * state.count)
        count = rows.room(state, wanted, self.expected_count(), reserve)
        sites = _draw(rows.opacities(state), count, generator)
        _share(state, sites)
        rows.append_copies(state, sites)


def _draw(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """With replacement. torch.multinomial would stop at 2 ** 24 rows."""
    ends = weights.cumsum(0, dtype=torch.float64)
    places = ends.new_empty(count).uniform_(generator=generator) * ends[-1]
    return torch.searchsorted(ends, places, right=True).clamp_(max=len(ends) - 1)


def _share(state: GaussianState, sites: Tensor) -> None:
    """Thin each site so that it and its copies to come look as it did, and clear its moments."""
    sites, copies = sites.unique(return_counts=True)
    opacity, scale_factor = shared_out(rows.opacities(state, sites), copies + 1)
    state.clone_rows(sites, sites)
    state.set_geometry(OPACITY, sites, opacity.clamp(LEAST_OPACITY, 1 - 1e-7).logit()[:, None])
    state.shift_geometry(SCALE, sites, scale_factor.log()[:, None])


def shared_out(opacity: Tensor, sharers: Tensor) -> tuple[Tensor, Tensor]:
    """The opacity of each of n equal Gaussians that replace one, and the factor on their scale."""
    whole, n = opacity.double().clamp(1e-30, 1 - 1e-7), sharers.clamp(max=MOST_ON_A_SITE)[:, None]
    each = -torch.expm1(torch.log1p(-whole)[:, None] / n)
    j = torch.arange(1, int(n.max()) + 1 if len(n) else 1, device=opacity.device).double()
    # The running product is C(n, j) (-each) ** j, and zero from j = n + 1 on.
    integral = -((-each * (n - j + 1) / j).cumprod(1) / j.sqrt()).sum(1)
    return each[:, 0].float(), (whole / integral).float()
