"""Makes photos fit for COLMAP: upright, 8-bit sRGB, as JPEG or PNG, and with no private tags."""

import io
import logging
import math
import re
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from numbers import Real
from pathlib import Path

from PIL import ExifTags, Image, ImageChops, ImageCms, ImageFilter, ImageOps
from tqdm import tqdm

from scene.errors import UserError
from scene.images.decoding import as_8_bit, open_image, read_mask, read_orientation
from scene.storage.system import available_ram
from scene.view import FACE_MARK, is_reduction
from splatwright.capture.panoramas import FACES_ACROSS, WHOLE, Area, find_panoramas, fixed_below

log = logging.getLogger(__name__)

JPEG_QUALITY = 95
_LOSSLESS = (".png", ".tif", ".tiff")
_WIDEST_PADDED = 8192  # a panorama that shows only a part of the sphere
_SPHERE_MASK = 2048, 1024
_ORIENTATION = ExifTags.Base.Orientation
_JPEGS = ("JPEG", "MPO")
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")


@dataclass(frozen=True)
class PreparedPhoto:
    """A photo or video frame that has been written for the pose solver."""

    name: str
    lens: tuple[object, ...]  # photos with equal values share one calibration
    gps: tuple[float, float] | None = None  # latitude and longitude, in degrees
    taken: str = ""  # date and time, as EXIF writes them
    altitude: float | None = None  # metres, by GPS
    source: Path | None = None  # the user's file
    sphere: Area | None = None  # what it shows, if it is a panorama


def prepare_photos(
    photos: Sequence[Path],
    folder: Path,
    target: Path,
    max_size: int | None,
    threads: int,
    are_panoramas: bool | None = None,
) -> list[PreparedPhoto]:
    """Write the readable photos into `target`, and return them in the order of taking.

    Unless `are_panoramas` says, each photo's tags or look do.
    """
    for photo in photos:
        if photo.suffix.lower() in (".heic", ".heif") and not find_spec("pillow_heif"):
            raise UserError(f"{photo} needs a HEIC reader: pip install pillow-heif")
    names = _unique_names(photos, folder)
    spheres = {} if are_panoramas is False else find_panoramas(photos)

    def prepare(photo: Path, name: str) -> PreparedPhoto | None:
        path, sphere = target / name, spheres.get(photo, WHOLE if are_panoramas else None)
        largest = max_size and max_size * (FACES_ACROSS if sphere else 1)
        try:
            with open_image(photo) as stored:
                full, size = stored.size, fitted_size(*stored.size, largest)
                is_kept = size == full and sphere in (None, WHOLE) and _is_standard_jpeg(stored)
                is_kept &= path.suffix.lower() != ".png"
                # A file that is kept is only checked, which an eighth of its size does as well.
                draft = stored.draft(None, (1, 1) if is_kept else size)
                stored.decodermaxblock = 1 << 22  # Each block waits for Python's lock.
                stored.load()
                exif, box = stored.getexif(), draft[1] if draft else None
                if not draft:  # Loading has turned a TIFF upright.
                    full, size = stored.size, fitted_size(*stored.size, largest)
                image = None if is_kept else _standard(stored, size, box)
        except UserError as error:
            log.warning(f"{error} It is left out.")
            return None
        if image and sphere and sphere != WHOLE:
            height = min(image.width / sphere.width, largest or _WIDEST_PADDED, _WIDEST_PADDED) / 2
            image = sphere.placed(image, (2 * round(height), round(height)))
        path.parent.mkdir(parents=True, exist_ok=True)
        tags = _camera_tags(exif, resized=size != full)
        if image:
            save_image(image, path, tags)
        else:
            path.write_bytes(_bare_jpeg(photo.read_bytes(), tags.tobytes()))
        taken = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal, "")
        lens = image.size if image else full, *_lens(exif)
        return PreparedPhoto(name, lens, _gps(exif), str(taken), _altitude(exif), photo, sphere)

    with ThreadPoolExecutor(threads_for(photos, threads)) as pool:
        ready = tqdm(pool.map(prepare, photos, names), "Reading photos", len(names), unit="photo")
        return sorted(filter(None, ready), key=lambda photo: photo.taken)


