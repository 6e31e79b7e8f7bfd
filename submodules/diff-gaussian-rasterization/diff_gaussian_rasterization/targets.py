"""The bytes of one training image, as stores keep them and the loss reads them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

RECORD_ALIGNMENT = 16
# An inverse depth that gets no loss. So does any below the limit, as a mean that includes one is.
UNKNOWN_DEPTH, KNOWN_DEPTH_LIMIT = -1e30, -1e20  # constants.h has the limit too


class TargetPlanes(NamedTuple):
    color: Tensor  # [3, H, W] uint8, not premultiplied
    alpha: Tensor | None  # [H, W] uint8: the loss blends the colour over the step's background
    mask: Tensor | None  # [H, W] uint8: scales both render and target, so 0 hides a pixel
    inverse_depth: Tensor | None  # [H, W] float32, or `UNKNOWN_DEPTH`


@dataclass(frozen=True)
class TargetLayout:
    """A record is the planes of `TargetPlanes` in order, with absent ones left out.

    Depth and the end of the record are aligned to `RECORD_ALIGNMENT`, by zeros.
    """

    width: int
    height: int
    has_alpha: bool = False
    has_mask: bool = False
    has_depth: bool = False

    @property
    def pixels(self) -> int:
        return self.width * self.height

    @property
    def alpha_offset(self) -> int:
        return 3 * self.pixels

    @property
    def mask_offset(self) -> int:
        return self.alpha_offset + self.has_alpha * self.pixels

    @property
    def depth_offset(self) -> int:
        return _aligned(self.mask_offset + self.has_mask * self.pixels)

    @property
    def nbytes(self) -> int:
        return _aligned(self.depth_offset + self.has_depth * 4 * self.pixels)

    def planes(self, record: Tensor) -> TargetPlanes:
        """Views of a uint8 record, which may be longer than `nbytes`."""
        import torch

        def plane(offset: int, dtype: torch.dtype, item_size: int) -> Tensor:
            flat = record[offset : offset + item_size * self.pixels]
            return flat.view(dtype).view(self.height, self.width)

        return TargetPlanes(
            record[: 3 * self.pixels].view(3, self.height, self.width),
            plane(self.alpha_offset, torch.uint8, 1) if self.has_alpha else None,
            plane(self.mask_offset, torch.uint8, 1) if self.has_mask else None,
            plane(self.depth_offset, torch.float32, 4) if self.has_depth else None,
        )


def _aligned(size: int) -> int:
    return -(-size // RECORD_ALIGNMENT) * RECORD_ALIGNMENT
