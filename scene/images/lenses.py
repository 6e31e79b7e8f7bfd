"""Camera models, mostly COLMAP's, and resampling a photo from any of them into a pinhole view."""

import functools
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from scene.errors import UserError
from scene.limits import MAX_MAGNITUDE, check_size
from scene.view import Face, Lens, Size

Pair = tuple[np.ndarray, np.ndarray]
PANORAMA = "EQUIRECTANGULAR"
_BAND_PIXELS = 1 << 16


def _series(r2: np.ndarray, terms: Sequence[float]) -> np.ndarray:
    """1 + k1 r^2 + k2 r^4 + ..."""
    return np.asarray(np.polyval([*reversed(terms), 1.0], r2))


def _radial(x: np.ndarray, y: np.ndarray, *terms: float) -> Pair:
    factor = _series(x * x + y * y, terms)
    return x * factor, y * factor


def _opencv(x: np.ndarray, y: np.ndarray, *terms: float) -> Pair:
    k1, k2, p1, p2, *higher = terms
    r2 = x * x + y * y
    factor = _series(r2, [k1, k2, *higher[:1]]) / _series(r2, higher[1:])
    return (
        x * factor + 2 * p1 * x * y + p2 * (r2 + 2 * x * x),
        y * factor + 2 * p2 * x * y + p1 * (r2 + 2 * y * y),
    )


def _thin_prism(x: np.ndarray, y: np.ndarray, *terms: float) -> Pair:
    k1, k2, p1, p2, k3, k4, sx, sy = terms
    r2 = x * x + y * y
    radial_x, radial_y = _radial(x, y, k1, k2, k3, k4)
    shifted_x, shifted_y = _opencv(x, y, 0, 0, p1, p2)
    return radial_x + shifted_x - x + sx * r2, radial_y + shifted_y - y + sy * r2


def _rad_tan_thin_prism(x: np.ndarray, y: np.ndarray, *terms: float) -> Pair:
    *radial, p0, p1, s0, s1, s2, s3 = terms
    x, y = _radial(x, y, *radial)
    r2 = x * x + y * y
    x, y = _opencv(x, y, 0, 0, p1, p0)
    return x + r2 * (s0 + s1 * r2), y + r2 * (s2 + s3 * r2)


def _field_of_view(x: np.ndarray, y: np.ndarray, omega: float) -> Pair:
    radius = np.maximum(np.hypot(x, y), 1e-12)
    factor = np.arctan(2 * radius * np.tan(omega / 2)) / (radius * omega)
    return x * factor, y * factor


def _division(x: np.ndarray, y: np.ndarray, k: float) -> Pair:
    factor = 2 / (1 + np.sqrt(1 - 4 * k * (x * x + y * y)))
    return x * factor, y * factor


def _unified(x: np.ndarray, y: np.ndarray, z: np.ndarray, alpha: float, beta: float) -> Pair:
    divisor = alpha * np.sqrt(beta * (x * x + y * y) + z * z) + (1 - alpha) * z
    return x / divisor, y / divisor


def _brown(x: np.ndarray, y: np.ndarray, *terms: float) -> Pair:
    skew, p1, p2, p3, p4, *radial = terms
    growth = _series(x * x + y * y, (p3, p4))
    shifted_x, shifted_y = _opencv(x, y, 0, 0, p1, p2)
    radial_x, radial_y = _radial(x, y, *radial)
    x, y = radial_x + growth * (shifted_x - x), radial_y + growth * (shifted_y - y)
    return x + skew * y, y


def _brown_equisolid(x: np.ndarray, y: np.ndarray, *terms: float) -> Pair:
    factor = np.sinc(np.hypot(x, y) / (2 * np.pi))  # takes the angle a to 2 sin(a / 2)
    return _brown(x * factor, y * factor, *terms)


class Model(NamedTuple):
    focals: int  # parameters: one or two focal lengths, the principal point, then the terms
    terms: int
    # Of points on the plane z = 1. A fisheye's lie as far out as their angle from the axis.
    distort: Callable[..., Pair]


