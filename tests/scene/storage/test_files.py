import errno
import os

import pytest

from scene.errors import UserError
from scene.storage import files
from scene.storage.files import Manifest, atomic_write, write_json


@pytest.mark.parametrize("name", [".DS_Store", "Thumbs.db", "desktop.ini"])
def test_a_file_managers_file_is_not_in_the_way_and_stays(tmp_path, name):
    manifest, folder = Manifest(tmp_path), tmp_path / "images"
    write_json(folder / "ours.json", [], manifest=manifest)
    (folder / name).write_text("theirs")
    manifest.check(folder)
    manifest.delete(folder)
    assert [path.name for path in folder.iterdir()] == [name]
    (folder / "notes.txt").write_text("theirs")
    with pytest.raises(UserError, match=r"notes\.txt is in the way"):
        manifest.check(folder)


def test_a_sync_that_fails_on_the_way_keeps_the_old_file(tmp_path, monkeypatch):
    failures = [OSError(errno.EIO, "Input/output error")]

    def fsync(_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(files, "_SYNCED_BYTES", 0)
    monkeypatch.setattr(os, "fsync", fsync)
    (path := tmp_path / "a").write_bytes(b"old")
    with pytest.raises(UserError, match="Input/output"), atomic_write(path) as file:
        files.write_and_sync(file, map(memoryview, [b"new"] * 50))
    assert path.read_bytes() == b"old"
