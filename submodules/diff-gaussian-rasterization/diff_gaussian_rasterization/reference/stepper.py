"""The training step, written out: autograd, then textbook Adam on whole tensors."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from ..fused.adam import Group, textbook_adam
from ..fused.own_loss import LossImages, checked_loss, known_depths
from ..fused.raw import MEMBER, RawGaussians
from ..fused.state import GaussianState, Statistic
from ..fused.step import Compared, Statistics, StepLosses, StepPlan, StepSettings, StepSetup
from ..geometry import covariance_matrices
from ..targets import KNOWN_DEPTH_LIMIT, TargetPlanes
from . import rasterize
from .blending import KEPT_PAIRS, Tally
from .losses import l1, ssim
from .renderer import activate, as_frame, view_settings

# Position noise fades out as the opacity rises past the threshold.
NOISE_OPACITY_THRESHOLD = 0.005
NOISE_SHARPNESS = 100.0
HUBER_KNEE = 0.16  # the error up to which that loss is quadratic

# For planning memory: a guess at the splats listed for a pixel, and what autograd keeps of each.
_SPLATS_PER_PIXEL = 256
_BYTES_PER_PAIR = 32


class _ViewResult(NamedTuple):
    losses: list[float]  # in the order of `StepLosses`
    visible: Tensor  # [N] bool


class ReferenceStepper:
    """A `Stepper`. Each step is complete when `step` returns, and none overflows."""

    def __init__(self, state: GaussianState, setup: StepSetup) -> None:
        self.state = state
        self._setup = setup
        self._plan: StepPlan | None = None
        self._losses: list[np.ndarray] = []

    def begin(self, plan: StepPlan) -> None:
        self._plan, self._losses = plan, []

    def step(self) -> None:
        state, plan, extras = self.state, self._plan, self._setup.extras
        assert plan is not None, "step() comes between begin() and finish()"
        index, number = len(self._losses), state.step + 1
        raw = state.raw().map(Tensor.requires_grad_)
        tracked = [extra.values.detach().requires_grad_() for extra in extras]
        with torch.enable_grad():
            slots = range(plan.views.shape[1])
            views = [self._backpropagate(plan, index, slot, raw, tracked) for slot in slots]
        self._losses.append(np.mean([view.losses for view in views], axis=0))
        visible = torch.stack([view.visible for view in views]).any(0)
        gradients = raw.map(lambda values: _gradient(values) / len(views))
        for gradient in gradients:
            gradient[~visible] = 0  # an activation that overflowed leaves 0 * infinity here
        raw = raw.map(Tensor.detach)
        _add_penalties(gradients, raw, plan.settings)

        adam, rates = state.schedule.settings, state.schedule.rates[number]
        moments = state.moments()
        for group, values, gradient, mean, square in zip(Group, raw, gradients, *moments):
            rows = visible if adam.sparse else slice(None)
            values[rows], mean[rows], square[rows] = textbook_adam(
                values[rows],
                gradient[rows],
                mean[rows],
                square[rows],
                rates[group],
                number,
                adam,
                group,
            )
        for extra, values in zip(extras, tracked):
            extra.update(_gradient(values) / len(views), number, adam)

        seed = np.random.SeedSequence([self._setup.seed % 2**64, number]).generate_state(1)
        generator = torch.Generator(state.device).manual_seed(int(seed[0]))
        if plan.settings.position_noise:
            _add_noise(raw, float(plan.settings.position_noise * rates[Group.POSITION]), generator)
        state.step = number
        state.assign(raw, moments, generator)

    def finish(self) -> StepLosses:
        self._plan = None
        return StepLosses(*np.reshape(self._losses, (-1, 3)).T)

    def scratch_bytes(self, capacity: int) -> int:
        pixels = max(layout.pixels for layout in self._setup.layouts)
        copies = 6 * capacity * GaussianState.bytes_per_gaussian(self.state.sh_degree)
        return copies + _BYTES_PER_PAIR * min(pixels * min(capacity, _SPLATS_PER_PIXEL), KEPT_PAIRS)

    def release_scratch(self) -> None:
        """Nothing is held between steps."""

    def _backpropagate(
        self, plan: StepPlan, index: int, slot: int, raw: RawGaussians, tracked: list[Tensor]
    ) -> _ViewResult:
        """Add one view's gradients to the `.grad` of its arguments, and its statistics."""
        setup, wanted = self._setup, plan.settings.statistics
        number = int(plan.views[index, slot])
        view = setup.views[number].shrunk(plan.settings.shrink)
        background = plan.backgrounds[index, slot].tolist()
        extras = list(zip(setup.extras, tracked))
        for extra, values in extras:
            view = extra.change_camera(values, number, view)
        settings = view_settings(view, background, plan.sh_degree, raw.xyz, setup.antialiasing)
        centres = torch.zeros_like(raw.xyz, requires_grad=True)
        tally = Tally(raw.xyz) if wanted == Statistics.ALL else None
        inputs = activate(raw, centres)
        step, members = self.state.step + 1, plan.settings.members
        own = self.state.geometry[: self.state.count, MEMBER] * (members > 1)
        is_in_turn = (own == 0) | (own == 1 + step % members)
        if plan.settings.dropout or members > 1:
            is_kept = _kept_rows(len(own), plan.settings.dropout, setup.seed, step).to(own.device)
            share = (1 - plan.settings.dropout) / (1 + (members - 1) * own.sign())
            raised = inputs.opacities / inputs.opacities.detach().maximum(share)
            inputs = inputs._replace(opacities=raised * (is_kept & is_in_turn))
        drawn = rasterize(inputs, settings, tally)

        record = plan.targets[int(plan.target_offsets[index, slot]) :]
        target = _as_fractions(setup.layouts[number].planes(record), plan.settings.shrink)
        image, truth = drawn.color, target.color
        for extra, values in extras:
            image = extra.change_image(values, number, image, target.alpha)
        if target.alpha is not None:
            truth = truth * target.alpha + settings.bg[:, None, None] * (1 - target.alpha)
        mask = image.new_ones(()) if target.mask is None else target.mask
        for extra, values in extras:
            mask = extra.weigh_pixels(values, number, image, truth, mask)
        frame, weights = as_frame(drawn, True), mask.expand(image.shape[1:])
        self._measure(number, Compared(view, frame, image, truth, target.alpha, weights))
        image, truth = image.clamp(0, 1) * mask, truth * mask
        depth, depth_weight = image.new_zeros(()), float(plan.depth_weights[index])
        if setup.loss is None:
            absolute = l1(image, truth)
            if target.inverse_depth is not None:
                is_known = target.inverse_depth > KNOWN_DEPTH_LIMIT
                error = (drawn.depth - target.inverse_depth).abs() * is_known * mask
                depth = depth_weight * error.mean()
            dssim, colors = 1 - ssim(image, truth), absolute
            total = (1 - setup.ssim_weight) * absolute + setup.ssim_weight * dssim + depth
            if weight := plan.settings.huber_weight:
                colors = weight * huber_loss(image, truth, delta=HUBER_KNEE)
            ssim_weight = plan.settings.ssim_weight or setup.ssim_weight
            trained = (1 - ssim_weight) * colors + (ssim_weight * dssim + depth)
        else:
            shown = mask[None] if mask.dim() else None
            photo_alpha = None if target.alpha is None else target.alpha[None]
            given = (image, drawn.depth, drawn.alpha, truth, shown, photo_alpha)
            depths = known_depths(target.inverse_depth, shown)
            images = LossImages(*given, *depths, depth_weight, plan.settings.shrink)
            trained = checked_loss(setup.loss(images, number, self.state.step + 1))
            total = absolute = trained
        trained.backward()

        visible = (drawn.radii > 0) & is_in_turn[:, 0]
        sums = self.state.statistics[: self.state.count]
        if wanted != Statistics.NONE:
            sums[:, Statistic.GRADIENT] += _gradient(centres).norm(dim=1)
            sums[:, Statistic.VIEWS] += visible
        if tally is not None:
            sums[:, Statistic.ABSOLUTE_GRADIENT] += tally.absolute_gradient
            sums[:, Statistic.WEIGHT] += tally.weight
        return _ViewResult([absolute.item(), depth.item(), total.item()], visible)

    @torch.no_grad()
    def _measure(self, number: int, compared: Compared) -> None:
        for extra in self._setup.extras:
            if (sums := extra.measure(compared)) is not None:
                extra.keep_sums(np.array([[number]]), sums.cpu()[None, None])


