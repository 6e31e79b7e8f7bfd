"""LAS and LAZ point clouds, as laser scanners write them. They need the optional laspy."""

import struct
from pathlib import Path

import numpy as np

from scene.errors import UserError
from scene.formats.ply_elements import GREY, as_levels
from scene.limits import MAX_POINTS, check_limit
from scene.storage.text import open_input

SUFFIXES = (".las", ".laz")
_RECORD_BYTES = 54  # the least that a record in the header takes
_PIECE_POINTS = 1 << 18  # memory follows what the file holds, not what its header claims


def read_points(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Positions (float64 [N, 3]) and colours (uint8 [N, 3]; grey if the file has none)."""
    try:
        import laspy
    except ImportError:
        raise UserError(f'Reading {path} needs `pip install "laspy[lazrs]"`.') from None
    positions, colors = [np.empty((0, 3))], [np.empty((0, 3), np.uint16)]
    with open_input(path) as file:
        # laspy would read that many bytes and records, whatever the file's size.
        start, records = struct.unpack_from("<II", file.read(104).ljust(104, b"\0"), 96)
        if not _RECORD_BYTES * records <= start <= path.stat().st_size:
            raise UserError(f"{path} is damaged, or is not a LAS file: its header does not fit it.")
        file.seek(0)
        try:
            reader = laspy.LasReader(file, closefd=False, read_evlrs=False)
            check_limit(path, "the number of points", reader.header.point_count, MAX_POINTS)
            for piece in reader.chunk_iterator(_PIECE_POINTS):
                positions.append(np.column_stack([piece.x, piece.y, piece.z]))
                if "red" in piece.point_format.dimension_names:
                    colors.append(np.column_stack([piece.red, piece.green, piece.blue]))
        except UserError:
            raise
        except Exception as error:  # noqa: BLE001 - its back ends raise many types on damaged files
            raise UserError(f"Cannot read {path}: {error or repr(error)}.") from None
    xyz, rgb = np.concatenate(positions), np.concatenate(colors)
    if len(xyz) < reader.header.point_count:
        raise UserError(f"{path} is truncated: it has {len(xyz):,} of its points.")
    if not rgb.any():  # a scanner without a camera leaves zeros
        return xyz, np.full(xyz.shape, GREY, np.uint8)
    return xyz, as_levels(rgb, rgb.dtype).round().astype(np.uint8)
