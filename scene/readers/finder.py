"""Finding a listed file whose name changed on its way between programs and systems."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from pathlib import Path

from scene.readers.text import other_readings, repair_encoding

# In the order tried for a name without one.
PHOTO_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp", ".ppm", ".pgm", ".avif"),
    *(".heic", ".heif", ".tga", ".jp2", ".gif", ".exr"),
)


def without_suffix(name: str) -> str:
    """Only a photo's suffix goes, so `a.1` and `a.2` stay apart."""
    stem, suffix = posixpath.splitext(name)
    return stem if suffix.lower() in PHOTO_SUFFIXES else name


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", repair_encoding(name)).casefold()


def subfolder(parent: Path, name: str) -> Path:
    """Despite another letter case, which Windows and macOS would forgive."""
    if not (parent / name).exists() and parent.is_dir():
        alike = [path for path in parent.iterdir() if _loose(path.name) == _loose(name)]
        if len(alike) == 1:
            return alike[0]
    return parent / name


class FileFinder:
    """Looks below one folder, and lists each subfolder at most once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._listings: dict[Path, dict[str, list[str]]] = {}
        self._suffixes: set[str] = set()  # of the files in those listings

    def find(self, name: str) -> Path | None:
        """The name but for case and encoding; an absolute one may be from another machine."""
        if os.path.isfile(path := self.folder / name):
            return path
        parts = name.split("/")
        foreign = name.startswith(("/", "../")) or name[1:3] == ":/"
        if os.path.isabs(name):
            self._listing(path.parent)
        for start in range(len(parts) if foreign else 1):
            if found := self._walk(parts[start:]):
                return found
        others = (self._walk(other.split("/")) for other in other_readings(name))
        return next(filter(None, others), None)

    def find_any_type(self, name: str) -> Path | None:
        """Also with a photo's suffix added, or with another one."""
        if path := self.find(name):
            return path
        stem = without_suffix(name)
        names = [stem + suffix for suffix in PHOTO_SUFFIXES if suffix in self._suffixes]
        return next(filter(None, map(self.find, names)), None)

    def count_photos(self, folder: Path) -> int:
        return sum(
            len(names)
            for key, names in self._listing(folder).items()
            if key.endswith(PHOTO_SUFFIXES) and not key.startswith(".") and "mask" not in key
        )

    def _walk(self, parts: list[str]) -> Path | None:
        path = self.folder
        for part in parts:
            names = [part] if part in (".", "..") else self._listing(path).get(_loose(part), [])
            if part not in names and len(names) != 1:
                return None
            path /= part if part in names else names[0]
        return path if os.path.isfile(path) else None

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = self._listings[folder] = defaultdict[str, list[str]](list)
            try:
                for name in os.listdir(folder):
                    listing[_loose(name)].append(name)
            except (OSError, ValueError):
                pass  # the caller reports the file that it could not find
            self._suffixes |= {posixpath.splitext(name)[1] for name in listing}
        return self._listings[folder]
