"""What the training loop asks of a store, and the store that holds everything."""

from typing import Protocol

import numpy as np
from torch import Tensor

from scene.images.order import Order
from scene.images.records import RecordTable


class ImageStore(Protocol):
    """Hands over the records of an order's positions: `acquire`, queue the step, `release`."""

    @property
    def name(self) -> str:
        """Where the images wait, as `--data_device` would say it."""

    @property
    def pool(self) -> Tensor:
        """uint8, on the training device."""

    @property
    def wait_seconds(self) -> float:
        """Time spent in waits for an image that left the device without work."""

    def offsets(self, first_position: int, count: int) -> np.ndarray:
        """Where in the pool each position's record will lie while it is acquired."""

    def seek(self, position: int) -> None:
        """Make `position` the next one. Free if it already is."""

    def acquire(self, position: int, count: int) -> None:
        """Make the device's current stream wait for these records."""

    def release(self, position: int, count: int) -> None:
        """Let them be overwritten once the work now queued on the current stream is done."""

    def close(self) -> None: ...


class ResidentStore:
    """All records lie on the training device."""

    wait_seconds = 0.0

    def __init__(self, name: str, table: RecordTable, order: Order, block: Tensor) -> None:
        self.name = name
        self.pool = block
        self._table = table
        self._order = order

    def offsets(self, first_position: int, count: int) -> np.ndarray:
        return np.take(self._table.offsets, self._order.views(first_position, count))

    def seek(self, position: int) -> None:
        pass

    def acquire(self, position: int, count: int) -> None:
        pass

    def release(self, position: int, count: int) -> None:
        pass

    def close(self) -> None:
        free(self.pool)


def free(block: Tensor) -> None:
    """Empty the tensor itself, so that an old plan which still names it keeps no memory."""
    block.data = block.new_empty(0)
