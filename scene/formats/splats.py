"""Reading and writing any splat file, by its name."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from diff_gaussian_rasterization.fused.raw import RawGaussians
from scene.errors import UserError
from scene.formats import (
    compressed_ply,
    gltf,
    page,
    ply,
    ply_elements,
    sog,
    splat,
    spz,
    streamed_sog,
)
from scene.formats import format_of as format_of
from scene.formats.packing import LOG_SCALE_LIMIT, Columns, keep_rows, map_pieces
from scene.storage.files import Manifest, check_output

log = logging.getLogger(__name__)

_OPAQUE_LOGIT = 20.0


class Format(NamedTuple):
    read: Callable[[Path], RawGaussians]
    write: Callable[..., None] | None  # takes the path, finite Gaussians on the CPU, and `options`
    options: tuple[str, ...] = ()  # the keywords of `save_splats` that it heeds
    is_antialiased: Callable[[Path], bool] | None = None  # None if it has no such mark
    parts_of: Callable[[Path], list[Path]] | None = None  # the other files that an index names
    part_patterns: tuple[str, ...] = ()  # the names that `write` may use beside the index


def _read_either_ply(path: Path) -> RawGaussians:
    """Read a plain or a compressed PLY by its content: compressed ones often end in .ply."""
    elements = ply_elements.read_elements(path)
    if compressed_ply.is_compressed(elements):
        return compressed_ply.decode_compressed_ply(path, elements)
    del elements
    return ply.read_gaussians(path)


_SOG_OPTIONS = ("antialiased", "device")

# A row for each of `ENDINGS`.
FORMATS = {
    ".compressed.ply": Format(
        _read_either_ply, compressed_ply.write_compressed_ply, ("antialiased",), ply.is_antialiased
    ),
    ".ply": Format(_read_either_ply, ply.write_gaussians, ("antialiased",), ply.is_antialiased),
    ".splat": Format(splat.read_splat, splat.write_splat),
    ".spz": Format(spz.read_spz, spz.write_spz, ("antialiased", "sh_bits"), spz.is_antialiased),
    ".sog": Format(sog.read_sog, sog.write_sog, _SOG_OPTIONS, sog.is_antialiased),
    ".glb": Format(gltf.read_glb, gltf.write_glb, ("antialiased",), gltf.is_antialiased),
    ".html": Format(page.read_page, None, (), page.is_antialiased),  # `write_page` adds a viewer
    sog.INDEX_NAME: Format(
        sog.read_sog, sog.write_sog, _SOG_OPTIONS, sog.is_antialiased, sog.parts_of, sog.PART_NAMES
    ),
    streamed_sog.INDEX_NAME: Format(
        streamed_sog.read_streamed_sog,
        streamed_sog.write_streamed_sog,
        _SOG_OPTIONS,
        sog.is_antialiased,
        streamed_sog.parts_of,
        streamed_sog.PART_PATTERNS,
    ),
}


def files_of(path: Path) -> list[Path]:
    """Return a splat file, and the other files that belong to it."""
    parts_of = FORMATS[format_of(path)].parts_of
    return [path, *(parts_of(path) if parts_of else [])]


def size_of(path: Path) -> int:
    """Return the bytes of a splat file, with all its parts."""
    return sum(file.stat().st_size for file in files_of(path))


def check_splats_output(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Raise unless the splat file that the user named may be written, with all its parts."""
    patterns, inputs = FORMATS[format_of(path)].part_patterns, list(inputs)
    check_output(path, overwrite, inputs)
    if parts := [part for pattern in patterns for part in path.parent.glob(pattern)]:
        Manifest(path.parent).check(*parts, advice="Name a new folder")
        for part in parts:
            check_output(part, True, inputs)


def load_splats(path: str | Path, ending: str | None = None) -> RawGaussians:
    """Read Gaussians to the CPU, in a PLY's axes. Rows with NaNs are dropped, with a warning.

    `ending` names the format of a file whose own name does not.
    """
    path, ending = Path(path), ending or format_of(path)
    try:
        # A damaged file may hold any bits; what they decode to is dealt with below.
        with np.errstate(all="ignore"):
            raw = FORMATS[ending].read(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None
    # Other programs write full opacity and flat Gaussians as infinities.
    raw.opacity.nan_to_num_(nan=np.nan, posinf=_OPAQUE_LOGIT, neginf=-_OPAQUE_LOGIT)
    raw.scaling.nan_to_num_(nan=np.nan, posinf=np.inf, neginf=-LOG_SCALE_LIMIT)
    finite = _finite_rows(raw)
    if not finite.all():
        log.warning(f"{path}: dropped {np.sum(~finite):,} Gaussians with NaN or infinite values.")
    return keep_rows(raw, finite)


def save_splats(
    path: str | Path,
    raw: RawGaussians,
    *,
    antialiased: bool = False,
    sh_bits: int = 8,
    device: torch.device = sog.CPU,
) -> None:
    """Write the format that `path` names. Only .ply, .spz and .glb keep the rows' order.

    SOG's k-means runs on `device`.
    """
    ending = format_of(path)
    if not (write := FORMATS[ending].write):
        raise UserError(f"{path} needs a viewer: write it with splatwright.finishing's write_page.")
    if ending != ".ply":  # which is checked and written piece by piece, from any device
        raw = raw.map(lambda values: values.detach().float().cpu())
        if broken := np.sum(~_finite_rows(raw)):
            raise UserError(f"{path} was not written: {broken:,} Gaussians are NaN or infinite.")
    given = {"antialiased": antialiased, "sh_bits": sh_bits, "device": device}
    write(Path(path), raw, **{key: given[key] for key in FORMATS[ending].options})


def is_antialiased(path: str | Path) -> bool:
    """Whether a readable file says that it was trained with antialiasing."""
    is_marked = FORMATS[format_of(path)].is_antialiased
    return bool(is_marked and is_marked(Path(path)))


def _finite_rows(raw: RawGaussians) -> np.ndarray:
    columns, finite = Columns.of(raw), np.ones(len(raw.xyz), bool)

    def check(rows: slice) -> None:
        for values in map(np.isfinite, columns.take(rows)):
            if not values.all():
                finite[rows] &= values.reshape(len(values), -1).all(axis=1)

    list(map_pieces(check, len(finite)))
    return finite
