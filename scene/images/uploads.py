"""Copies into a ring's slots, ordered against the steps that read them."""

from collections.abc import Iterable

import torch
from torch import Tensor


def pinned_size(size: int) -> int:
    """What torch takes when asked for this many pinned bytes: the next power of two."""
    return 1 << (size - 1).bit_length()


def host_block(size: int, device: torch.device, pinned: bool) -> Tensor:
    """Bytes in RAM, for a run on `device`."""
    if not (pinned and device.type == "cuda"):
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    with torch.cuda.device(device):  # or pinning would open a context on GPU 0
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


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
