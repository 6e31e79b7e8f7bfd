"""The one rule for users' files, and writing so that a final name never holds a partial file.

Our files under their fixed names are rewritten freely. A file that the user names is replaced only
with --overwrite, and an input never. In a folder, we delete only what we can show that we wrote.
Anything else stops the command before any work.
"""

import hashlib
import json
import os
import shutil
import sys
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from scene.errors import UserError

if sys.platform != "win32":
    import fcntl

LOCK_FILE, MANIFEST_FILE = ".splatwright.lock", ".splatwright.files"
MANIFEST_VERSION = 1

# File managers leave their own in any folder that is opened. We leave those alone.
_IGNORED = {MANIFEST_FILE, ".DS_Store", "Thumbs.db", "desktop.ini"}
_PARTIALS = f".{'[0-9a-f]' * 12}.partial"
_SYNCED_BYTES = 16 << 20
_RETRY_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 1.6)


def check_output(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Raises unless a file that the user named may be written. `inputs` are files or folders."""
    if path.is_dir():
        raise UserError(f"Cannot write {path}: it is a folder.")
    if os.path.lexists(path):
        if any(lies_in(path, source) for source in inputs):
            raise UserError(f"{path} is an input, which is never replaced. Choose another name.")
        if not overwrite:
            raise UserError(f"{path} exists. Choose another name, or replace it with --overwrite.")


def lies_in(path: Path, other: Path) -> bool:
    """Whether `path` is `other` or lies under it, through whatever links and letter case."""
    places = (path, *path.parent.resolve().joinpath("_").parents, *path.resolve().parents)
    return other.exists() and any(place.exists() and place.samefile(other) for place in places)


class Manifest:
    """The files under `folder` that we wrote, by name and digest. An edited one is the user's.

    Each is a line of JSON, appended before the file gets its name, so a kill loses nothing.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries: set[tuple[str, str]] = set()
        with suppress(FileNotFoundError, NotADirectoryError):
            for line in (folder / MANIFEST_FILE).read_bytes().splitlines():
                with suppress(ValueError, TypeError, KeyError):  # a line that was cut short
                    if (entry := json.loads(line))["version"] == MANIFEST_VERSION:
                        self._entries.add((entry["name"], entry["sha256"]))

    def is_ours(self, file: Path) -> bool:
        return bool(self._entries) and file.is_file() and self._entry(file, file) in self._entries

    def check(self, *paths: Path, advice: str = "Move it away") -> None:
        """Raises if a file that is not ours is at or under any of `paths`."""
        for file in _files(paths):
            if not self.is_ours(file):
                raise UserError(f"{file} is in the way, and is not known to be ours. {advice}.")

    def add(self, source: Path, target: Path) -> None:
        """Note a file or folder of ours that is about to be renamed to `target`."""
        files = list(_files([source]))
        with ThreadPoolExecutor(8) as pool:
            names = (target / file.relative_to(source) for file in files)
            entries = list(pool.map(self._entry, files, names))
        with open(self.folder / MANIFEST_FILE, "a", encoding="ascii") as file:
            for name, digest in entries:
                entry = {"version": MANIFEST_VERSION, "name": name, "sha256": digest}
                file.write(f"\n{json.dumps(entry)}")
        self._entries.update(entries)

    def delete(self, *paths: Path) -> None:
        """Delete our files at or under `paths`, and the folders there that are then empty."""
        for file in filter(self.is_ours, _files(paths)):
            file.unlink()
        for path in paths:
            for folder, _, _ in os.walk(path, topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)

    def _entry(self, content: Path, name: Path) -> tuple[str, str]:
        with open(content, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return name.relative_to(self.folder).as_posix(), digest


@contextmanager
def lock_folder(folder: Path, busy: str) -> Iterator[None]:
    """Lock a folder, or raise `UserError(busy)`. The system frees a dead process's lock."""
    from filelock import FileLock, Timeout  # slow to import

    with ExitStack() as stack:
        try:
            lock = FileLock(folder / LOCK_FILE, timeout=0, mode=0o666, fallback_to_soft=False)
            stack.enter_context(lock)
        except Timeout:
            raise UserError(busy) from None
        except (OSError, NotImplementedError):  # some network file systems have no locks
            pass
        yield


@contextmanager
def atomic_write(
    path: str | os.PathLike[str], manifest: Manifest | None = None
) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` once it is whole and on the disk. Makes its folder."""
    path = Path(path)
    partial = path.parent / f".{uuid.uuid4().hex[:12]}.partial"
    try:
        with ExitStack() as stack:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with open(partial, "xb") as file:
                    if sys.platform != "win32":  # so that clear_partials sees that it is in use
                        stack.enter_context(closing(SharedFile(partial, "rb")))
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                if manifest:
                    manifest.add(partial, path)
            except BaseException:
                with suppress(OSError):
                    partial.unlink()
                raise
            _publish(partial, path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_and_sync(file: BinaryIO, pieces: Iterable[memoryview]) -> None:
    """Write the pieces, while a thread sends earlier ones to the disk to shorten the last sync."""
    with ThreadPoolExecutor(1) as pool:
        syncing, due = pool.submit(lambda: None), _SYNCED_BYTES
        for piece in pieces:
            file.write(piece)
            if file.tell() > due and syncing.done():
                syncing.result()  # the system reports a failure only once
                syncing, due = pool.submit(os.fsync, file.fileno()), file.tell() + _SYNCED_BYTES
        syncing.result()


def write_json(
    path: Path, content: object, indent: int | None = None, manifest: Manifest | None = None
) -> None:
    with atomic_write(path, manifest) as file:
        file.write(json.dumps(content, indent=indent).encode())


def rename(source: Path, target: Path) -> None:
    """`os.replace`, tried for a while: on Windows it fails while a scanner holds either file."""
    for seconds in _RETRY_SECONDS:
        with suppress(OSError):
            return os.replace(source, target)
        time.sleep(seconds)
    return os.replace(source, target)


def clear_partials(folder: Path, subfolders: str = "") -> None:
    """Delete what killed runs half wrote, in `folder` or in those that match a pattern ("*/")."""
    for partial in folder.glob(subfolders + _PARTIALS):
        if not is_in_use(partial):
            with suppress(OSError):
                partial.unlink()


class SharedFile:
    """An open file that threads read and write at any offset, and that counts as in use."""

    def __init__(self, path: Path, mode: str) -> None:
        self._file = open(path, mode, buffering=0)  # noqa: SIM115
        self._cursor = threading.Lock()
        if sys.platform != "win32":  # Windows itself protects an open file
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(self._file, fcntl.LOCK_SH)

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer`, or raise `OSError`."""
        while len(buffer):
            if hasattr(os, "preadv"):
                count = os.preadv(self._file.fileno(), [buffer], offset)
            else:
                with self._cursor:
                    self._file.seek(offset)
                    count = self._file.readinto(buffer)  # type: ignore[attr-defined]
            if not count:
                raise OSError("the file is cut short")
            offset, buffer = offset + count, buffer[count:]

    def write(self, offset: int, data: memoryview) -> None:
        with self._cursor:
            self._file.seek(offset)
            while len(data):
                data = data[self._file.write(data) :]

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def is_in_use(path: Path) -> bool:
    """Whether any process holds `path` as a `SharedFile`."""
    try:
        if sys.platform == "win32":
            os.rename(path, path)
        else:
            with open(path, "rb+") as file:  # NFS locks only files that are open for writing
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:
        return False
    return False


def _publish(partial: Path, path: Path) -> None:
    """Rename a finished file. If that fails, or a signal comes, keep it under another name."""
    try:
        rename(partial, path)
    except BaseException as error:
        if not partial.exists():
            raise
        names = (path.with_name(f"kept_{number}_{path.name}") for number in count(1))
        kept = next(name for name in names if not os.path.lexists(name))
        try:
            shutil.move(partial, kept)  # which copies a file that cannot be renamed
        except OSError:
            if not kept.exists() or kept.stat().st_size != partial.stat().st_size:
                kept = partial
        if not isinstance(error, OSError):
            raise
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. The finished file is kept as {kept}."
        ) from error


def _files(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        found = sorted(path.rglob("*")) if path.is_dir() else [path]
        yield from (f for f in found if (f.is_symlink() or f.is_file()) and f.name not in _IGNORED)
