"""What the compact formats share: work by pieces, quantising, and checked allocation."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from diff_gaussian_rasterization.fused.raw import RawGaussians
from diff_gaussian_rasterization.machine import usable_cores
from scene.errors import UserError
from scene.formats.ply_elements import MAX_GAUSSIANS
from scene.limits import format_size
from scene.storage.system import available_ram, in_threads

PIECE_ROWS = 1 << 14  # small enough for the cache; whole chunks of a compressed PLY
LOG_SCALE_LIMIT = 20.0
_MAX_THREADS = 8
_OTHER_COMPONENTS = np.array([[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]])

Result = TypeVar("Result")


class Columns(NamedTuple):
    """NumPy views of `RawGaussians`."""

    position: np.ndarray  # [N, 3]
    base_sh: np.ndarray  # [N, 3]
    higher_sh: np.ndarray  # [N, K - 1, 3]
    logit: np.ndarray  # [N]
    log_scale: np.ndarray  # [N, 3]
    rotation: np.ndarray  # [N, 4], wxyz

    @classmethod
    def of(cls, raw: RawGaussians) -> "Columns":
        position, base, higher, logit, *rest = (values.detach().cpu().numpy() for values in raw)
        return cls(position, base[:, 0], higher, logit[:, 0], *rest)

    def take(self, rows: np.ndarray | slice) -> "Columns":
        return Columns(*(values[rows] for values in self))


def allocate(path: Path, count: int, sh_degree: int) -> RawGaussians:
    """Unfilled room for the Gaussians that `path` says it holds."""
    if count > MAX_GAUSSIANS:
        raise UserError(f"{path} declares {count:,} Gaussians; the limit is {MAX_GAUSSIANS:,}.")
    shapes = [(3,), (1, 3), ((sh_degree + 1) ** 2 - 1, 3), (1,), (3,), (4,)]
    needed, free = 4 * count * sum(int(np.prod(shape)) for shape in shapes), available_ram()
    if needed > free:
        raise UserError(
            f"{path} declares {count:,} Gaussians, which need {format_size(needed)} of memory; "
            f"{format_size(free)} is available."
        )
    return RawGaussians(*(torch.empty(count, *shape, dtype=torch.float32) for shape in shapes))


def pieces(count: int) -> Iterator[slice]:
    for start in range(0, count, PIECE_ROWS):
        yield slice(start, min(start + PIECE_ROWS, count))


def map_pieces(work: Callable[[slice], Result], count: int) -> Iterator[Result]:
    """`work` of each piece of `count` rows, in order. Threads run a few pieces ahead."""
    quiet = np.errstate(over="ignore")(work)  # what overflows is clamped afterwards
    return in_threads(quiet, pieces(count), min(usable_cores(), _MAX_THREADS))


def keep_rows(raw: RawGaussians, keep: np.ndarray) -> RawGaussians:
    """Move the rows marked in `keep` to the front, in order, and return a view of them."""
    if keep.all():
        return raw
    kept = torch.from_numpy(np.flatnonzero(keep))
    for values in raw:
        for rows in pieces(len(kept)):
            values[rows] = values.index_select(0, kept[rows])
    return raw.map(lambda values: values[: len(kept)])


def to_bytes(values: np.ndarray) -> np.ndarray:
    """The nearest uint8."""
    shifted = values + 0.5
    return np.clip(shifted, 0, 255, out=shifted).astype(np.uint8)


def opacity(logit: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * logit)


def logit_of_byte(opacity_byte: np.ndarray) -> np.ndarray:
    """The logit of an 8-bit opacity: finite at 0 and 255, yet rounding to them again."""
    value = np.clip(opacity_byte.astype(np.float32), 0.01, 254.99)
    return np.log(value / (255 - value))


def unit_quaternions(wxyz: np.ndarray) -> np.ndarray:
    """Normalise quaternions. A zero one becomes the identity, as the rasterizer draws it."""
    wide = wxyz.astype(np.float64)
    length = np.sqrt(np.einsum("ij,ij->i", wide, wide))
    wide[length == 0, 0] = length[length == 0] = 1
    return (wide / length[:, None]).astype(np.float32)


def split_largest(quaternions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index of each largest component, and the other three once it is made positive."""
    largest = np.abs(quaternions).argmax(axis=1)
    sign = np.sign(np.take_along_axis(quaternions, largest[:, None], axis=1))
    others = np.take_along_axis(quaternions, _OTHER_COMPONENTS[largest], axis=1)
    return largest.astype(np.uint32), others * sign


def join_largest(largest: np.ndarray, others: np.ndarray) -> np.ndarray:
    remainder = np.sqrt(np.maximum(1 - np.einsum("ij,ij->i", others, others), 0))
    quaternions = np.repeat(remainder[:, None], 4, axis=1)
    np.put_along_axis(quaternions, _OTHER_COMPONENTS[largest], others, axis=1)
    return quaternions


def pack_fields(fields: np.ndarray, widths: tuple[int, ...]) -> np.ndarray:
    """Whole numbers [n, len(widths)] as one uint32 a row, the first in the highest bits."""
    words = np.zeros(len(fields), np.uint32)
    for column, width in zip(fields.T, widths, strict=True):
        words = words << width | column.astype(np.uint32)
    return words


def unpack_fields(words: np.ndarray, widths: tuple[int, ...]) -> np.ndarray:
    fields = [
        words >> sum(widths[index + 1 :]) & (1 << width) - 1 for index, width in enumerate(widths)
    ]
    return np.stack(fields, axis=1).astype(np.int32)
