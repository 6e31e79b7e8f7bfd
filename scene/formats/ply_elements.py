"""PLY files as named elements and their fields, and plain point clouds.

This is the only module that imports plyfile.
"""

import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import plyfile
from numpy.lib.recfunctions import structured_to_unstructured

from scene.errors import UserError, without_warnings
from scene.limits import MAX_POINTS, format_size
from scene.storage.files import atomic_write, write_and_sync
from scene.storage.system import available_ram

MAX_HEADER_BYTES = 1 << 20
MAX_GAUSSIANS = 1_000_000_000
GREY = 127  # of points without a colour
PIECE_ROWS = 1 << 13  # about 2 MB, so that a piece is still in cache for its second field
POSITION = ["x", "y", "z"]
NORMAL = ["nx", "ny", "nz"]
COLOR = ["red", "green", "blue"]


def holds_gaussians(path: str | Path) -> bool:
    """Whether the file is a model, plain or compressed, and not just a point cloud."""
    names = set(field_names(read_vertices(path, MAX_GAUSSIANS)))
    return {"scale_0", "rot_0"} <= names or "packed_rotation" in names


def read_points(path: str | Path) -> tuple[np.ndarray, np.ndarray]:
    """Positions (float64 [N, 3]) and colours (uint8 [N, 3]; grey if the file has none)."""
    rows = read_vertices(path, MAX_POINTS)
    require_fields(path, rows, POSITION, "a point cloud")
    (xyz,) = read_columns(path, rows, [POSITION], np.float64)
    base_color = numbered("f_dc", 3)
    for names in (COLOR, [f"diffuse_{name}" for name in COLOR], list("rgb"), base_color):
        if set(names) <= set(field_names(rows)):
            rgb = np.nan_to_num(read_columns(path, rows, [names], np.float32)[0], copy=False)
            if names is base_color:
                from diff_gaussian_rasterization.sh import sh_to_rgb

                rgb = 255 * sh_to_rgb(rgb).clip(0, 1)
            else:
                rgb = as_levels(rgb, rows.dtype[names[0]])
            return xyz, rgb.round().clip(0, 255).astype(np.uint8)
    return xyz, np.full(xyz.shape, GREY, np.uint8)


def as_levels(rgb: np.ndarray, stored_as: np.dtype) -> np.ndarray:
    """Colours from 0 to 255, of floats that run to 1, 255 or 65535."""
    if rgb.max(initial=0) > 255:
        return rgb / 257
    return 255 * rgb.clip(0, 1) if stored_as.kind == "f" and rgb.max(initial=0) <= 1 else rgb


def write_points(path: str | Path, xyz: np.ndarray, rgb: np.ndarray) -> None:
    """Write points as in the original's input.ply. `rgb` runs from 0 to 255."""
    layout = [(name, "<f4") for name in POSITION + NORMAL] + [(name, "u1") for name in COLOR]
    rows = np.zeros(len(xyz), layout)
    for name, column in zip(POSITION + COLOR, [*xyz.T, *rgb.T], strict=True):
        rows[name] = column
    write_vertices(path, layout, len(rows), [rows])


