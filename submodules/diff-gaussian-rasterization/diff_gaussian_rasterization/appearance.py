"""A photo's appearance: what its camera did to the scene's colours.

Each value of the render is multiplied by 2 to the power of a sum of 15 terms:

    0        1                                                          exposure
    1, 2     red against blue, green against both                       white balance
    3, 4     a line and a parabola in the value itself                  tone curve
    5 to 12  products of up to one wave across and one wave down        local tone
    13, 14   r^2 and r^4, with r = 1 in the corners                     vignetting
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .fitting import FittedStep, measured, sums_of
from .fused.adam import AdamSettings
from .fused.step import Compared

EXPOSURE, WHITE_BALANCE, TONE, LOCAL_TONE = slice(0, 1), slice(1, 3), slice(3, 5), slice(5, 13)
OF_PHOTO, VIGNETTING = slice(0, 13), slice(13, 15)
TERMS = 15

_BALANCES = [[1.5**0.5, 0, -(1.5**0.5)], [-(0.5**0.5), 2**0.5, -(0.5**0.5)]]
_TONE_SLOPE, _TONE_BEND = 3.5, 0.7


def apply_appearance(image: Tensor, values: Sequence[float], alpha: Tensor | None = None) -> Tensor:
    """Return [3, H, W] under these factors of the terms. Where `alpha` is 0 it stays as it is."""
    tone, (line, bend) = _tone(image), values[TONE]
    columns, rows, channels = _tables(tuple(values), *image.shape[1:], image.dtype, image.device)
    exponent = (rows * columns).sum(0) + channels
    exponent = exponent.add(tone, alpha=line).addcmul(tone, tone, value=_TONE_BEND * bend)
    return image * (exponent if alpha is None else exponent * alpha).exp2()


@lru_cache(maxsize=1)
def _tables(
    values: tuple[float, ...], height: int, width: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the terms of the place as five products [5, 1, W] and [5, H, 1], and each channel's.

    Launches bound a GPU's scoring, so the host sums what it can.
    """
    factors = np.array(values, float)
    across, down = (_along_side(n, np.hypot(width, height)) for n in (width, height))
    waves = np.append(factors[EXPOSURE], factors[LOCAL_TONE]).reshape(3, 3) @ across[:3]
    second, fourth = factors[VIGNETTING]
    waves[0] += (second + fourth * across[3]) * across[3]
    across = np.vstack([waves, second + 2 * fourth * across[3], np.full(width, fourth)])
    flat = factors[WHITE_BALANCE] @ _BALANCES - _TONE_BEND * factors[TONE][1]
    parts = across[:, None], np.vstack([down, down[3] ** 2])[..., None], flat[:, None, None]
    columns, rows, channels = (torch.from_numpy(part).to(device, dtype) for part in parts)
    return columns, rows, channels


def _along_side(count: int, diagonal: float) -> np.ndarray:
    """Return [4, count]: three waves, and this side's part of r^2."""
    place = (2 * np.arange(count) + 1) / count - 1  # the pixels' centres, from -1 to 1
    half = 2**0.5 * place * (1.5 - 0.5 * place * place)
    waves = [np.ones(count), half, 2**0.5 * (half * half - 1)]
    return np.stack([*waves, (count * place / diagonal) ** 2])


def _tone(image: Tensor) -> Tensor:
    return _TONE_SLOPE * (image.clamp(max=1) - 0.5)


def _terms(image: Tensor) -> list[Tensor]:
    """Return the terms, in shapes that broadcast to the image's."""
    _, height, width = image.shape
    tone, diagonal = _tone(image), np.hypot(width, height)
    across, down = (image.new_tensor(_along_side(n, diagonal)) for n in (width, height))
    flat, *local = (down[:3, None, :, None] * across[:3, None]).flatten(0, 1)
    squared = down[3, :, None] + across[3]
    balances = image.new_tensor(_BALANCES)[..., None, None]
    return [flat, *balances, tone, _TONE_BEND * (tone * tone - 1), *local, squared, squared**2]


class AppearanceStep(FittedStep):
    """Shows each view's render in its photo's appearance, and measures what is still amiss."""

    sums_field = "appearance_sums"
    scratch_images = 1  # the render in that appearance

    def __init__(self, views: int, device: torch.device) -> None:
        super().__init__(views, TERMS, device)

    def fill_plan(
        self, steps: np.ndarray, shots: np.ndarray, views: np.ndarray, adam: AdamSettings
    ) -> None:
        super().fill_plan(steps, shots, views, adam)
        shots["appearance"] = self.values.numpy()[views]

    def frame_fields(self, scratch: Sequence[Tensor]) -> dict[str, Any]:
        fields = {"exposed": scratch[0], "has_appearance": True} if self.values.any() else {}
        return fields | {"measures_appearance": self.is_measuring}

    def change_image(
        self, values: Tensor, index: int, image: Tensor, alpha: Tensor | None
    ) -> Tensor:
        return apply_appearance(image, values[index].tolist(), alpha)

    def measure(self, compared: Compared) -> Tensor | None:
        if not self.is_measuring:
            return None
        _, frame, image, truth, alpha, mask = compared
        slope = np.log(2) * (image if alpha is None else image * alpha)
        rows = measured(image.shape[1])
        derivatives = torch.stack([(slope * term)[:, rows, 1:-1] for term in _terms(frame.color)])
        return sums_of(derivatives, image, truth, mask)