def prepare_masks(
    photos: Sequence[PreparedPhoto], masks: Mapping[Path, Path], folder: Path, threads: int
) -> None:
    """Write the masks to `folder`/masks, turned and sized as their photos in `folder`/images.

    A panorama's may be smaller. It also hides a tripod, and what the photo does not cover.
    """
    rigs: dict[object, list[Path]] = {}
    for photo in photos:
        if photo.sphere == WHOLE:
            rigs.setdefault(photo.lens, []).append(folder / "images" / photo.name)
    fixed = {lens: mask for lens, paths in rigs.items() if (mask := fixed_below(paths))}
    if fixed:
        log.info("Masking what stays put below the panoramas, such as a tripod.")

    def prepare(photo: PreparedPhoto) -> None:
        mask = None
        if photo.source and photo.source in masks:
            with open_image(folder / "images" / photo.name) as ready:
                size = ready.size
            mask = _users_mask(masks[photo.source], photo.source, size)
        if photo.sphere and photo.sphere != WHOLE:
            mask = photo.sphere.placed(mask or Image.new("L", (1, 1), 255), _SPHERE_MASK)
            mask = mask.filter(ImageFilter.MinFilter(3))  # for its edge is rounded to pixels
        elif photo.sphere and (below := fixed.get(photo.lens)):
            mask = ImageChops.darker(mask, below.resize(mask.size)) if mask else below
        if mask:
            target = folder / "masks" / f"{photo.name}.png"
            target.parent.mkdir(parents=True, exist_ok=True)
            save_image(mask, target)

    with ThreadPoolExecutor(min(threads, 8)) as pool:
        list(pool.map(prepare, photos))


def _users_mask(path: Path, photo: Path, size: tuple[int, int]) -> Image.Image | None:
    """A photo's mask, turned as the prepared photo and of its size; None if it does not fit."""
    mask = Image.fromarray(read_mask(path)).convert("L")
    with open_image(photo) as stored:
        full = sorted(stored.size, reverse=size[0] > size[1])
    # A mask is drawn on the photo as it is shown, unless its own tag or its shape says not.
    orientation = read_orientation(path)
    if orientation == 1 and (mask.width - mask.height) * (size[0] - size[1]) < 0:
        orientation = read_orientation(photo)
    mask.getexif()[_ORIENTATION] = orientation
    mask = ImageOps.exif_transpose(mask)
    fits = is_reduction(*sorted((mask.size, (full[0], full[1]))))
    if not fits and mask.size != fitted_size(full[0], full[1], max(mask.size)):
        sizes = "{}x{}, but its photo is {}x{}".format(*mask.size, *full)
        log.warning(f"The mask {path} is {sizes}. It is not used.")
        return None
    return mask.resize(size, Image.Resampling.NEAREST)


