"""A save before the last is written while the run trains on."""

import errno
import threading

import pytest

from scene.errors import UserError
from scene.storage.model_folder import saved_iterations
from splatwright.training import saver
from splatwright.training.trainer import Trainer
from tests.support.training import ply_bytes, quick_train

SAVES = {"iterations": 8, "save_iterations": [3]}


@pytest.fixture
def late_disk(monkeypatch):
    """Hold the first PLY back until later steps are queued. Gives the iterations before those."""
    write, queue = saver.write_pieces, Trainer.queue_steps
    went_on, starts = threading.Event(), []

    def queue_steps(self, *arguments):
        before = self.iteration
        queue(self, *arguments)
        if before >= 3:
            starts.append(before)
            went_on.set()

    def write_pieces(*arguments):
        assert went_on.wait(60)
        write(*arguments)

    monkeypatch.setattr(Trainer, "queue_steps", queue_steps)
    monkeypatch.setattr(saver, "write_pieces", write_pieces)
    return starts


def test_later_steps_leave_the_save_as_it_was(scene, tmp_path, request):
    quick_train(scene, tmp_path / "waited", **SAVES, checkpoint_iterations=[3])
    starts = request.getfixturevalue("late_disk")
    quick_train(scene, tmp_path / "went on", **SAVES)
    assert starts[0] == 3
    assert ply_bytes(tmp_path / "went on", 3) == ply_bytes(tmp_path / "waited", 3)


def test_a_callback_finds_the_earlier_saves(scene, tmp_path, late_disk):
    found = []

    def callback(_):
        found.append(saved_iterations(tmp_path))

    quick_train(scene, tmp_path, **SAVES, callback=callback, callback_interval=4)
    assert found == [[3], [3]]


def test_a_save_that_fails_fails_the_run(scene, tmp_path, monkeypatch):
    write = saver.write_pieces

    def write_pieces(path, pieces, *rest):
        def until_full():
            yield from pieces
            if path.parent.name == "iteration_3":
                raise OSError(errno.ENOSPC, "No space left on device")

        write(path, until_full(), *rest)

    monkeypatch.setattr(saver, "write_pieces", write_pieces)
    with pytest.raises(UserError, match=r"iteration_3.*No space left"):
        quick_train(scene, tmp_path, **SAVES)
    assert not (tmp_path / "run.json").exists()
