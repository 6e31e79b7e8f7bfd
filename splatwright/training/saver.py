"""Saving the model in training, while the run scores its views and trains on."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Event

from diff_gaussian_rasterization.fused.raw import RawGaussians
from scene.formats.ply import write_pieces
from scene.storage.model_folder import ply_path
from splatwright.training.checkpoint import CPU, Snapshot
from splatwright.training.distributed.shards import in_pieces
from splatwright.training.trainer import Trainer, not_finite

log = logging.getLogger(__name__)


class Saver:
    """Writes one save at a time, on a thread. All ranks call each method."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._folder = trainer, Path(trainer.options.model.model_path)
        self._pool = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._is_done_with_extras = Event()
        self.gaussians = 0  # in the last PLY

    def begin(self, iteration: int) -> None:
        """Copy the Gaussians and start to write. Steps must `wait_for_extras` first."""
        self.wait()
        trainer, state = self._trainer, self._trainer.state
        trainer.stepper.release_scratch()  # or unpacking would be the run's peak of memory
        shard = Snapshot(state.raw(CPU), state.sh_degree, iteration)
        self._is_done_with_extras = event = Event()
        self._writing = self._pool.submit(self._write, shard)
        self._writing.add_done_callback(lambda _: event.set())
        if trainer.team.is_sharded:  # the ranks can do one thing at a time
            self.wait()

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def wait_for_extras(self) -> None:
        self._is_done_with_extras.wait()

    def raise_failure(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def close(self) -> None:
        """Finish a save that was begun, so that an unreadable test photo does not cost it."""
        self._pool.shutdown()

    def _write(self, shard: Snapshot) -> None:
        trainer, path = self._trainer, ply_path(self._folder, shard.iteration)
        shard, count = finite_part(shard, trainer)
        with in_pieces(shard.gaussians, trainer.team) as pieces:
            if trainer.team.leads:
                for extra in trainer.extras:
                    extra.write(self._folder)
                trainer.scene.write_cameras(self._folder, trainer.refined)
                self._is_done_with_extras.set()
                degree, antialiased = trainer.state.sh_degree, trainer.options.pipeline.antialiasing
                write_pieces(path, map(RawGaussians._make, pieces), count, degree, antialiased)
        self.gaussians = count


def finite_part(shard: Snapshot, trainer: Trainer) -> tuple[Snapshot, int]:
    """Drop non-finite Gaussians, and return the shard with the count left on all ranks.

    Fails if none is left, or if an extra is not finite.
    """
    sound, steps = shard.finite(), [extra.step for extra in trainer.extras]
    count, before = map(int, trainer.team.gather(sound.count, shard.count).sum(axis=1))
    if count == 0 or not all(step.values.isfinite().all() for step in steps if step):
        raise not_finite("model", shard.iteration)
    if count < before:
        log.warning(
            f"{before - count:,} Gaussians are not finite at iteration "
            f"{shard.iteration}, and are left out of the file."
        )
    return sound, count
