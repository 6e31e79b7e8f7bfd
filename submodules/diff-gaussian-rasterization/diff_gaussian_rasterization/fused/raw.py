"""Gaussians as the original stores them, and as the rows that the kernels read."""

from __future__ import annotations

from typing import Callable, NamedTuple

import torch
from torch import Tensor

# Columns of a geometry row, which is three 16-byte loads.
POSITION = slice(0, 3)
OPACITY = slice(3, 4)
SCALE = slice(4, 7)
MEMBER = slice(7, 8)  # of an ensemble, from 1 on; 0 belongs to all. It is never trained or saved
ROTATION = slice(8, 12)
GEOMETRY_WIDTH = 12


class RawGaussians(NamedTuple):
    """Values before activation (or their gradients or moments), in the order of `Group`."""

    xyz: Tensor  # [N, 3]
    features_dc: Tensor  # [N, 1, 3]
    features_rest: Tensor  # [N, K - 1, 3]
    opacity: Tensor  # [N, 1], logit
    scaling: Tensor  # [N, 3], logarithm
    rotation: Tensor  # [N, 4], not normalised

    @property
    def sh_degree(self) -> int:
        return round((self.features_rest.shape[1] + 1) ** 0.5) - 1

    def map(self, change: Callable[[Tensor], Tensor]) -> RawGaussians:
        return RawGaussians(*(change(values) for values in self))


def sh_width(sh_degree: int) -> int:
    """16-bit halves in a channel of an SH row, padded to whole 16-byte loads."""
    return 8 if sh_degree < 2 else 16


def to_rows(raw: RawGaussians, rows: slice, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Some of the Gaussians as geometry [n, 12], base colour [n, 4] and higher SH [n, 3, sh_width].

    Coefficient k of the SH is in column k, and column 0 is zero.
    """
    part = raw.map(lambda values: values.detach()[rows].to(device, torch.float32))
    padding = torch.zeros_like(part.opacity)
    geometry = torch.cat([part.xyz, part.opacity, part.scaling, padding, part.rotation], dim=1)
    color = torch.cat([part.features_dc[:, 0], padding], dim=1)
    unused = sh_width(raw.sh_degree) - (raw.sh_degree + 1) ** 2
    return geometry, color, torch.nn.functional.pad(part.features_rest.mT, (1, unused))


def from_rows(geometry: Tensor, color: Tensor, sh: Tensor, sh_degree: int) -> RawGaussians:
    """Views of the rows, in the original's shapes."""
    return RawGaussians(
        geometry[:, POSITION],
        color[:, None, :3],
        sh[:, :, 1 : (sh_degree + 1) ** 2].mT,
        geometry[:, OPACITY],
        geometry[:, SCALE],
        geometry[:, ROTATION],
    )


def pack_sh(sh: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Higher SH as int32 words of two 16-bit codes. A generator makes the rounding stochastic.

    A code counts the channel's unit, which stands in column 0 as bfloat16. It is the least power of
    two whose codes reach the channel's largest value, so no value is clipped, and what was unpacked
    packs without loss.
    """
    largest = sh.abs().amax(-1, keepdim=True).clamp_(min=1e-30)
    unit = (largest.view(torch.int32) & 0x7F800000).view(torch.float32) * 2.0**-14
    exact = sh / unit
    codes = exact.floor()
    dither = 0.5 if generator is None else torch.empty_like(exact).uniform_(generator=generator)
    codes += exact.sub_(codes) > dither
    halves = codes.nan_to_num_().clamp_(-0x7FFF, 0x7FFF).to(torch.int16).contiguous()
    halves[..., :1] = unit.view(torch.int32) >> 16
    return halves.view(torch.int32)


def unpack_sh(words: Tensor) -> Tensor:
    """The inverse of `pack_sh`, but for column 0, which holds no value."""
    return words.view(torch.int16) * words.view(torch.bfloat16)[..., :1].float()
