"""The memory of one autograd call, from its forward pass to its backward pass.

Launching the stages one by one takes the host longer than they take a GPU. So a finished call
hands its workspace on, and the next one, finding the same addresses, replays a recording.
"""

from __future__ import annotations

from collections import defaultdict, deque
from weakref import finalize

import torch
from torch import Tensor

from ..backends import raw_stream
from .jobs import Recording, SplatBuffers
from .stages import Stages
from .structs import DTYPES, STRUCTS, Struct, addresses, allocate, copy_of, struct

# A training loop still holds one step's graph while it renders the next.
_MOST_IDLE = 2
_idle: dict[object, deque[Workspace]] = defaultdict(lambda: deque(maxlen=_MOST_IDLE))
# What the latest frame needed. A batch of cameras makes new workspaces, which start from that.
_needs: dict[Stages, Struct] = defaultdict(STRUCTS["Status"])


class _Report:
    """A `Status` in the host's memory, which can be read while later work is still queued."""

    def __init__(self, device: torch.device) -> None:
        is_gpu = device.type == "cuda"
        self.bytes = torch.zeros(
            DTYPES["Status"].itemsize, dtype=torch.uint8, device="cpu", pin_memory=is_gpu
        )
        self.status = STRUCTS["Status"].from_address(self.bytes.data_ptr())
        self._stream = torch.cuda.current_stream(device) if is_gpu else None
        self._written = torch.cuda.Event() if is_gpu else None
        if self._written:  # the memory must outlive the kernel that writes it
            finalize(self, self._written.synchronize).atexit = False

    def expect(self) -> None:
        """Note that the work queued so far writes the status."""
        if self._written:
            self._written.record(self._stream)

    def wait(self) -> None:
        if self._written:
            self._written.synchronize()


class Workspace:
    """Its `job` and `frame` last from call to call, and each call sets the fields that vary."""

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.lists = stages.tile_lists()
        self.lists.fit(_needs[stages])
        self._shot = allocate("Shot", 1, stages.device)
        self.job = struct("InputsJob", shot=self._shot)
        # Binning writes its report itself. The blend's atomics need a status on the device.
        self._binned, self._blended = _Report(stages.device), _Report(stages.device)
        self._status = allocate("Status", 1, stages.device, zero=True)
        self._splats = SplatBuffers(0, stages.device, gradients=False)
        self._sums: Tensor | None = None
        self._images: list[Tensor] = []
        self._shape: object = None
        self._recording = Recording(stages)
        self._last_key = b""

    def prepare(self, count: int, width: int, height: int, noting: bool) -> None:
        """Size `job` and `frame`, whose splats and images belong to the workspace."""
        if (shape := (count, width, height, noting)) != self._shape:
            self._shape = None  # in case the allocation fails
            self._allocate(*shape)
            self._shape = shape
        self.job.out = self.frame.splats

    def _allocate(self, count: int, width: int, height: int, noting: bool) -> None:
        device = self.stages.device
        if not count <= self._splats.capacity <= 2 * count:
            self._splats, self._sums = SplatBuffers(count, device, gradients=False), None
            self.lists.release()
        if not self._images or self._images[0].shape != (3, height, width):
            self._images = [
                torch.empty(planes, height, width, dtype=torch.float32, device=device)
                for planes in (3, 1, 1)
            ]
        self.job.width, self.job.height = width, height
        self.frame = struct(
            "FrameJob",
            splats=self._splats.struct(count),
            images=addresses("Images", self._images),
            shot=self._shot,
            status=self._status,
            max_width=width,
            max_height=height,
            for_backward=noting,
        )
        self._binning, self._kept = copy_of(self.frame), copy_of(self.frame)
        self._binning.status = self._binned.bytes.data_ptr()
        self._kept.status = self._blended.bytes.data_ptr()

    def draw(self, keep: bool) -> list[Tensor]:
        """Bin and blend into new images, but wait only for the binning.

        With `keep`, the backward pass gets copies, since callers may change images in place.
        """
        lists, frame, binning, binned = self.lists, self.frame, self._binning, self._binned
        while True:
            binned.status.pairs_needed = binned.status.overflowed = 0
            key = bytes(binning) + lists.prepare(binning)
            if key == self._last_key:  # recording costs more than it saves, unless frames repeat
                self._recording.of(lambda: lists.bin(binning), key)()
            else:
                lists.bin(binning)
                self._last_key = key
            binned.expect()
            try:
                images = list(map(torch.empty_like, self._images))
                frame.images = addresses("Images", images)
                lists.blend(frame)
                if keep:
                    self.stages.move_frame(frame, self._kept)
                    self._blended.expect()
            finally:
                frame.images = self._kept.images
                binned.wait()  # even after an error, since the next call clears the report
            if self._has_fitted(binned.status):
                return images

    def take_sums(self) -> Tensor:
        """Zeroed `SplatGradient`s for the frame. An interrupted pass hands on no leftovers."""
        # Notes that overflowed spoil no image, so they are made good only now.
        while self.frame.for_backward:
            self._blended.wait()
            if self._has_fitted(self._blended.status):
                break
            self.draw(keep=True)
        sums, self._sums = self._sums, None
        if sums is None:
            sums = allocate("SplatGradient", self._splats.capacity, self.stages.device, zero=True)
        return sums

    def return_sums(self, zeroed: Tensor) -> None:
        self._sums = zeroed

    def _has_fitted(self, status: Struct) -> bool:
        self.lists.fit(status)
        needs = _needs[self.stages]
        needs.pairs_needed = status.pairs_needed or needs.pairs_needed
        needs.segments_needed = status.segments_needed or needs.segments_needed
        return not status.overflowed


def borrow(stages: Stages, holder: object) -> Workspace:
    """A workspace that nobody else gets while `holder` lives."""
    device = stages.device
    # Work may still be queued on a workspace, so it stays with its stream. Tensors made in
    # inference mode cannot be written outside it.
    stream = raw_stream(device) if device.type == "cuda" else 0
    pool = _idle[stages, stream, torch.is_inference_mode_enabled()]
    try:
        workspace = pool.pop()
    except IndexError:
        workspace = Workspace(stages)
    finalize(holder, pool.append, workspace).atexit = False
    return workspace
