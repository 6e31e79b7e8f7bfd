"""Splat files: one module a format. `splats` chooses among them by file name."""

from pathlib import Path

from scene.errors import UserError

# The end of a file's name, or the whole name of a folder's index. The first that fits wins.
# They stand here, apart from their readers, so that a bad name is refused before torch loads.
ENDINGS = (
    *(".compressed.ply", ".ply", ".splat", ".spz", ".sog", ".glb", ".html"),
    *("meta.json", "lod-meta.json"),
)


def format_of(path: str | Path) -> str:
    """Return the one of `ENDINGS` that the path has."""
    name = Path(path).name.lower()
    for ending in ENDINGS:
        if name.endswith(ending) if ending.startswith(".") else name == ending:
            return ending
    endings = ", ".join(ending for ending in ENDINGS if ending.startswith("."))
    indices = " or ".join(ending for ending in ENDINGS if not ending.startswith("."))
    raise UserError(
        f"{path} is not named as a splat file: it must end in {endings}, or be a folder's "
        f"{indices}."
    )


def splat_file_at(path: Path) -> Path | None:
    """Return `path` if it is a file, and the index if it is the folder of a SOG."""
    path = path.expanduser()
    indices = (
        [] if (path / "point_cloud").is_dir() else [name for name in ENDINGS if name[0] != "."]
    )
    return next(filter(Path.is_file, [path, *(path / name for name in indices)]), None)