def _gradient(values: Tensor) -> Tensor:
    return torch.zeros_like(values) if values.grad is None else values.grad


def _as_fractions(planes: TargetPlanes, shrink: int) -> TargetPlanes:
    """Float32 means of whole blocks. Bytes are rounded half up to bytes, then divided by 255."""

    def means(plane: Tensor) -> Tensor:
        blocks = plane.unfold(-2, shrink, shrink).unfold(-2, shrink, shrink)
        if plane.is_floating_point():
            return blocks.mean((-2, -1))
        return (blocks.sum((-2, -1)) + shrink**2 // 2) // shrink**2 / 255

    return TargetPlanes._make(None if plane is None else means(plane) for plane in planes)


def _add_penalties(gradients: RawGaussians, raw: RawGaussians, settings: StepSettings) -> None:
    count = max(1, len(raw.xyz))
    if settings.opacity_penalty:
        opacity = raw.opacity.sigmoid()
        gradients.opacity.add_(opacity * (1 - opacity), alpha=settings.opacity_penalty / count)
    if settings.scale_penalty:
        gradients.scaling.add_(raw.scaling.exp(), alpha=settings.scale_penalty / (3 * count))


def _kept_rows(count: int, dropout: float, seed: int, step: int) -> Tensor:
    """Mark [count, 1] the rows that a step keeps, as the kernels' random.h draws them."""

    def scramble(x: np.ndarray) -> np.ndarray:
        x = (x ^ x >> 16) * np.uint32(0x21F0AAAD)
        x = (x ^ x >> 15) * np.uint32(0x735A2D97)
        return x ^ x >> 15

    first = scramble(np.array([(seed + 0x9E3779B9 * step) % 2**32], np.uint32))
    draws = scramble(scramble(first + np.arange(count, dtype=np.uint32))) >> 8
    return torch.from_numpy(draws >= dropout * 2**24)[:, None]


def _add_noise(raw: RawGaussians, strength: float, generator: torch.Generator) -> None:
    shapes = activate(raw)
    assert shapes.scales is not None and shapes.rotations is not None
    gate = torch.sigmoid(NOISE_SHARPNESS * (NOISE_OPACITY_THRESHOLD - shapes.opacities))
    normal = torch.empty_like(raw.xyz).normal_(generator=generator)
    shaped = covariance_matrices(shapes.scales, shapes.rotations) @ normal[:, :, None]
    raw.xyz.add_(strength * gate * shaped[:, :, 0])
