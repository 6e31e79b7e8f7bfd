"""The trainer's Gaussians with their optimizer state, laid out for the kernels."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, Callable

import torch
from torch import Tensor

from .adam import (
    DIRECTION_STEPS,
    AdamSchedule,
    Group,
    pack_moments,
    pack_roots,
    unpack_direction,
    unpack_root,
)
from .raw import (
    GEOMETRY_WIDTH,
    MEMBER,
    RawGaussians,
    from_rows,
    pack_sh,
    sh_width,
    to_rows,
    unpack_sh,
)

# Whole-model operations go by pieces of this many rows, which bounds their temporaries.
PIECE_ROWS = 1 << 16

_GEOMETRY_GROUPS = [Group.POSITION] * 3 + [Group.OPACITY] + [Group.SCALE] * 4 + [Group.ROTATION] * 4
_GEOMETRY, _COLOR = 0, 1  # columns of `last_update`


class Statistic(IntEnum):
    """Columns of `GaussianState.statistics`: sums over the views since they were cleared."""

    GRADIENT = 0  # norm of the centre's gradient, in NDC units
    VIEWS = 1  # views with a radius above zero, occluded or not
    ABSOLUTE_GRADIENT = 2  # per-pixel |du| * W/2 + |dv| * H/2 of the centre's gradient
    WEIGHT = 3  # blend weight, as a share of the view's pixels


class GaussianState:
    """Rows `[:count]` of arrays with room for `capacity` Gaussians.

    `geometry` and `color` hold resting values (see `adam.py`): read the current ones with
    `current_geometry` or `raw`. Reading never changes the state.
    """

    ARRAYS = (
        "geometry",
        "geometry_moments",
        "color",
        "color_moments",
        "sh",
        "sh_roots",
        "last_update",
        "statistics",
    )

    def __init__(
        self, count: int, sh_degree: int, schedule: AdamSchedule, step: int, device: torch.device
    ) -> None:
        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(count, *shape, dtype=dtype, device=device)

        self.count = count
        self.sh_degree = sh_degree
        self.schedule = schedule
        self.step = step  # the last step applied
        self.geometry = zeros(torch.float32, GEOMETRY_WIDTH)
        self.geometry_moments = zeros(torch.int32, GEOMETRY_WIDTH)
        self.color = zeros(torch.float32, 4)
        self.color_moments = zeros(torch.int32, 4)
        self.sh = zeros(torch.int32, 3, sh_width(sh_degree) // 2)  # see `pack_sh`
        self.sh_roots = zeros(torch.int32, sh_width(sh_degree) // 2)
        self.last_update = zeros(torch.int32, 2).fill_(step)
        self.statistics = zeros(torch.float32, len(Statistic))

    @classmethod
    def from_raw(
        cls,
        raw: RawGaussians,
        schedule: AdamSchedule,
        device: torch.device,
        step: int = 0,
        moments: tuple[RawGaussians, RawGaussians] | None = None,
    ) -> GaussianState:
        state = cls(len(raw.xyz), raw.sh_degree, schedule, step, device)
        state.assign(raw, moments)
        return state

    @staticmethod
    def bytes_per_gaussian(sh_degree: int) -> int:
        return 4 * (2 * (GEOMETRY_WIDTH + 4 + sh_width(sh_degree)) + 2 + len(Statistic))

    @property
    def device(self) -> torch.device:
        return self.geometry.device

    @property
    def capacity(self) -> int:
        return len(self.geometry)

    def arrays(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.ARRAYS]

    # Conversion to and from the original's tensors

    def assign(
        self,
        raw: RawGaussians,
        moments: tuple[RawGaussians, RawGaussians] | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        """Set the current values, and Adam's m and v (default: zero), of all `count` rows."""
        self.last_update.fill_(self.step)
        epsilon = self.schedule.settings.epsilon
        for rows in self._pieces():
            *parts, sh = to_rows(raw, rows, self.device)
            parts[_GEOMETRY][:, MEMBER] = self.geometry[rows, MEMBER]
            self.sh[rows] = pack_sh(sh, generator)
            if moments is None:
                self.geometry_moments[rows] = self.color_moments[rows] = self.sh_roots[rows] = 0
            else:
                mean, square = (to_rows(m, rows, self.device) for m in moments)
                for part in (_GEOMETRY, _COLOR):
                    words = pack_moments(mean[part], square[part], epsilon, generator)
                    self._part(part)[1][rows] = words
                self.sh_roots[rows] = pack_roots(square[2].mean(1), generator)
            for part, values in enumerate(parts):
                self._part(part)[0][rows] = values - self._travel(part, rows)

    def raw(self, device: torch.device | None = None) -> RawGaussians:
        """A copy of the current values, on `device` (default: the state's own)."""
        return self._export(self._current, lambda rows: unpack_sh(self.sh[rows]), device)

    def moments(self, device: torch.device | None = None) -> tuple[RawGaussians, RawGaussians]:
        """Copies of Adam's m and v, as a dense optimizer would hold them now."""
        mean_decay, root_decay = self.schedule.settings.idle_log2_decays

        def mean(part: int, rows: slice) -> Tensor:
            words = self._part(part)[1][rows]
            scale = unpack_root(words) + self.schedule.settings.epsilon
            return unpack_direction(words) * scale * self._decay(part, rows, mean_decay)

        def square(part: int, rows: slice) -> Tensor:
            root = unpack_root(self._part(part)[1][rows])
            return (root * self._decay(part, rows, root_decay)).square()

        def sh_square(rows: slice) -> Tensor:
            root = self.sh_roots[rows].view(torch.bfloat16) * self._decay(_COLOR, rows, root_decay)
            return root.square()[:, None].expand(-1, 3, -1)

        means = self._export(mean, lambda rows: torch.zeros_like(sh_square(rows)), device)
        return means, self._export(square, sh_square, device)

    def exact_state(self) -> dict[str, Any]:
        """What `from_exact_state` needs to continue bit for bit, as CPU tensors and numbers.

        On the CPU the tensors are the state's own memory: use them before the next step.
        """
        arrays = {name: getattr(self, name)[: self.count] for name in self.ARRAYS}
        return {
            # Through NumPy, so that torch.save leaves the spare capacity out.
            "arrays": {name: torch.from_numpy(rows.cpu().numpy()) for name, rows in arrays.items()},
            "sh_degree": self.sh_degree,
            "step": self.step,
            "clock": _clock(self.schedule, self.step),
        }

    @classmethod
    def from_exact_state(
        cls, saved: dict[str, Any], schedule: AdamSchedule, device: torch.device
    ) -> GaussianState | None:
        """None if the values were at rest under another schedule: use `from_raw` then."""
        step = saved["step"]
        if step > schedule.steps or saved["clock"] != _clock(schedule, step):
            return None
        state = cls(len(saved["arrays"]["geometry"]), saved["sh_degree"], schedule, step, device)
        for name in cls.ARRAYS:
            getattr(state, name).copy_(saved["arrays"][name])
        return state

    # Editing, for density control

    def current_geometry(self, columns: slice, rows: Tensor | slice | None = None) -> Tensor:
        """A copy of some columns (see `raw.py`) of some rows (default: all)."""
        rows = slice(0, self.count) if rows is None else rows
        return self.geometry[rows, columns] + self._travel(_GEOMETRY, rows, columns)

    def set_geometry(self, columns: slice, rows: Tensor | slice, values: Tensor) -> None:
        """Overwrite current values, and zero their moments."""
        self.geometry[rows, columns] = values
        self.geometry_moments[rows, columns] = 0

    def shift_geometry(self, columns: slice, rows: Tensor | slice, change: Tensor | float) -> None:
        """Add to current values, and keep their moments."""
        self.geometry[rows, columns] += change

    def clone_rows(self, sources: Tensor, destinations: Tensor) -> None:
        """Copy current values. The copies start with zero moments and statistics.

        A row may be its own destination, but not another row's.
        """
        for source, destination in self._pairs(sources, destinations):
            for part in (_GEOMETRY, _COLOR):
                resting, words = self._part(part)
                resting.index_copy_(0, destination, self._current(part, source))
                words.index_fill_(0, destination, 0)  # an assignment would wait for the GPU
            self.sh.index_copy_(0, destination, self.sh[source])
        self.sh_roots.index_fill_(0, destinations, 0)
        self.last_update.index_fill_(0, destinations, self.step)
        self.statistics.index_fill_(0, destinations, 0)

    def move_rows(self, sources: Tensor, destinations: Tensor) -> None:
        """Copy rows with all their state. No row may be in both lists."""
        for source, destination in self._pairs(sources, destinations):
            for array in self.arrays():
                array.index_copy_(0, destination, array[source])  # index_select is slow to load

    def reorder(self, order: Tensor) -> None:
        """Keep just the rows `order`, in that order."""
        for array in self.arrays():
            # A few columns at a time, or the copy would be the run's peak of memory.
            for columns in array.flatten(1).split(8, dim=1):
                columns[: len(order)] = columns[order]
        self.count = len(order)

    def reserve(self, capacity: int) -> None:
        """Make room for `capacity` rows, one array at a time."""
        if capacity <= self.capacity:
            return
        for name in self.ARRAYS:
            old = getattr(self, name)
            grown = old.new_zeros(capacity, *old.shape[1:])
            grown[: self.count] = old[: self.count]
            setattr(self, name, grown)

    def _pieces(self) -> Iterator[slice]:
        for start in range(0, self.count, PIECE_ROWS):
            yield slice(start, min(start + PIECE_ROWS, self.count))

    def _pairs(self, sources: Tensor, destinations: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Both lists by pieces, which are few even in a large model."""
        rows = max(self.count // 8, PIECE_ROWS)
        return zip(sources.split(rows), destinations.split(rows))

    def _part(self, part: int) -> tuple[Tensor, Tensor]:
        if part == _GEOMETRY:
            return self.geometry, self.geometry_moments
        return self.color, self.color_moments

    def _decay(self, part: int, rows: Tensor | slice, log2_per_step: float) -> Tensor:
        return torch.exp2((self.step - self.last_update[rows, part]) * log2_per_step)[:, None]

    def _travel(self, part: int, rows: Tensor | slice, columns: slice = slice(None)) -> Tensor:
        """Current values less resting values."""
        groups = _GEOMETRY_GROUPS if part == _GEOMETRY else [Group.BASE_COLOR] * 4
        # Density control comes here often, and each operation, and any wait, costs it the same.
        coast = self.schedule.coast[self.step, groups[columns]] / DIRECTION_STEPS
        factors = torch.from_numpy(coast).float().to(self.device, non_blocking=True)
        mean_decay, root_decay = self.schedule.settings.idle_log2_decays
        directions = self._part(part)[1].view(torch.int16)[:, ::2][rows, columns]
        return (self._decay(part, rows, mean_decay - root_decay) * factors).mul_(directions)

    def _current(self, part: int, rows: Tensor | slice) -> Tensor:
        return self._part(part)[0][rows] + self._travel(part, rows)

    def _export(
        self,
        read: Callable[[int, slice], Tensor],
        read_sh: Callable[[slice], Tensor],
        device: torch.device | None,
    ) -> RawGaussians:
        def empty(like: Tensor) -> Tensor:
            return like.new_empty(self.count, *like.shape[1:], device=device or self.device)

        whole = from_rows(self.geometry, self.color, unpack_sh(self.sh[:0]), self.sh_degree).map(
            empty
        )
        for rows in self._pieces():
            piece = from_rows(
                read(_GEOMETRY, rows), read(_COLOR, rows), read_sh(rows), self.sh_degree
            )
            for values, piece_values in zip(whole, piece):
                values[rows] = piece_values
        return whole


def _clock(schedule: AdamSchedule, step: int) -> list[float]:
    """The numbers that tie resting values to current ones."""
    return [*schedule.coast[step].tolist(), *schedule.settings.idle_log2_decays]