def read_elements(path: str | Path, max_rows: int = MAX_GAUSSIANS) -> dict[str, np.ndarray]:
    """Each element as a structured array, mapped from the file where its layout allows."""
    try:
        # NumPy warns of blank lines.
        with io.BufferedReader(_WithoutComments(path)) as file, without_warnings():
            _check_counts(path, file.raw.header, max_rows)
            return {element.name: element.data for element in plyfile.PlyData.read(file)}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (plyfile.PlyParseError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is damaged or truncated: {error}.") from None


def read_vertices(path: str | Path, max_rows: int) -> np.ndarray:
    elements = read_elements(path, max_rows)
    if "vertex" not in elements:
        raise UserError(f"{path} has no vertex element.")
    return elements["vertex"]


def field_names(rows: np.ndarray) -> list[str]:
    """The fields that hold one number a row."""
    return [name for name in rows.dtype.names or () if not rows.dtype[name].hasobject]


def require_fields(path: str | Path, rows: np.ndarray, names: Sequence[str], what: str) -> None:
    present = field_names(rows)
    if missing := [name for name in names if name not in present]:
        raise UserError(f"{path} is not {what}: it lacks the fields {', '.join(missing)}.")


@np.errstate(over="ignore", invalid="ignore")  # callers deal with what is not finite
def read_columns(
    path: str | Path, rows: np.ndarray, groups: Sequence[list[str]], dtype: type
) -> list[np.ndarray]:
    """For each group of field names, an array [N, len(group)]."""
    needed = len(rows) * sum(map(len, groups)) * np.dtype(dtype).itemsize
    if needed > (available := available_ram()):
        raise UserError(
            f"The {len(rows):,} rows of {path} need {format_size(needed)} of RAM, and "
            f"{format_size(available)} is available."
        )
    arrays: list[np.ndarray] = [np.empty((len(rows), len(names)), dtype) for names in groups]
    present = field_names(rows)
    places = [[present.index(name) for name in names] for names in groups]
    numbers = np.asarray(rows)
    for start in range(0, len(rows), PIECE_ROWS):
        piece = numbers[start : start + PIECE_ROWS]
        if piece.dtype.hasobject:
            table = np.stack([piece[name] for name in present], axis=1)
        else:
            table = structured_to_unstructured(piece, dtype)
        for array, columns in zip(arrays, places, strict=True):
            array[start : start + PIECE_ROWS] = table.take(columns, axis=1)
    return arrays


def write_vertices(
    path: str | Path,
    layout: list[tuple[str, str]],
    count: int,
    pieces: Iterable[np.ndarray],
    comments: Sequence[str] = (),
) -> None:
    vertex = plyfile.PlyElement.describe(np.broadcast_to(np.zeros(1, layout), count), "vertex")
    header = plyfile.PlyData([vertex], byte_order="<", comments=comments).header
    with atomic_write(Path(path)) as file:
        file.write(f"{header}\n".encode("ascii"))
        write_and_sync(file, (piece.data for piece in pieces))


def numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}_{index}" for index in range(count)]


def header_of(path: str | Path, start: bytes) -> tuple[bytes, bytes]:
    """The header among a file's first bytes, and the line end that it uses."""
    if not (first := re.match(rb"ply(\r\n|\n|\r)", start)):
        raise UserError(f"{path} is not a PLY file" + ("." if start else ": it is empty."))
    header, end, _ = start.partition(first[1] + b"end_header" + first[1])
    if not end:
        raise UserError(
            f"{path} is truncated, or its header exceeds the limit of {MAX_HEADER_BYTES:,} bytes."
        )
    return header + end, first[1]


class _WithoutComments(io.FileIO):
    """A PLY file with its comments blanked. They may hold any bytes, and plyfile takes ASCII."""

    def __init__(self, path: str | Path) -> None:
        with open(path, "rb") as file:
            header, newline = header_of(path, file.read(MAX_HEADER_BYTES))
        self.header = newline.join(
            b"comment".ljust(len(line)) if re.match(rb"\s*(comment|obj_info)", line) else line
            for line in header.split(newline)
        )
        super().__init__(path)

    def readinto(self, buffer: Any) -> int | None:
        start, count = self.tell(), super().readinto(buffer)
        blanked = self.header[start : start + (count or 0)]
        buffer[: len(blanked)] = blanked
        return count


def _check_counts(path: str | Path, header: bytes, max_rows: int) -> None:
    """Refuse counts that plyfile would allocate for before it finds the file's end."""
    bytes_left = Path(path).stat().st_size - len(header)
    for element in re.split(rb"[\r\n]\s*element\s", header)[1:]:
        count = int([*element.split(), b"", b""][1])
        if not 0 <= count <= max_rows:
            raise UserError(f"{path} declares {count:,} rows; the limit is {max_rows:,}.")
        # No value takes less than a byte. plyfile checks the exact size before it maps a file.
        bytes_left -= count * max(1, len(re.findall(rb"[\r\n]\s*property\s", element)))
        if bytes_left < 0:
            raise UserError(f"{path} is truncated: it is too short for its {count:,} rows.")
