"""PLY files: the original's Gaussians, plain point clouds, and named elements for other layouts.

This is the only module that imports plyfile.
"""

import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import plyfile
import torch
from numpy.lib.recfunctions import structured_to_unstructured
from torch import Tensor

from diff_gaussian_rasterization.fused.raw import RawGaussians
from diff_gaussian_rasterization.sh import MAX_SH_DEGREE, rgb_to_sh, sh_to_rgb
from scene.errors import UserError, without_warnings
from scene.limits import MAX_POINTS, format_size
from scene.storage.files import atomic_write
from scene.storage.system import available_ram

MAX_HEADER_BYTES = 1 << 20
MAX_GAUSSIANS = 1_000_000_000
GREY = 127  # of points without a colour
ANTIALIASED_COMMENT = "SplatRenderMode: mip"  # Brush's mark, which splat-transform writes too

_PIECE_ROWS = 1 << 13  # about 2 MB, so that a piece is still in cache for its second field
_POSITION = ["x", "y", "z"]
_NORMAL = ["nx", "ny", "nz"]
_COLOR = ["red", "green", "blue"]
_MARK = re.compile(
    rb"comment\s+(?:splatrendermode|postshot\.anti_aliasing|antialiased)\s*[:=\s]\s*(\w+)", re.I
)
# An attribute's name, dtype, whether it requires a gradient, and the shape of a row.
_ATTRIBUTE_COMMENT = "splatwright_attribute_v1"
_ATTRIBUTE = re.compile(rf"comment {_ATTRIBUTE_COMMENT} (\w+) (\w+) ([01])((?: \d{{1,9}})*)", re.A)
_SURFEL_THICKNESS = 1e-3  # as a share of its shorter axis


def gaussian_fields(sh_degree: int) -> list[str]:
    """The properties of a model's PLY, in the original's order."""
    position, *others = _fields_by_tensor(sh_degree)
    return [*position, *_NORMAL, *(name for names in others for name in names)]


def holds_gaussians(path: str | Path) -> bool:
    """Whether the file is a model, plain or compressed, and not just a point cloud."""
    names = set(_names(_vertices(path, MAX_GAUSSIANS)))
    return {"scale_0", "rot_0"} <= names or "packed_rotation" in names


def is_antialiased(path: str | Path) -> bool:
    """Whether a comment says so, as Brush and Postshot write it. The last such comment counts."""
    with open(path, "rb") as file:
        marks = _MARK.findall(_header(path, file.read(MAX_HEADER_BYTES))[0])
    return bool(marks) and marks[-1].lower() in (b"mip", b"1", b"true")