# In the order of their ids in binary files.
MODELS = {
    "SIMPLE_PINHOLE": Model(1, 0, _radial),
    "PINHOLE": Model(2, 0, _radial),
    "SIMPLE_RADIAL": Model(1, 1, _radial),
    "RADIAL": Model(1, 2, _radial),
    "OPENCV": Model(2, 4, _opencv),
    "OPENCV_FISHEYE": Model(2, 4, _radial),
    "FULL_OPENCV": Model(2, 8, _opencv),
    "FOV": Model(2, 1, _field_of_view),
    "SIMPLE_RADIAL_FISHEYE": Model(1, 1, _radial),
    "RADIAL_FISHEYE": Model(1, 2, _radial),
    "THIN_PRISM_FISHEYE": Model(2, 8, _thin_prism),
    "RAD_TAN_THIN_PRISM_FISHEYE": Model(2, 12, _rad_tan_thin_prism),
    "SIMPLE_DIVISION": Model(1, 1, _division),
    "DIVISION": Model(2, 1, _division),
    "SIMPLE_FISHEYE": Model(1, 0, _radial),
    "FISHEYE": Model(2, 0, _radial),
    "EUCM": Model(2, 2, _unified),
    PANORAMA: Model(0, 0, _radial),  # its two parameters repeat the size
}
# Lenses of other programs that COLMAP's models cannot express. `brown_lens` makes them.
_DISTORTIONS: dict[str, Callable[..., Pair]] = {
    **{name: model.distort for name, model in MODELS.items()},
    "BROWN": _brown,
    "BROWN_FISHEYE": _brown,
    "BROWN_EQUISOLID_FISHEYE": _brown_equisolid,
}


def parameter_count(where: object, model: str) -> int:
    if model not in MODELS:
        raise UserError(
            f"{where} has the unknown model {model[:40]}. Undistort the photos with the program "
            f"that made it (`colmap image_undistorter`), or use one of {', '.join(MODELS)}."
        )
    return MODELS[model].focals + 2 + MODELS[model].terms


def model_name(word: str) -> str:
    """A camera model's name in capitals, however it was typed."""
    return unicodedata.normalize("NFKC", word).strip().upper()


def checked_lens(
    where: object, model: str, width: int, height: int, parameters: Sequence[float]
) -> Lens:
    """A lens from COLMAP's parameters. One that bends nothing becomes a PINHOLE."""
    expected = parameter_count(where, model)
    if len(parameters) != expected:
        raise UserError(f"{where}: {model} has {expected} parameters, found {len(parameters)}.")
    check_size(where, width, height)
    _check_parameters(where, parameters)
    if model == PANORAMA:
        focals = width / (2 * np.pi), height / np.pi
        return Lens(width, height, *focals, width / 2, height / 2, model)
    count = MODELS[model].focals
    fx, fy, (cx, cy, *terms) = parameters[0], parameters[count - 1], parameters[count:]
    if min(fx, fy) < 1e-6:
        raise UserError(f"{where} has the focal length {min(fx, fy):g}; it must be positive.")
    if not any(terms) and "FISHEYE" not in model:
        model, terms = "PINHOLE", []
    return Lens(width, height, fx, fy, cx, cy, model, tuple(terms))


def brown_lens(
    where: object,
    size: Size,
    focals: tuple[float, float],
    centre: tuple[float, float],
    radial: Sequence[float] = (),
    tangential: Sequence[float] = (),
    skew: float = 0.0,
    model: str = "BROWN",
) -> Lens:
    """A lens whose `radial` terms multiply r^2, r^4 and so on, however many there are.

    `tangential` is OpenCV's p1 and p2, then Brown's p3 and p4. `skew` is in pixels.
    """
    pinhole = checked_lens(where, "PINHOLE", *size, [*focals, *centre])
    terms = (skew / pinhole.fx, *(*tangential, 0.0, 0.0, 0.0, 0.0)[:4], *radial)
    _check_parameters(where, terms)
    bends = any(terms) or "FISHEYE" in model
    return replace(pinhole, model=model, terms=terms) if bends else pinhole


def _check_parameters(where: object, parameters: Sequence[float]) -> None:
    if not all(abs(value) <= MAX_MAGNITUDE for value in parameters):
        raise UserError(f"{where} has a parameter that is not finite or is far too large.")


