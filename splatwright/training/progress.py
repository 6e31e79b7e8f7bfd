"""The progress bar and the TensorBoard log, kept up in small chores while the GPU is busy."""

import io
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import google_crc32c
import numpy as np
import psutil
import torch
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.compat.proto.types_pb2 import DT_FLOAT
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torch.nn.functional import avg_pool2d
from tqdm import tqdm

from diff_gaussian_rasterization.fused.step import StepLosses
from scene.limits import MIB, format_size
from scene.storage.model_folder import EVENTS_PREFIX
from splatwright.training.trainer import Trainer

log = logging.getLogger(__name__)

LOGGED_EVERY = 10  # iterations
LONGEST_IMAGE_SIDE = 512

_BINS = 50
_STATUS_SECONDS = 0.25
_PIPED_BAR_SECONDS = 5.0
# A narrower terminal would cut the Gaussians and the memory off the end of the usual bar.
_USUAL_BAR_COLUMNS = 115
_NARROW_BAR = "{n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"


class EventLog:
    """The TensorBoard log. If it cannot be written, the run warns and goes on without it.

    TensorBoard's own writer would import TensorFlow if it is there, start a thread that takes the
    interpreter from the loop, and take its checksums in Python, at a few MB/s.
    """

    def __init__(self, folder: Path | None, first_iteration: int) -> None:
        """Open a log in `folder`. With None for a folder, nothing is written."""
        self._path = folder and folder / f"{EVENTS_PREFIX}{time.time_ns()}.{os.getpid()}"
        self._writer: BinaryIO | None = None
        self._add(0, file_version="brain.Event:2")
        # This makes TensorBoard forget what an interrupted run logged past its checkpoint.
        self._add(first_iteration, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, iteration: int, values: Mapping[str, float], at: float | None = None) -> None:
        entries = [Summary.Value(tag=tag, simple_value=x) for tag, x in values.items()]
        self._add(iteration, at, summary=Summary(value=entries))

    def hparams(self, options: Mapping[str, object]) -> None:
        """Log the options for the HParams tab. Logs get shared, so paths keep only their ends."""
        content = HParamsPluginData()
        for name, value in options.items():
            entry = content.session_start_info.hparams[name]
            if isinstance(value, bool):
                entry.bool_value = value
            elif isinstance(value, int | float):
                entry.number_value = value
            else:
                entry.string_value = Path(str(value)).name.encode(errors="replace").decode()
        summary = Summary(value=[Summary.Value(tag="_hparams_/session_start_info")])
        summary.value[0].tensor.dtype = DT_FLOAT  # an empty tensor, as the plugin writes
        plugin = summary.value[0].metadata.plugin_data
        plugin.plugin_name, plugin.content = "hparams", content.SerializeToString()
        self._add(0, summary=summary)

    def image(self, iteration: int, tag: str, levels: torch.Tensor) -> None:
        """Log uint8 [3, H, W] as a small JPEG, which is far quicker than a whole PNG."""
        factor = -(-max(levels.shape) // LONGEST_IMAGE_SIDE)
        small = avg_pool2d(levels.float(), factor, ceil_mode=True).round_().byte()
        picture = Image.fromarray(small.permute(1, 2, 0).contiguous().cpu().numpy())
        encoded = io.BytesIO()
        picture.save(encoded, "JPEG", quality=92, subsampling=0)
        image = Summary.Image(colorspace=3, encoded_image_string=encoded.getvalue())
        image.width, image.height = picture.size
        tag = tag.encode(errors="replace").decode()  # a file name need not be valid UTF-8
        self._add(iteration, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def histogram(self, iteration: int, tag: str, shares: np.ndarray) -> None:
        """Log a histogram of values from 0 to 1."""
        shares = shares[np.isfinite(shares)]
        counts = np.bincount(np.minimum(shares * _BINS, _BINS - 1).astype(np.uint8), None, _BINS)
        histogram = HistogramProto(
            min=float(shares.min(initial=1)),
            max=float(shares.max(initial=0)),
            num=len(shares),
            sum=float(shares.sum()),
            sum_squares=float(np.square(shares).sum()),
            bucket_limit=(np.arange(1, _BINS + 1) / _BINS).tolist(),
            bucket=counts.tolist(),
        )
        self._add(iteration, summary=Summary(value=[Summary.Value(tag=tag, histo=histogram)]))

    def close(self) -> None:
        if self._writer:
            with suppress(OSError):
                self._writer.close()

    def _add(self, iteration: int, at: float | None = None, **content: object) -> None:
        if not self._path:
            return
        event = Event(wall_time=at or time.time(), step=iteration, **content)
        try:
            self._writer = self._writer or self._path.open("xb")
            self._writer.write(_record(event.SerializeToString()))
            self._writer.flush()
        except OSError as error:
            log.warning(
                f"Cannot write {self._path}: {error.strerror}. Training goes on without it."
            )
            self._path = None


def _record(data: bytes) -> bytes:
    """Return a TFRecord: the length and the data, each followed by its masked checksum."""
    record = b""
    for part in (len(data).to_bytes(8, "little"), data):
        crc = google_crc32c.value(part)
        record += part + (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")
    return record


class Progress:
    def __init__(self, trainer: Trainer, events: EventLog) -> None:
        self.loss = 0.0  # the mean over the latest span
        self._trainer, self._events = trainer, events
        self._chores: deque[Callable[[], None]] = deque()
        self._iteration, self._gaussians = trainer.iteration, 0
        self._shown_at, self._step_seconds = 0.0, 0.0
        self._shown_wait = trainer.images.wait_seconds
        self._bar = tqdm(
            initial=trainer.iteration,
            total=trainer.schedule.iterations,
            desc="Training progress",
            disable=not trainer.team.leads,
            bar_format=_NARROW_BAR if _is_narrow_terminal() else None,
            dynamic_ncols=True,
            miniters=1,
            mininterval=0 if sys.stderr.isatty() else _PIPED_BAR_SECONDS,
        )

    def note(self, iterations: np.ndarray, losses: StepLosses, seconds: float) -> None:
        """Take note of a span that has ended. The GPU is idle, so the logging is put off."""
        now, step_seconds = time.time(), seconds / len(iterations)
        self.loss = float(losses.total.mean())
        is_logged = np.diff(iterations // LOGGED_EVERY, prepend=self._iteration // LOGGED_EVERY) > 0
        is_logged[-1] |= iterations[-1] == self._trainer.schedule.iterations
        self._iteration, self._gaussians = int(iterations[-1]), self._trainer.gaussians
        self._step_seconds += seconds

        def log_step(index: int) -> None:
            values = {
                "train_loss_patches/l1_loss": losses.l1[index],
                "train_loss_patches/total_loss": losses.total[index],
                "iter_time": 1000 * step_seconds,
            }
            if losses.depth.any():
                values["train_loss_patches/depth_loss"] = losses.depth[index]
            ended = now - (len(iterations) - 1 - index) * step_seconds
            self._events.scalars(int(iterations[index]), values, ended)

        self._chores.extend(partial(log_step, index) for index in is_logged.nonzero()[0].tolist())
        if now - self._shown_at >= _STATUS_SECONDS:
            self._shown_at = now
            self._chores.append(self._show)

    def do_chore(self) -> None:
        if self._chores:
            self._chores.popleft()()

    def catch_up(self) -> None:
        while self._chores:
            self.do_chore()

    def close(self) -> None:
        self.catch_up()
        self._show()
        with suppress(OSError):
            self._bar.close()

    def _show(self) -> None:
        advance = self._iteration - self._bar.n
        if advance <= 0:
            return
        if self._trainer.device.type == "cuda":
            kind, memory = "gpu", torch.cuda.memory_allocated(self._trainer.device)
        else:
            kind, memory = "ram", psutil.Process().memory_info().rss
        wait = self._trainer.images.wait_seconds
        status = {
            "speed/iterations_per_second": advance / max(self._step_seconds, 1e-9),
            "speed/image_wait_ms": 1000 * (wait - self._shown_wait) / advance,
            f"memory/{kind}_mib": memory / MIB,
            "scene/gaussians": self._gaussians,
        }
        self._events.scalars(self._iteration, status)
        self._shown_wait, self._step_seconds = wait, 0.0
        postfix = f"loss {self.loss:.4f}, {self._gaussians:,} Gaussians, {format_size(memory)}"
        self._bar.set_postfix_str(postfix, refresh=False)
        with suppress(OSError):  # the reader of a pipe has gone
            self._bar.update(advance)


def _is_narrow_terminal() -> bool:
    try:
        return 0 < os.get_terminal_size(sys.stderr.fileno()).columns < _USUAL_BAR_COLUMNS
    except (OSError, ValueError):
        return False
