"""Image files as arrays: photos, masks and depth maps, in every form that Pillow reads."""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from scene.errors import UserError, without_warnings
from scene.limits import check_size

# Not EPS and its like, for which Pillow would start another program.
_FORMATS = ["JPEG", "PNG", "BMP", "PPM", "GIF", "TIFF", "WEBP", "JPEG2000", "TGA", "AVIF"]
_END_MARKS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND"}
_TAIL_BYTES = 4096  # in which the mark usually lies
_ORIENTATION_TAG = 0x0112
_TURNS = {  # that make a photo upright, by its EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Header(NamedTuple):
    size: tuple[int, int]
    has_alpha: bool
    bits: int  # a channel
    stops: float | None  # log2(exposure time * ISO / f-number^2), if EXIF gives at least the time


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Open an image. Any failure while it is open becomes a `UserError` that names it."""
    try:
        # From a file object, since Pillow would keep a mapped file open for as long as its pixels.
        with open(path, "rb") as file, _identify(path, file) as image:
            if max(image.size) > 1 << 14:
                check_size(path, *image.size)
            if image.format == "TIFF" and image.width * image.height > (
                Image.MAX_IMAGE_PIXELS or 0
            ):
                # This plugin checks Pillow's limit again, unless the memory is already there.
                image.im = Image.new(image.mode, image._tile_size, None).im  # type: ignore[attr-defined]
            yield image
    except UserError:
        raise
    except UnidentifiedImageError:
        cause = "it is empty" if not path.stat().st_size else "it is damaged or of an unknown type"
        raise UserError(f"Cannot read the image {path}: {cause}.") from None
    except Exception as error:  # noqa: BLE001 - decoders raise many types on damaged files
        raise UserError(f"Cannot read the image {path}: {error or repr(error)}.") from None


def _identify(path: Path, file: BinaryIO) -> ImageFile.ImageFile:
    """`Image.open` without its pixel limit, which is process-wide and refuses real photos."""
    prefix = file.read(16)
    if path.suffix.lower() in (".heic", ".heif"):
        try:
            from pillow_heif import HeifImageFile
        except ImportError:
            raise UserError(f"Reading {path} needs `pip install pillow-heif`.") from None
        if prefix[4:8] == b"ftyp" and prefix[8:11] != b"avi":
            file.seek(0)
            return HeifImageFile(file)
    Image.preinit()
    for name in _FORMATS:
        if name not in Image.OPEN:
            Image.init()
        plugin, accepts = Image.OPEN[name]
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # "not of my type"
            if accepts is None or ((answer := accepts(prefix)) and not isinstance(answer, str)):
                file.seek(0)
                return plugin(file, "")
    raise UnidentifiedImageError


def read_header(path: Path) -> Header:
    """Read an image's header, and refuse a JPEG or PNG that was cut short."""
    with open_image(path) as image:
        size = image.size[::-1] if _applied_orientation(image) > 4 else image.size
        has_alpha, bits = image.has_transparency_data, 16 if _is_deep(image) else 8
        if (mark := _END_MARKS.get(image.format or "")) and image.fp:
            pixels_start = image.fp.tell()  # a thumbnail before it has an end mark of its own
            starts = max(image.fp.seek(0, os.SEEK_END) - _TAIL_BYTES, pixels_start), pixels_start
            if not any(_holds(image.fp, start, mark) for start in starts):
                image.load()
        return Header(size, has_alpha, bits, _stops(image))


def _holds(file: IO[bytes], start: int, mark: bytes) -> bool:
    file.seek(start)
    return mark in file.read()


def read_orientation(path: Path) -> int:
    """The EXIF orientation, from 1 to 8. Those above 4 swap width and height."""
    with open_image(path) as image:
        return _orientation(image)


def _stops(image: Image.Image) -> float | None:
    # To look for EXIF behind a PNG's pixels, Pillow would decode them.
    if image.format in ("PNG", "JPEG") and "exif" not in image.info:
        return None
    tags = ExifTags.Base
    try:
        with without_warnings():
            exif = image.getexif().get_ifd(ExifTags.IFD.Exif)
        iso = np.ravel(exif.get(tags.ISOSpeedRatings) or 100)[0]
        aperture = float(exif.get(tags.FNumber) or 1)
        stops = math.log2(float(exif[tags.ExposureTime]) * float(iso) / aperture**2)
    except Exception:  # noqa: BLE001 - absent or damaged tags raise many types, and are no fault
        return None
    return stops if math.isfinite(stops) else None


def _orientation(image: Image.Image) -> int:
    orientation = image.getexif().get(_ORIENTATION_TAG, 1)
    return int(orientation) if orientation in _TURNS else 1


def _applied_orientation(image: Image.Image) -> int:
    """The orientation that Pillow applies by itself as it loads, which it does only to a TIFF."""
    return _orientation(image) if image.format == "TIFF" else 1


def as_8_bit(image: Image.Image) -> Image.Image:
    """The image as RGB, or as RGBA if the image has any kind of transparency."""
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode[0] in "IF":  # Pillow would clip these to white
        values = np.asarray(image)
        grey = np.nan_to_num(values * np.float32(255 if image.mode == "F" else 1 / 257))
        planes = [grey.clip(0, 255).round().astype(np.uint8)] * 3
        if mode == "RGBA":
            planes.append((values != image.info["transparency"]) * np.uint8(255))
        return Image.fromarray(np.dstack(planes))
    return image if image.mode == mode else image.convert(mode)


def rgba_array(image: Image.Image, room: np.ndarray | None = None) -> np.ndarray:
    """[H, W, 4] uint8, in `room` if given. Unlike `np.array`, it lets other threads run."""
    pixels = np.ndarray((image.height, image.width, 4), np.uint8, room)
    shared = Image.frombuffer("RGBA", image.size, pixels, "raw", "RGBA", 0, 1)
    if isinstance(image, JpegImageFile) and image.tile and image.mode == "RGB":
        # It is yet to be decoded, and can be straight into the array, which halves the time.
        image.im, image.decodermaxblock = shared.im, 1 << 22
        image.load()
        pixels[..., 3] = 255
    else:
        shared.readonly = 0
        shared.paste(image)
    return pixels


def bands_of(image: Image.Image) -> list[np.ndarray]:
    """The bands [H, W] of an RGB or RGBA image. Unlike `split`, it lets other threads run."""
    pixels = np.empty((image.height, image.width, 4), np.uint8)
    shared = Image.frombuffer("RGBA", image.size, pixels, "raw", "RGBA", 0, 1)
    image.load()
    shared.im.paste(image.im, (0, 0, *image.size))  # `Image.paste` would first convert RGB
    return [pixels[..., band] for band in range(len(image.mode))]


def read_photo(path: Path, orientation: int = 1, least_side: int = 0) -> Image.Image:
    """The pixels as they are stored, then turned by `orientation` and not by the file's own.

    With `least_side`, a JPEG may come at a smaller size, whose longer side is still that long.
    """
    with open_image(path) as image:
        if least_side:
            image.draft(None, (max(1, least_side * image.width // max(image.size)), 1))
        applied = _applied_orientation(image)
        image.load()
        photo = as_8_bit(image)
    for turn in ({6: 8, 8: 6}.get(applied, applied), orientation):
        photo = photo.transpose(_TURNS[turn]) if turn in _TURNS else photo
    return photo


def read_mask(path: Path) -> np.ndarray:
    """True where the mask is white, or opaque. One with no bright value is a map of labels."""
    with open_image(path) as image:
        if image.mode in ("1", "L", "F") or image.mode[0] == "I":
            values = np.asarray(image)
        else:
            planes = np.asarray(as_8_bit(image))
            see_through = planes.shape[2] == 4 and planes[..., 3].min() < 255
            values = planes[..., 3] if see_through else planes[..., :3].max(axis=2)
    brightest = float(values.max())
    return np.asarray(values > (brightest / 2 if brightest >= 128 or image.mode == "F" else 0))


def is_coloured(path: Path) -> bool:
    """Whether an image's channels show different things. A map in blue alone does not count."""
    with open_image(path) as image:
        if image.mode[0] in "1IFL":
            return False
        rgb = np.asarray(image.convert("RGB"), np.int16)
    return bool(rgb[..., :2].any() and np.ptp(rgb, axis=2).mean() > 4)


def read_raw_depth(path: Path) -> np.ndarray:
    """The stored values as float32. Of several channels it takes blue, as the original does."""
    with open_image(path) as image:
        if image.mode[0] in "IFL":
            values = np.asarray(image, np.float32)
            return values[..., 0] if values.ndim == 3 else values
        deep = _is_deep(image)
        values = np.asarray(image.convert("RGB"), np.float32)[..., 2]
    if deep:
        values = 256 * values + _low_bytes(path)
    return values


def _is_deep(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", [])
    return image.mode[0] in "IF" or (image.format == "PNG" and ";16" in str(tiles[0].args))


def _low_bytes(path: Path) -> np.ndarray:
    """The low bytes of a 16-bit colour PNG. Pillow gives them if told the other byte order."""
    with open_image(path) as image:
        tiles = image.tile
        grey = tiles[0].args == "LA;16B"
        tiles[0] = tiles[0]._replace(
            args="RGBA" if grey else str(tiles[0].args).replace("16B", "16L")
        )
        return np.asarray(image)[..., 1 if grey else 2]
