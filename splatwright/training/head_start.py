"""Reading the scene and decoding its photos in a second process, while the first imports torch.

Threads would not do: the import holds the interpreter. The helper writes no file and reports no
fault. Where it fails, or would need torch itself, it ends, and the run does that work as usual.
"""

import mmap
import multiprocessing
import os
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from arguments.training import TrainOptions
from scene.limits import GIB, MIB

if TYPE_CHECKING:
    import numpy as np

    from scene.images.photos import TargetOffsets
    from splatwright.training.capture import Capture

_MOST_BYTES, _MOST_RAM_SHARE = GIB, 0.25  # of the images, as the run has yet to say where they go
_PIECE_BYTES, _POLL_SECONDS = 8 * MIB, 0.05


class HeadStart:
    def __init__(self, options: TrainOptions) -> None:
        self._options, self._received = options, 0
        # Pages take RAM only once they are written. Shared ones would be small, and slow to pin.
        self._pixels = memoryview(block := mmap.mmap(-1, _MOST_BYTES, mmap.MAP_PRIVATE))
        with suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
        self._scene_end, sender = multiprocessing.Pipe(duplex=False)
        self._pixels_end, stream = socket.socketpair()
        fork = multiprocessing.get_context("fork")
        self._helper = fork.Process(target=self._help, args=[sender, stream])
        with sender, stream:
            self._helper.start()
        self._receiver = threading.Thread(target=self._receive, name="image receiver")
        self._receiver.start()

    def capture(self) -> "Capture | None":
        """Wait for the scene."""
        try:
            capture: Capture = self._scene_end.recv()
        except (EOFError, OSError):
            return None
        return capture

    def targets(self, table: "TargetOffsets") -> "np.ndarray | None":
        """Wait for the training views' targets, which begin on a page."""
        import numpy as np
        from tqdm import tqdm

        count = len(table.offsets)
        with tqdm(None, "Decoding images", count, False, unit="image", delay=0.1) as bar:
            while self._receiver.is_alive():
                self._receiver.join(_POLL_SECONDS)
                bar.update(int(table.offsets.searchsorted(self._received)) - bar.n)
        is_whole = self._received == table.nbytes
        return np.frombuffer(self._pixels, np.uint8, table.nbytes) if is_whole else None

    def close(self) -> None:
        """End the helper, and free its images unless they were taken."""
        self._helper.kill()
        self._helper.join()
        self._receiver.join()
        self._scene_end.close()
        self._pixels = memoryview(b"")

    def _receive(self) -> None:
        with self._pixels_end as stream:
            while (room := self._pixels[self._received :][:_PIECE_BYTES]) and (
                count := stream.recv_into(room, 0, socket.MSG_WAITALL)
            ):
                self._received += count

    def _help(self, sender: Connection, stream: socket.socket) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C is the run's to answer
        for end in (self._scene_end, self._pixels_end):
            end.close()  # or the helper would wait forever for a run that was killed
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the run will have it
        warnings.simplefilter("ignore")
        sys.addaudithook(_end_at_torch)
        with suppress(BaseException), stream:
            from splatwright.training.capture import Capture

            capture, recipe = Capture(self._options), self._options.optimization
            _ = capture.record, capture.distance, capture.spread, recipe.sky and capture.sky
            threading.Thread(target=_send, args=[sender, capture]).start()
            self._decode(capture, stream)

    def _decode(self, capture: "Capture", stream: socket.socket) -> None:
        from scene.images import photos
        from scene.storage.system import available_ram

        views, memory = capture.scene.train_views, self._options.memory
        table = photos.TargetOffsets(views)
        if (
            self._options.model.data_device in ("auto", "cpu")
            and (memory.ram_budget, memory.vram_budget) == (None, None)
            and table.nbytes <= min(_MOST_BYTES, _MOST_RAM_SHARE * available_ram())
            and not any(map(photos.needs_torch, views))
        ):
            for target, stride in zip(photos.decoded(views), table.strides, strict=True):
                stream.sendall(target.data)
                stream.sendall(bytes(stride - len(target)))


@contextmanager
def head_start(options: TrainOptions | None) -> Iterator[HeadStart | None]:
    """Start the helper of a new run, if it can gain time. No thread may have started yet."""
    helper = None
    if options and _gains(options):
        with suppress(OSError):  # a limit on processes or on memory
            helper = HeadStart(options)
    try:
        yield helper
    finally:
        if helper:
            helper.close()


def _gains(options: TrainOptions) -> bool:
    run, source = options.run, os.path.expanduser(options.model.source_path)
    return (
        sys.platform == "linux"  # elsewhere a fork is unsafe, or impossible
        and "torch" not in sys.modules
        and "RANK" not in os.environ
        and len(os.sched_getaffinity(0)) > 1
        and os.path.isdir(source)  # a zip must be unpacked
        and not (run.start_checkpoint or run.init_ply or run.dry_run)
    )


def _end_at_torch(event: str, details: tuple[object, ...]) -> None:
    # An ImportError could be caught, and change how the scene is read.
    if event == "import" and str(details[0]).partition(".")[0] == "torch":
        os._exit(0)


def _send(sender: Connection, capture: "Capture") -> None:
    with suppress(Exception), sender:
        sender.send(capture)
