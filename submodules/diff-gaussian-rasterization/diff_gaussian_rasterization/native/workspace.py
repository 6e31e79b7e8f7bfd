"""The memory of one autograd call, from its forward pass to its backward pass.

Launching the stages one by one takes the host longer than they take a GPU. So a finished call
hands its workspace on, and the next one, finding the same addresses, replays a recording.
"""

from __future__ import annotations

from collections import defaultdict, deque
from weakref import finalize

import torch
from torch import Tensor

from .jobs import Recording, SplatBuffers
from .stages import Stages
from .structs import Struct, allocate, download, struct

# A training loop still holds one step's graph while it renders the next.
_MOST_IDLE = 2
_idle: dict[object, deque[Workspace]] = defaultdict(lambda: deque(maxlen=_MOST_IDLE))


class Workspace:
    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.lists = stages.tile_lists()
        self.shot = allocate("Shot", 1, stages.device)
        self._status = allocate("Status", 1, stages.device)
        self._splats = SplatBuffers(0, stages.device, gradients=False)
        self._images: tuple[Tensor, ...] = ()
        self._recording = Recording(stages)
        self._last_frame = b""

    def frame(self, count: int, width: int, height: int, for_backward: bool) -> Struct:
        """A `FrameJob` for this many splats."""
        device = self.stages.device
        if not count <= self._splats.capacity <= 2 * count:
            self._splats = SplatBuffers(count, device, gradients=False)
            self.lists.release()
        if not self._images or self._images[0].shape != (3, height, width):
            planes = torch.empty(5, height, width, dtype=torch.float32, device=device)
            self._images = tuple(planes.split([3, 1, 1]))
        color, depth, alpha = self._images
        return struct(
            "FrameJob",
            splats=self._splats.struct(count),
            images=struct("Images", color=color, inverse_depth=depth, alpha=alpha),
            shot=self.shot,
            status=self._status,
            max_width=width,
            max_height=height,
            for_backward=for_backward,
        )

    def draw(self, frame: Struct) -> list[Tensor]:
        """Bin and blend. Returns copies, since the original lets callers change images in place."""
        lists = self.lists

        def run() -> None:
            lists.bin(frame)
            lists.blend(frame)

        while True:
            self._status.zero_()
            key = bytes(frame) + lists.prepare(frame)
            # Recording costs more than it saves, unless frames repeat.
            (self._recording.of(run, key) if key == self._last_frame else run)()
            self._last_frame = key
            images = [image.clone() for image in self._images]
            status = download("Status", self._status)
            lists.fit(status)
            if not status.overflowed:
                return images


def borrow(stages: Stages, holder: object) -> Workspace:
    """A workspace that nobody else gets while `holder` lives."""
    device = stages.device
    # Work may still be queued on a workspace, so it stays with its stream. Tensors made in
    # inference mode cannot be written outside it.
    stream = torch.cuda.current_stream(device.index).cuda_stream if device.type == "cuda" else 0
    pool = _idle[stages, stream, torch.is_inference_mode_enabled()]
    try:
        workspace = pool.pop()
    except IndexError:
        workspace = Workspace(stages)
    finalize(holder, pool.append, workspace).atexit = False
    return workspace