def read_gaussians(path: str | Path) -> RawGaussians:
    """Read float32 tensors to the CPU. Fields go by name; their number gives the SH degree.

    Other trainers' variants are converted: two scales, plain colours or opacities, a 3D filter.
    """
    rows = _vertices(path, MAX_GAUSSIANS)
    present = _names(rows)
    higher = sum(name.startswith("f_rest_") for name in present)
    degrees = {3 * ((degree + 1) ** 2 - 1): degree for degree in range(MAX_SH_DEGREE + 1)}
    if higher not in degrees:
        raise UserError(
            f"{path} has {higher} f_rest fields, but SH degrees 0 to {MAX_SH_DEGREE} have "
            f"{', '.join(map(str, degrees))}."
        )
    fields = _fields_by_tensor(degrees[higher])
    if has_rgb := "f_dc_0" not in present and {*_COLOR, "rot_0"} <= set(present):
        fields[1] = _COLOR
    if is_linear := "opacity" not in present and "opacity_linear" in present:
        fields[3] = ["opacity_linear"]
    if is_flat := "scale_2" not in present and "scale_1" in present:
        fields[4][2] = "scale_1"
    _require(path, rows, [name for names in fields for name in names], "a model of Gaussians")
    # The file has all the red coefficients first; the tensor has the channel last.
    fields[2] = [fields[2][index] for index in np.arange(higher).reshape(3, -1).T.flat]
    fields.append(["filter_3D"] * ("filter_3D" in present))
    columns = _columns(path, rows, fields, np.float32)
    if has_rgb:
        columns[1] = rgb_to_sh(as_levels(columns[1], rows.dtype["red"]) / 255)
    xyz, base, rest, opacity, scaling, rotation, filters = map(torch.from_numpy, columns)
    if is_linear:
        opacity.logit_(1e-7)
    if is_flat:
        scaling[:, 2] = scaling[:, :2].amin(dim=1) + np.log(_SURFEL_THICKNESS)
    if filters.numel():
        opacity, scaling = _filtered(opacity, scaling, filters)
    rest = rest.reshape(len(rows), higher // 3, 3)
    return RawGaussians(xyz, base[:, None], rest, opacity, scaling, rotation)


def _filtered(logit: Tensor, log_scale: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    """Apply Mip-Splatting's 3D filter: add its variance, and dim by as much as the volume grew."""
    log_scale = log_scale.double().clamp(min=-1e3)
    wider = torch.logaddexp(2 * log_scale, 2 * width.double().abs().log()) / 2
    opacity = logit.double().sigmoid() * (log_scale - wider).sum(dim=1, keepdim=True).exp()
    return opacity.logit(1e-15).float(), wider.float()


def read_attributes(path: str | Path) -> dict[str, Tensor]:
    """Read the further per-Gaussian tensors that `write_gaussians` was given, to the CPU."""
    rows, attributes = _vertices(path, MAX_GAUSSIANS), {}
    with open(path, "rb") as file:
        header = _header(path, file.read(MAX_HEADER_BYTES))[0].decode("latin-1")
    for name, dtype_name, is_learned, sizes in _ATTRIBUTE.findall(header):
        dtype, shape = vars(torch).get(dtype_name), [int(size) for size in sizes.split()]
        if not isinstance(dtype, torch.dtype) or math.prod(shape) > len(_names(rows)):
            raise UserError(f"{path} is damaged: its attribute {name} has no such type or shape.")
        fields = _numbered(f"extra_{name}", math.prod(shape))
        _require(path, rows, fields, "whole")
        kind = rows.dtype[fields[0]].type if fields else np.float32
        values = torch.from_numpy(
            _columns(path, rows, [fields], np.result_type(kind, "f4").type)[0]
        )
        values = values.reshape(len(rows), *shape).to(dtype)
        attributes[name] = values.requires_grad_(is_learned == "1" and dtype.is_floating_point)
    return attributes


def write_gaussians(
    path: str | Path,
    raw: RawGaussians,
    antialiased: bool = False,
    attributes: Mapping[str, Tensor] | None = None,
) -> None:
    """Write from any device, piece by piece. A NaN or infinity raises, and `path` is kept.

    Each of `attributes` has a row for each Gaussian, of any values. They follow the usual fields.
    """
    step = _PIECE_ROWS if raw.xyz.is_cpu else 8 * _PIECE_ROWS  # each piece waits for a device
    pieces = map(RawGaussians._make, zip(*(v.detach().split(step) for v in raw), strict=True))
    write_pieces(path, pieces, len(raw.xyz), raw.sh_degree, antialiased, attributes)


def write_pieces(
    path: str | Path,
    pieces: Iterable[RawGaussians],
    count: int,
    sh_degree: int,
    antialiased: bool = False,
    attributes: Mapping[str, Tensor] | None = None,
) -> None:
    """Write `count` Gaussians that arrive in pieces, as `write_gaussians` does."""

    def rows() -> Iterator[np.ndarray]:
        start, room = 0, np.empty((0, len(fields)), "<f4")
        for xyz, base, rest, *others in pieces:
            if len(room) < len(xyz):  # fresh memory costs more than filling it
                room = np.empty((len(xyz), len(fields)), "<f4")
            given = [xyz, base[:, 0], *rest.unbind(2), *others]
            columns = [values.float().cpu().numpy() for values in given]
            columns.insert(1, np.zeros_like(columns[0]))  # the normals
            # In NumPy, since torch's threads would take the cores from a run that goes on.
            piece = np.concatenate(columns, axis=1, out=room[: len(xyz)])
            if not np.isfinite(piece).all():
                row, column = np.argwhere(~np.isfinite(piece))[0]
                raise UserError(
                    f"{path} was not written: {fields[column]} of Gaussian {start + row} "
                    f"is {piece[row, column]}."
                )
            parts = [piece]
            for table, kind in tables:
                parts.append(table[start : start + len(xyz)].cpu().double().numpy().astype(kind))
            start += len(xyz)
            yield np.hstack([part.view(np.uint8) for part in parts]) if tables else parts[0]

    fields = gaussian_fields(sh_degree)
    layout = [(name, "<f4") for name in fields]
    comments, tables = [ANTIALIASED_COMMENT] * antialiased, []
    for name, values in (attributes or {}).items():
        table = values.detach().reshape(count, math.prod(values.shape[1:])).contiguous()
        # Many viewers read only floats, so doubles are for the values that need them.
        is_exact = ((table.float().to(table.dtype) == table) | table.isnan()).all()
        tables.append((table, kind := "<f4" if is_exact else "<f8"))
        layout += [(field, kind) for field in _numbered(f"extra_{name}", table.shape[1])]
        words = [name, str(values.dtype).removeprefix("torch."), int(values.requires_grad)]
        comments.append(" ".join(map(str, [_ATTRIBUTE_COMMENT, *words, *values.shape[1:]])))
    _write_vertices(path, layout, count, rows(), comments)


def read_points(path: str | Path) -> tuple[np.ndarray, np.ndarray]:
    """Positions (float64 [N, 3]) and colours (uint8 [N, 3]; grey if the file has none)."""
    rows = _vertices(path, MAX_POINTS)
    _require(path, rows, _POSITION, "a point cloud")
    (xyz,) = _columns(path, rows, [_POSITION], np.float64)
    base_color = _numbered("f_dc", 3)
    for names in (_COLOR, [f"diffuse_{name}" for name in _COLOR], list("rgb"), base_color):
        if set(names) <= set(_names(rows)):
            rgb = np.nan_to_num(_columns(path, rows, [names], np.float32)[0], copy=False)
            if names is base_color:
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
    layout = [(name, "<f4") for name in _POSITION + _NORMAL] + [(name, "u1") for name in _COLOR]
    rows = np.zeros(len(xyz), layout)
    for name, column in zip(_POSITION + _COLOR, [*xyz.T, *rgb.T], strict=True):
        rows[name] = column
    _write_vertices(path, layout, len(rows), [rows])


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


def _numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}_{index}" for index in range(count)]


def _fields_by_tensor(sh_degree: int) -> list[list[str]]:
    """The names of the PLY's fields for each tensor of `RawGaussians`."""
    colors = [_numbered("f_dc", 3), _numbered("f_rest", 3 * ((sh_degree + 1) ** 2 - 1))]
    return [_POSITION, *colors, ["opacity"], _numbered("scale", 3), _numbered("rot", 4)]


def _header(path: str | Path, start: bytes) -> tuple[bytes, bytes]:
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
            header, newline = _header(path, file.read(MAX_HEADER_BYTES))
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


def _vertices(path: str | Path, max_rows: int) -> np.ndarray:
    elements = read_elements(path, max_rows)
    if "vertex" not in elements:
        raise UserError(f"{path} has no vertex element.")
    return elements["vertex"]


def _names(rows: np.ndarray) -> list[str]:
    """The fields that hold one number a row."""
    return [name for name in rows.dtype.names or () if not rows.dtype[name].hasobject]


def _require(path: str | Path, rows: np.ndarray, names: Sequence[str], what: str) -> None:
    present = _names(rows)
    if missing := [name for name in names if name not in present]:
        raise UserError(f"{path} is not {what}: it lacks the fields {', '.join(missing)}.")


@np.errstate(over="ignore", invalid="ignore")  # callers deal with what is not finite
def _columns(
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
    present = _names(rows)
    places = [[present.index(name) for name in names] for names in groups]
    numbers = np.asarray(rows)
    for start in range(0, len(rows), _PIECE_ROWS):
        piece = numbers[start : start + _PIECE_ROWS]
        if piece.dtype.hasobject:
            table = np.stack([piece[name] for name in present], axis=1)
        else:
            table = structured_to_unstructured(piece, dtype)
        for array, columns in zip(arrays, places, strict=True):
            array[start : start + _PIECE_ROWS] = table.take(columns, axis=1)
    return arrays


def _write_vertices(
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
        for piece in pieces:
            file.write(piece.data)
