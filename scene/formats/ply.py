"""Gaussians in the original's PLY layout, and in other trainers' variants of it."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diff_gaussian_rasterization.fused.raw import RawGaussians
from diff_gaussian_rasterization.sh import MAX_SH_DEGREE, rgb_to_sh
from scene.errors import UserError
from scene.formats.ply_elements import (
    COLOR,
    MAX_GAUSSIANS,
    MAX_HEADER_BYTES,
    NORMAL,
    PIECE_ROWS,
    POSITION,
    as_levels,
    field_names,
    header_of,
    numbered,
    read_columns,
    read_vertices,
    require_fields,
    write_vertices,
)

ANTIALIASED_COMMENT = "SplatRenderMode: mip"  # Brush's mark, which splat-transform writes too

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
    return [*position, *NORMAL, *(name for names in others for name in names)]


def is_antialiased(path: str | Path) -> bool:
    """Whether a comment says so, as Brush and Postshot write it. The last such comment counts."""
    with open(path, "rb") as file:
        marks = _MARK.findall(header_of(path, file.read(MAX_HEADER_BYTES))[0])
    return bool(marks) and marks[-1].lower() in (b"mip", b"1", b"true")


def read_gaussians(path: str | Path) -> RawGaussians:
    """Read float32 tensors to the CPU. Fields go by name; their number gives the SH degree.

    Other trainers' variants are converted: two scales, plain colours or opacities, a 3D filter.
    """
    rows = read_vertices(path, MAX_GAUSSIANS)
    present = field_names(rows)
    higher = sum(name.startswith("f_rest_") for name in present)
    degrees = {3 * ((degree + 1) ** 2 - 1): degree for degree in range(MAX_SH_DEGREE + 1)}
    if higher not in degrees:
        raise UserError(
            f"{path} has {higher} f_rest fields, but SH degrees 0 to {MAX_SH_DEGREE} have "
            f"{', '.join(map(str, degrees))}."
        )
    fields = _fields_by_tensor(degrees[higher])
    if has_rgb := "f_dc_0" not in present and {*COLOR, "rot_0"} <= set(present):
        fields[1] = COLOR
    if is_linear := "opacity" not in present and "opacity_linear" in present:
        fields[3] = ["opacity_linear"]
    if is_flat := "scale_2" not in present and "scale_1" in present:
        fields[4][2] = "scale_1"
    require_fields(path, rows, [name for names in fields for name in names], "a model of Gaussians")
    # The file has all the red coefficients first; the tensor has the channel last.
    fields[2] = [fields[2][index] for index in np.arange(higher).reshape(3, -1).T.flat]
    fields.append(["filter_3D"] * ("filter_3D" in present))
    columns = read_columns(path, rows, fields, np.float32)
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
    rows, attributes = read_vertices(path, MAX_GAUSSIANS), {}
    with open(path, "rb") as file:
        header = header_of(path, file.read(MAX_HEADER_BYTES))[0].decode("latin-1")
    for name, dtype_name, is_learned, sizes in _ATTRIBUTE.findall(header):
        dtype, shape = vars(torch).get(dtype_name), [int(size) for size in sizes.split()]
        if not isinstance(dtype, torch.dtype) or math.prod(shape) > len(field_names(rows)):
            raise UserError(f"{path} is damaged: its attribute {name} has no such type or shape.")
        fields = numbered(f"extra_{name}", math.prod(shape))
        require_fields(path, rows, fields, "whole")
        kind = rows.dtype[fields[0]].type if fields else np.float32
        values = torch.from_numpy(
            read_columns(path, rows, [fields], np.result_type(kind, "f4").type)[0]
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
    step = PIECE_ROWS if raw.xyz.is_cpu else 8 * PIECE_ROWS  # each piece waits for a device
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
        layout += [(field, kind) for field in numbered(f"extra_{name}", table.shape[1])]
        words = [name, str(values.dtype).removeprefix("torch."), int(values.requires_grad)]
        comments.append(" ".join(map(str, [_ATTRIBUTE_COMMENT, *words, *values.shape[1:]])))
    write_vertices(path, layout, count, rows(), comments)


def _fields_by_tensor(sh_degree: int) -> list[list[str]]:
    """The names of the PLY's fields for each tensor of `RawGaussians`."""
    colors = [numbered("f_dc", 3), numbered("f_rest", 3 * ((sh_degree + 1) ** 2 - 1))]
    return [POSITION, *colors, ["opacity"], numbered("scale", 3), numbered("rot", 4)]
