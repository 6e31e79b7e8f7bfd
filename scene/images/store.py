"""The ImageStore: keeps a run's targets where they were placed, and hands them to the steps."""

import logging
from contextlib import ExitStack, closing
from typing import Self

import numpy as np
import torch
from torch import Tensor

from scene.images import photos
from scene.images.order import Order
from scene.images.placement import Placement, without_cache
from scene.images.ring import DirectRing, Read, Ring, RingShape, StagedRing, pinned, whole_pages

log = logging.getLogger(__name__)


class ImageStore:
    """Hands over the targets of an order's positions: `acquire`, queue the step, `release`.

    Targets that all lie on the training device need no more than their offsets. Others pass
    through a `Ring`. A demotion replaces the pool and the offsets, so read both for each plan.
    """

    pool: Tensor  # uint8, on the training device

    def __init__(
        self,
        placement: Placement,
        order: Order,
        progress: bool = True,
        decoded: np.ndarray | None = None,
    ) -> None:
        """`decoded` is all the targets, on pages of their own, if they are in RAM already."""
        self._order, self._progress = order, progress
        self._planner, self._files = placement.planner, ExitStack()
        block = None
        if placement.holder and decoded is not None:
            block = torch.from_numpy(decoded).to(placement.holder)
        self._open(placement, block)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def wait_seconds(self) -> float:
        """Time spent in waits for an image that left the device without work."""
        return self._ring.wait_seconds if self._ring else 0.0

    def offsets(self, first_position: int, count: int) -> np.ndarray:
        """Where in the pool each position's target will lie while it is acquired."""
        if self._ring:
            return self._ring.offsets(first_position, count)
        return np.take(self._planner.table.offsets, self._order.views(first_position, count))

    def seek(self, position: int) -> None:
        """Make `position` the next one. Costs nothing if it already is."""
        if self._ring:
            self._ring.seek(position)

    def acquire(self, position: int, count: int) -> None:
        """Make the device's current stream wait for these targets."""
        if self._ring:
            self._ring.acquire(position, count)

    def release(self, position: int, count: int) -> None:
        """Free these targets for overwriting once the current stream has done its queued work."""
        if self._ring:
            self._ring.release(position, count)

    def close(self) -> None:
        with self._files:
            if self._ring:
                self._ring.close()
        self.pool.data = self.pool.new_empty(0)  # an old plan may still name the tensor

    def demote(self) -> bool:
        """Move the targets off the training device, if `auto` put them there. Not in mid-plan."""
        lower = self._planner.below(self.placement)
        if lower is None:
            return False
        block = self._empty_block(lower).copy_(self.pool) if lower.holder else None
        self.close()  # first, so that the ring can take its memory
        self._open(lower, block)
        return True

    def _open(self, placement: Placement, block: Tensor | None = None) -> None:
        if placement.holder and block is None:
            block = self._decode_all(self._empty_block(placement))
        self._ring = None if placement.is_resident else self._make_ring(placement, block)
        pool = self._ring.pool if self._ring else block
        assert pool is not None
        self.placement, self.name = placement, placement.name
        self.pool, self.device_bytes = pool, len(pool)

    def _empty_block(self, placement: Placement) -> Tensor:
        size = self._planner.table.nbytes
        if placement.pinned:
            return whole_pages(size)
        return torch.empty(size, dtype=torch.uint8, device=placement.holder)

    def _decode_all(self, block: Tensor) -> Tensor:
        views, span = self._planner.views, self._planner.table.span
        description = "Decoding images" if self._progress else None
        if block.is_cpu:
            pixels = block.numpy()
            list(photos.map_views(lambda i: self._decode(i, pixels[span(i)]), views, description))
        else:
            for index, target in enumerate(photos.decoded(views, description)):
                block[span(index)].copy_(torch.from_numpy(target))
        return block

    def _decode(self, index: int, target: np.ndarray) -> None:
        photos.decode(self._planner.views[index], target)

    def _make_ring(self, placement: Placement, block: Tensor | None) -> Ring:
        planner = self._planner
        table, shape = planner.table, planner.ring
        if block is not None and placement.pinned:
            self._files.enter_context(pinned(block, planner.device))
        if block is not None and (placement.pinned or not block.is_cpu):
            return DirectRing(table, self._order, shape, planner.device, block)
        if block is not None:
            read = read_from_ram(table, block.numpy())
        elif placement.cached and (from_cache := self._open_cache()):
            read = from_cache
        else:
            read, threads = self._decode, photos.decoding_threads(planner.views)
            shape = RingShape.fitting(table, planner.batch_size, threads)
        if placement.ram_share:
            read = _keeping_share(read, table, placement.ram_share)
        return StagedRing(table, self._order, shape, planner.device, read)

    def _open_cache(self) -> Read | None:
        cache, pack = self._planner.cache, self._planner.pack
        try:
            return self._files.enter_context(closing(cache.open(pack, self._progress))).read_into
        except OSError as error:
            cause = error.strerror or error
            log.warning(without_cache(f"cannot write {cache.path(pack)}: {cause}"))
            return None


def read_from_ram(table: photos.TargetOffsets, block: np.ndarray) -> Read:
    return lambda index, target: np.copyto(target, block[table.span(index)])


def _keeping_share(slower: Read, table: photos.TargetOffsets, most_bytes: int) -> Read:
    """Keep in RAM as many of the first views as fit, from their first visit on.

    Under a shuffled order a fixed share is hit more often than the most recently used views.
    """
    fitting = int(np.searchsorted(table.offsets + table.sizes, most_bytes, "right"))
    kept: dict[int, np.ndarray] = {}

    def read(index: int, target: np.ndarray) -> None:
        if index in kept:
            target[:] = kept[index]
            return
        slower(index, target)
        if index < fitting:
            kept[index] = target.copy()

    return read