def threads_for(photos: Sequence[Path], threads: int) -> int:
    """As many of the threads as can each hold a few copies of such a photo."""
    with suppress(UserError, IndexError), open_image(photos[len(photos) // 2]) as image:
        return max(1, min(threads, available_ram() // (64 * image.width * image.height)))
    return min(threads, 8)


def lens_of(prepared: Path) -> tuple[object, ...]:
    """`PreparedPhoto.lens` of a photo that was prepared earlier."""
    with open_image(prepared) as image:
        return image.size, *_lens(image.getexif())


def exposure_tags(exif: Image.Exif) -> Image.Exif:
    """Only the exposure's time, ISO and aperture, which training reads."""
    tags, details, kept = ExifTags.Base, exif.get_ifd(ExifTags.IFD.Exif), Image.Exif()
    values = {t: details.get(t) for t in (tags.ExposureTime, tags.ISOSpeedRatings, tags.FNumber)}
    values = {t: v[0] if isinstance(v, tuple) and v else v for t, v in values.items()}
    if sound := {t: v for t, v in values.items() if isinstance(v, Real) and 0 < float(v) < 1 << 16}:
        kept[ExifTags.IFD.Exif] = sound
    return kept


def save_image(image: Image.Image, path: Path, exif: Image.Exif | None = None) -> None:
    if image.mode == "RGBX" and path.suffix.lower() not in (".jpg", ".jpeg"):
        image = image.convert("RGB")
    image.info = {}
    image.save(path, quality=JPEG_QUALITY, subsampling=0, compress_level=1, exif=exif or b"")


def remove_metadata(path: Path) -> None:
    """Strip a file of all but its pixels and its exposure, without encoding a JPEG again."""
    with open_image(path) as stored:
        tags = exposure_tags(stored.getexif())
        exif = tags.tobytes() if tags else b""
        bare = _bare_jpeg(path.read_bytes(), exif) if stored.format in _JPEGS else stored.copy()
    path.unlink()  # The copy of a read-only photo is read-only.
    if isinstance(bare, bytes):
        path.write_bytes(bare)
    else:
        save_image(bare, path, tags)


def fitted_size(width: int, height: int, max_size: int | None) -> tuple[int, int]:
    scale = min(1, (max_size or math.inf) / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _has_alpha(photo: Path) -> bool:
    with suppress(UserError), open_image(photo) as image:
        return image.has_transparency_data
    return False


def _unique_names(photos: Sequence[Path], folder: Path) -> list[str]:
    """A distinct name for each photo, without white space, at which COLMAP's lists split."""
    names: dict[str, str] = {}
    for photo in photos:
        path, suffix = photo.relative_to(folder), photo.suffix
        if suffix.lower() != ".png" and _has_alpha(photo):
            suffix = ".png"
        elif suffix.lower() not in (".jpg", ".jpeg", ".png"):
            suffix = ".png" if suffix.lower() in _LOSSLESS else ".jpg"
        stem = re.sub(r"[\s\\\ud800-\udfff]|^#", "_", path.with_suffix("").as_posix())
        stem = FACE_MARK.sub(r"_\1", stem + suffix).removesuffix(suffix)
        if sys.platform == "win32":  # where COLMAP may read a name in the wrong code page
            stem = re.sub(r"[^ -~]", lambda letter: f"u{ord(letter[0]):04x}", stem)
        while (stem + suffix).casefold() in names:
            stem += "_"
        names[(stem + suffix).casefold()] = stem + suffix
    return list(names.values())


def _is_standard_jpeg(image: Image.Image) -> bool:
    if image.format not in _JPEGS or image.mode != "RGB":
        return False
    is_upright = image.getexif().get(_ORIENTATION, 1) == 1
    return is_upright and not _to_srgb(image.info.get("icc_profile"), "RGB")


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Phones save Display P3, which looks dull when it is read as sRGB."""
    with suppress(OSError, ImageCms.PyCMSError):
        space = ImageCms.ImageCmsProfile(io.BytesIO(profile)) if profile else None
        if space and "sRGB" not in ImageCms.getProfileDescription(space):
            srgb, shared = ImageCms.createProfile("sRGB"), ImageCms.Flags.NOCACHE  # by threads
            return ImageCms.buildTransform(space, srgb, mode, mode, flags=shared)
    return None


def _standard(
    image: Image.Image, size: tuple[int, int], box: tuple[int, int, float, float] | None
) -> Image.Image:
    """The image's `box` at `size`, then upright and in 8-bit sRGB(A)."""
    profile, orientation = image.info.get("icc_profile"), image.getexif().get(_ORIENTATION, 1)
    if image.mode != "RGB" or image.has_transparency_data:
        image = as_8_bit(image)
        if image.mode == "RGBA" and image.getchannel("A").getextrema()[0] == 255:
            image = image.convert("RGB")
    if size != image.size:
        image = image.resize(size, Image.Resampling.LANCZOS, box)
    if orientation != 1:
        image.getexif()[_ORIENTATION] = orientation
        image = ImageOps.exif_transpose(image)
    if transform := _to_srgb(profile, image.mode):
        image = transform.apply(image, None if image.readonly else image)
    return image


def _bare_jpeg(data: bytes, exif: bytes = b"") -> bytes:
    """A JPEG with only `exif` and the segments that decoding needs, and nothing after its end."""
    kept = [b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif] if exif else []
    marker = _JPEG_MARKER.search(data, 2)
    while marker and (kind := marker[0][1]) != 0xD9:
        length = int.from_bytes(data[marker.end() : marker.end() + 2])
        start, end = marker.start(), marker.end() + length
        marker = _JPEG_MARKER.search(data, end)
        if kind == 0xDA:  # A scan's pixels run on to the next marker.
            end = marker.start() if marker else len(data)
        if (kind, length) == (0xE0, 16):  # JFIF's header, without a thumbnail, comes first.
            kept.insert(0, data[start:end])
        elif kind < 0xE0 or (kind, length) == (0xEE, 14):  # Adobe's says how colour is coded.
            kept.append(data[start:end])
    return b"".join([b"\xff\xd8", *kept, b"\xff\xd9"])


def _lens(exif: Image.Exif) -> list[str]:
    tags, details = ExifTags.Base, exif.get_ifd(ExifTags.IFD.Exif)
    values = [exif.get(tags.Make), exif.get(tags.Model)]
    values += [details.get(tags.FocalLength), details.get(tags.FocalLengthIn35mmFilm)]
    return [str(value)[:99] for value in values]


def _camera_tags(exif: Image.Exif, resized: bool) -> Image.Exif:
    """The exposure, and the tags from which the focal length is first guessed."""
    tags, details, kept = ExifTags.Base, exif.get_ifd(ExifTags.IFD.Exif), Image.Exif()
    kept.update({t: exif[t][:99] for t in (tags.Make, tags.Model) if isinstance(exif.get(t), str)})
    wanted = [tags.FocalLength, tags.FocalLengthIn35mmFilm]
    if not resized:
        wanted += [tags.FocalPlaneXResolution, tags.FocalPlaneResolutionUnit]
    focal = {tag: details[tag] for tag in wanted if isinstance(details.get(tag), Real)}
    if numbers := focal | exposure_tags(exif).get(ExifTags.IFD.Exif, {}):
        kept[ExifTags.IFD.Exif] = numbers
    return kept


def _altitude(exif: Image.Exif) -> float | None:
    tags, gps = ExifTags.GPS, exif.get_ifd(ExifTags.IFD.GPSInfo)
    metres = gps.get(tags.GPSAltitude)
    if not isinstance(metres, Real) or not math.isfinite(metres):
        return None
    return -float(metres) if gps.get(tags.GPSAltitudeRef) in (1, b"\x01") else float(metres)


def _gps(exif: Image.Exif) -> tuple[float, float] | None:
    tags, gps = ExifTags.GPS, exif.get_ifd(ExifTags.IFD.GPSInfo)

    def degrees(value: int, hemisphere: int) -> float:
        size = sum(float(part) / 60**index for index, part in enumerate(gps[value]))
        return -size if gps.get(hemisphere) in ("S", "W") else size

    try:
        latitude = degrees(tags.GPSLatitude, tags.GPSLatitudeRef)
        longitude = degrees(tags.GPSLongitude, tags.GPSLongitudeRef)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
    # Cameras without a fix write zeros, or 0/0.
    return (latitude, longitude) if 0 < abs(latitude) + abs(longitude) <= 270 else None
