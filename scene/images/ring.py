"""Rings, which keep only the next few images on the training device.

Consecutive positions travel as a group, so that small images share the cost of a thread's
hand-over and a pair of events. Group g lies in slot g % slots, whatever came before: that is
why offsets are known ahead and survive a seek.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from mmap import PAGESIZE

import numpy as np
import torch
from torch import Tensor

from diff_gaussian_rasterization.machine import usable_cores
from scene.images.order import Order
from scene.images.photos import TargetOffsets
from scene.limits import MIB

# Fills the target of the view with this index. It is thread-safe, and makes no CUDA call.
Read = Callable[[int, np.ndarray], None]

_RING_BYTES = 60 * MIB
_FEWEST_SLOTS, _USUAL_SLOTS, _MOST_SLOTS = 4, 6, 8
_LARGEST_GROUP = 8


@dataclass(frozen=True)
class RingShape:
    group_size: int  # positions
    slots: int  # on the device
    source_slots: int  # in RAM, for readers to fill; at least `slots`
    slot_bytes: int

    @classmethod
    def fitting(cls, table: TargetOffsets, batch_size: int = 1, readers: int = 0) -> "RingShape":
        """The deepest ring within a fixed size, to ride out the host's pauses: 4 slots or more."""
        largest = int(table.strides.max())
        targets = min(_RING_BYTES, table.nbytes // 2) // largest
        group_size = min(max(targets // _USUAL_SLOTS, 1), _LARGEST_GROUP)
        groups_in_batch = (batch_size + group_size - 2) // group_size + 1
        slots = max(min(targets // group_size, _MOST_SLOTS), _FEWEST_SLOTS, 2 * groups_in_batch)
        slot_bytes = group_size * largest
        # What pinning would waste by rounding lets more readers work at once.
        source_slots = pinned_size(max(slots, readers + 1) * slot_bytes) // slot_bytes
        return cls(group_size, slots, source_slots, slot_bytes)

    @property
    def device_bytes(self) -> int:
        return self.slots * self.slot_bytes

    @property
    def source_bytes(self) -> int:
        return self.source_slots * self.slot_bytes


def pinned_size(size: int) -> int:
    """What torch takes when asked for this many pinned bytes: the next power of two."""
    return 1 << (size - 1).bit_length()


def host_block(size: int, device: torch.device) -> Tensor:
    """Bytes in RAM, pinned if `device` is a GPU."""
    if device.type != "cuda":
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    with torch.cuda.device(device):  # or pinning would open a context on GPU 0
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def whole_pages(size: int) -> Tensor:
    """Bytes in RAM that share no page with anything else, as `pinned` needs."""
    block = torch.empty(size + 2 * PAGESIZE, dtype=torch.uint8, device="cpu")
    return block[-block.data_ptr() % PAGESIZE :][:size]


@contextmanager
def pinned(block: Tensor, device: torch.device) -> Iterator[None]:
    """Pin bytes where they lie. That is ten times as quick as `host_block`, and rounds nothing."""
    runtime = torch.cuda.cudart()
    with torch.cuda.device(device):
        torch.cuda.check_error(runtime.cudaHostRegister(block.data_ptr(), len(block), 0))
    try:
        yield
    finally:
        with torch.cuda.device(device):
            runtime.cudaHostUnregister(block.data_ptr())


class Uploader:
    """Copies at once, which is right for a device that does its work in one queue."""

    def upload(self, group: int, copies: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Make each (destination, source) copy, after the slot's last group was consumed."""
        for destination, source in copies:
            destination.copy_(source)

    def hold_steps(self, group: int) -> None:
        """Later steps start only once this group and all before it have arrived."""

    def hold_host(self, group: int) -> None:
        """Return once this group's sources may be overwritten."""

    def mark_consumed(self, group: int) -> None:
        """No step after those queued so far reads this group."""

    def is_idle(self) -> bool:
        """Whether the device has run out of steps."""
        return True

    def drain(self) -> None:
        """Return once no copy or step is under way."""


class StreamUploader(Uploader):
    """Copies on a CUDA stream of its own, beside the steps on the current stream."""

    def __init__(self, device: torch.device, slots: int, source_slots: int) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._consumed = [torch.cuda.Event() for _ in range(slots)]
        self._copied = [torch.cuda.Event() for _ in range(source_slots)]

    def upload(self, group: int, copies: Iterable[tuple[Tensor, Tensor]]) -> None:
        # Alone, the stream's context would end by switching to GPU 0 and so open a context there.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self._stream.wait_event(self._consumed[group % len(self._consumed)])
            for destination, source in copies:
                destination.copy_(source, non_blocking=True)
            self._copied[group % len(self._copied)].record(self._stream)

    def hold_steps(self, group: int) -> None:
        self._steps().wait_event(self._copied[group % len(self._copied)])

    def hold_host(self, group: int) -> None:
        with torch.cuda.device(self._device):
            self._copied[group % len(self._copied)].synchronize()

    def mark_consumed(self, group: int) -> None:
        self._consumed[group % len(self._consumed)].record(self._steps())

    def is_idle(self) -> bool:
        return bool(self._steps().query())

    def drain(self) -> None:
        self._stream.synchronize()
        self._steps().synchronize()

    def _steps(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)


def make_uploader(device: torch.device, slots: int, source_slots: int) -> Uploader:
    return StreamUploader(device, slots, source_slots) if device.type == "cuda" else Uploader()


class Ring:
    """Orders uploads against steps. Subclasses say where a group's bytes come from."""

    def __init__(
        self, table: TargetOffsets, order: Order, shape: RingShape, device: torch.device
    ) -> None:
        self.pool = torch.empty(shape.device_bytes, dtype=torch.uint8, device=device)
        self.wait_seconds = 0.0
        self._table, self._order, self._shape = table, order, shape
        self._uploader = make_uploader(device, shape.slots, shape.source_slots)
        self._position: int | None = None
        self._next_upload = self._next_acquire = 0  # groups

    def offsets(self, first_position: int, count: int) -> np.ndarray:
        size = self._shape.group_size
        first_group, skipped = divmod(first_position, size)
        groups = np.arange(first_group, first_group - (skipped + count) // -size)
        views = self._order.views(first_group * size, len(groups) * size)
        strides = self._table.strides[views].reshape(-1, size)
        slot_starts = groups % self._shape.slots * self._shape.slot_bytes
        offsets: np.ndarray = slot_starts[:, None] + strides.cumsum(1) - strides
        return offsets.ravel()[skipped : skipped + count]

    def seek(self, position: int) -> None:
        if position != self._position:
            self._stop()
            self._position = position
            self._next_upload = self._next_acquire = position // self._shape.group_size
            self._prepare(self._next_upload)

    def acquire(self, position: int, count: int) -> None:
        self.seek(position)
        last = (position + count - 1) // self._shape.group_size
        if last < self._next_acquire:
            return
        oldest = position // self._shape.group_size
        beyond = oldest + self._shape.slots  # its slot is still to be read
        if last >= beyond:
            raise ValueError(f"the ring was not made for {count} views a step")
        self._prepare(oldest)
        while self._next_upload <= last or (
            self._next_upload < beyond and self._is_ready(self._next_upload)
        ):
            self._uploader.upload(self._next_upload, self._copies(self._next_upload))
            self._next_upload += 1
        self._uploader.hold_steps(last)
        self._next_acquire = last + 1

    def release(self, position: int, count: int) -> None:
        self._position = position + count
        size = self._shape.group_size
        for group in range(position // size, self._position // size):
            self._uploader.mark_consumed(group)

    def close(self) -> None:
        self._stop()

    def _stop(self) -> None:
        self._uploader.drain()

    def _members(self, group: int) -> list[tuple[int, slice]]:
        """Each view of a group, with its place in a slot."""
        size = self._shape.group_size
        members, start = [], 0
        for view in self._order.views(group * size, size).tolist():
            members.append((view, slice(start, start + int(self._table.sizes[view]))))
            start += int(self._table.strides[view])
        return members

    def _in_pool(self, group: int, place: slice) -> Tensor:
        slot_start = group % self._shape.slots * self._shape.slot_bytes
        return self.pool[slot_start + place.start : slot_start + place.stop]

    def _prepare(self, oldest: int) -> None:
        """Work ahead. The groups before `oldest` have been released."""

    def _is_ready(self, group: int) -> bool:
        """Whether `_copies` would return without waiting."""
        return True

    def _copies(self, group: int) -> list[tuple[Tensor, Tensor]]:
        """The (destination, source) pairs that bring a group into its slot."""
        raise NotImplementedError


class DirectRing(Ring):
    """Copies straight from a block of all targets, in pinned RAM or on another GPU."""

    def __init__(
        self,
        table: TargetOffsets,
        order: Order,
        shape: RingShape,
        device: torch.device,
        block: Tensor,
    ) -> None:
        super().__init__(table, order, shape, device)
        self._targets = [block[table.span(view)] for view in range(len(table.sizes))]

    def close(self) -> None:
        super().close()
        self._targets.clear()

    def _copies(self, group: int) -> list[tuple[Tensor, Tensor]]:
        members = self._members(group)
        return [(self._in_pool(group, place), self._targets[view]) for view, place in members]


class StagedRing(Ring):
    """Threads read groups into pinned slots, from which they are uploaded."""

    def __init__(
        self, table: TargetOffsets, order: Order, shape: RingShape, device: torch.device, read: Read
    ) -> None:
        super().__init__(table, order, shape, device)
        self._read_view: Read | None = read
        self._staging = host_block(shape.source_bytes, device).split(shape.slot_bytes)
        self._arrays = [slot.numpy() for slot in self._staging]
        threads = min(shape.source_slots - 1, max(2, usable_cores()))
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="read")
        self._reads: dict[int, Future[int]] = {}  # of the groups from `_next_upload` on

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._threads.shutdown()
            self._read_view = None  # with the RAM that it holds

    def _stop(self) -> None:
        wait([read for read in self._reads.values() if not read.cancel()])
        self._reads.clear()
        super()._stop()

    def _prepare(self, oldest: int) -> None:
        slots = self._shape.source_slots
        for group in range(self._next_upload + len(self._reads), oldest + slots):
            # This wait is what paces the host. The device still has a ring of steps queued.
            self._uploader.hold_host(group - slots)
            slot = self._arrays[group % slots]
            self._reads[group] = self._threads.submit(self._read, self._members(group), slot)

    def _read(self, members: list[tuple[int, slice]], slot: np.ndarray) -> int:
        assert self._read_view
        for view, place in members:
            self._read_view(view, slot[place])
        return int(members[-1][1].stop)

    def _is_ready(self, group: int) -> bool:
        return self._reads[group].done()

    def _copies(self, group: int) -> list[tuple[Tensor, Tensor]]:
        was_ready, start = self._is_ready(group), time.perf_counter()
        filled = slice(0, self._reads[group].result())
        del self._reads[group]
        if not was_ready and self._uploader.is_idle():
            self.wait_seconds += time.perf_counter() - start
        return [(self._in_pool(group, filled), self._staging[group % len(self._staging)][filled])]