def project(lens: Lens, x: np.ndarray, y: np.ndarray, z: np.ndarray) -> Pair:
    """The pixel positions of rays in the camera's frame; NaN where the model has none."""
    with np.errstate(all="ignore"):
        if lens.model == PANORAMA:
            x, y = np.arctan2(x, z), np.arctan2(y, np.hypot(x, z))
        elif lens.model == "EUCM":
            x, y = _unified(x, y, z, *lens.terms)
        else:
            if "FISHEYE" in lens.model:
                radius = np.maximum(np.hypot(x, y), 1e-12)
                z = radius / np.arctan2(radius, z)
            x, y = _DISTORTIONS[lens.model](x / z, y / z, *lens.terms)
        return lens.fx * x + lens.cx, lens.fy * y + lens.cy


def locate_rays(lens: Lens, rays: Sequence[np.ndarray], circle: float) -> Pair:
    """Where rays (x, y, z) lie on the photo ([..., 2], from -1 to 1), and whether they do.

    `circle` is the radius that the lens lights, as a share of the photo's longer side.
    """
    u, v = project(lens, *rays)
    places = 2 * np.stack([u, v], axis=-1) / lens.size - 1
    seen = (np.abs(places) <= 1).all(axis=-1)
    if lens.model != PANORAMA:
        seen &= np.arctan2(np.hypot(rays[0], rays[1]), rays[2]) <= _widest_angle(lens)
    if circle < np.inf:
        seen &= np.hypot(u - lens.cx, v - lens.cy) <= circle * max(lens.size)
    return places, seen


@dataclass(frozen=True)
class Warp:
    """Resamples a photo taken with the lens `source` into the pinhole `target`."""

    source: Lens
    target: Lens
    face: Face | None = None  # if the target is turned from the photo's axis

    def locate(self, columns: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where target pixels lie on the photo ([..., 2], from -1 to 1), and whether they do."""
        target, source = self.target, self.source
        x, y = (columns + 0.5 - target.cx) / target.fx, (rows + 0.5 - target.cy) / target.fy
        axes = self.face.axes if self.face else np.eye(3)
        rays = [x * a + y * b + c for a, b, c in zip(*axes, strict=True)]
        places, seen = locate_rays(source, rays, self.face.circle if self.face else np.inf)
        return np.where(seen[..., None], places, np.nan_to_num(places).clip(-1, 1)), seen

    def sample(self, plane: np.ndarray, mode: Literal["bicubic", "nearest"]) -> np.ndarray:
        """One plane of the photo as the target sees it, in float32."""
        import torch
        from torch.nn.functional import grid_sample

        values = torch.from_numpy(plane.astype(np.float32))[None, None]
        grid = torch.from_numpy(_maps(self)[0])[None]
        return grid_sample(values, grid, mode, "border", align_corners=False)[0, 0].numpy()

    @property
    def seen(self) -> np.ndarray:
        """[H, W] bool: the target pixels that the photo covers."""
        return _maps(self)[1]

    @property
    def leaves_gaps(self) -> bool:
        return _leaves_gaps(self)


@functools.lru_cache(maxsize=1024)
def _widest_angle(lens: Lens) -> float:
    """The angle from the axis at which a lens model folds back and would show the picture again."""
    angles = np.linspace(0, np.pi, 1441)
    sideways = np.sin(angles) * 0.5**0.5
    u, v = project(lens, sideways, sideways, np.cos(angles))
    with np.errstate(invalid="ignore", over="ignore"):
        folds = np.flatnonzero(~(np.diff(u / lens.fx + v / lens.fy) > 0))
    return float(angles[folds[0]]) if len(folds) else np.pi


@functools.lru_cache(maxsize=1024)
def _leaves_gaps(warp: Warp) -> bool:
    """Whether the photo misses part of the target. Gaps begin at the border, so look there."""
    along, ends = np.tile(np.linspace(0, 1, 65), 2), np.repeat([0.0, 1.0], 65)
    columns = np.concatenate([along, ends]) * (warp.target.width - 1)
    rows = np.concatenate([ends, along]) * (warp.target.height - 1)
    return not warp.locate(columns, rows)[1].all()


@functools.lru_cache(maxsize=6)  # the faces of a cube
def _maps(warp: Warp) -> tuple[np.ndarray, np.ndarray]:
    width, height = warp.target.size
    places, seen = np.empty((height, width, 2), np.float32), np.empty((height, width), bool)
    step = _BAND_PIXELS // width + 1
    for start in range(0, height, step):
        band = slice(start, start + step)
        places[band], seen[band] = warp.locate(np.arange(width), np.arange(height)[band, None])
    return places, seen
