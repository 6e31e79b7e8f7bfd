"""Picks sharp, evenly spread frames from videos, and writes them upright and in sRGB."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, groupby, islice
from pathlib import Path

import av
import numpy as np
import torch
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import Interpolation
from av.video.stream import VideoStream
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from scene.errors import UserError
from scene.storage.system import in_threads
from splatwright.capture.panoramas import (
    FACES_ACROSS,
    JUDGED,
    WHOLE,
    look_spherical,
    may_be_panorama,
)
from splatwright.capture.photo_input import PreparedPhoto, fitted_size, save_image
from splatwright.viewer.video import open_video

log = logging.getLogger(__name__)

_CHOICE = 3  # each pick is the best of at least this many frames,
_FEW_FRAMES = 60  # unless that leaves fewer than this
_JUDGED_SIZE = 960
_MOST_WORKERS = 16  # each holds a few frames
_BLURRED = 0.3  # of the sharpness of both neighbouring picks
_STANDING_STILL = 1.0  # mean change of a thumbnail, in grey levels
_BT709, _UNTAGGED, _BT601, _BT2020 = 1, 2, 6, 9  # as ITU-T H.273 numbers them
_EQUIRECTANGULAR, _SIDE_BY_SIDE, _TOP_AND_BOTTOM = 0, 1, 2  # as FFmpeg numbers them
_OTHER_PROJECTIONS = {1: "a cube map", 2: "a part of a panorama", 3: "a 180° video"}
# Without these, FFmpeg's conversion to RGB darkens by about two levels.
_EXACT = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT

PQ, HLG = 16, 18  # transfer characteristics, as ITU-T H.273 numbers them
_WHITE_NITS = 203  # the level of white paper in HDR footage
_HLG_PEAK_NITS = 1000
_KNEE = 0.5  # light up to this share of white is left as it is
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_SRGB = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_CPU = torch.device("cpu")
_BAND_PIXELS = 1 << 16, 1 << 21  # that are tone-mapped at once on a CPU, and on a GPU
_LEVELS = np.linspace(0, 1, 65536, dtype=np.float32)


@dataclass(frozen=True)
class _Candidate:
    index: int
    frame: av.VideoFrame
    grey: np.ndarray
    thumbnail: np.ndarray
    sharpness: float


def pick_count(frames: int, most: int) -> int:
    return min(most, max(frames // _CHOICE, min(frames, _FEW_FRAMES)))


def extract_frames(
    videos: Sequence[Path],
    target: Path,
    most: int,
    max_size: int | None,
    threads: int,
    are_panoramas: bool | None = None,
    device: torch.device = _CPU,
) -> list[PreparedPhoto]:
    """Write at most `most` frames into `target`, shared among the videos by their lengths."""
    stamps = list(map(_time_stamps, videos))
    lengths = [max(1, len(each)) for each in stamps]
    wanted = pick_count(sum(lengths), most)
    target.mkdir(parents=True, exist_ok=True)
    photos: list[PreparedPhoto] = []
    for number, (video, times, length) in enumerate(zip(videos, stamps, lengths, strict=True), 1):
        picks = max(1, wanted * length // sum(lengths))
        is_panorama = are_panoramas is not False and (_is_panorama(video) or bool(are_panoramas))
        with _opened(video) as (container, stream):
            decoder = stream.codec_context
            decoder.thread_type, decoder.thread_count = "AUTO", min(threads, 16)
            frames = _deinterlaced(_decoded(video, container, stream, times, picks))
            pixel_aspect = float(stream.sample_aspect_ratio or 1)
            write = partial(_write, number, pixel_aspect, max_size, is_panorama, device, target)
            workers = min(threads, _MOST_WORKERS)
            candidates = in_threads(_judged, frames, workers)
            kept = list(in_threads(write, _moving(_sharpest(candidates, length, picks)), workers))
        for index, (photo, sharpness) in enumerate(kept):
            around = [other for p, other in kept[max(0, index - 1) : index + 2] if p is not photo]
            if sharpness < _BLURRED * min(around, default=0):
                (target / photo.name).unlink()
            else:
                photos.append(photo)
    log.info(f"Picked {len(photos)} sharp frames of {sum(lengths)}.")
    return photos


def _write(
    number: int,
    pixel_aspect: float,
    max_size: int | None,
    is_panorama: bool,
    device: torch.device,
    target: Path,
    pick: _Candidate,
) -> tuple[PreparedPhoto, float]:
    """Save a frame of video `number`, and return it with its sharpness."""
    if is_panorama:
        image = _one_eye(pick.frame, _upright(pick.frame, pixel_aspect, None, device))
        size = fitted_size(*image.size, max_size and max_size * FACES_ACROSS)
        image = image.resize(size, Image.Resampling.LANCZOS)
    else:
        image = _upright(pick.frame, pixel_aspect, max_size, device)
    name, sphere = f"{number:02d}_{pick.index:06d}.jpg", WHOLE if is_panorama else None
    photo = PreparedPhoto(name, (number, image.size), sphere=sphere)
    save_image(image, target / photo.name)
    return photo, pick.sharpness


def _is_panorama(video: Path) -> bool:
    """Whether the video is equirectangular, by its tags or else by the look of a few frames."""
    with _opened(video) as (container, stream):
        pixel_aspect = float(stream.sample_aspect_ratio or 1)

        def frames() -> Iterator[av.VideoFrame]:
            for part in range(JUDGED if container.duration else 1):
                with suppress(av.FFmpegError):
                    if part:
                        start, length = container.start_time or 0, container.duration or 0
                        container.seek(start + length * part // JUDGED)
                    yield from islice(container.decode(stream), 1)

        if not (first := next(some := frames(), None)):
            return False
        if (projection := _tag(first, "SPHERICAL")) in _OTHER_PROJECTIONS:
            raise UserError(
                f"{video} is {_OTHER_PROJECTIONS[projection]}. Of spherical videos, only whole "
                "equirectangular ones are read: export it as one."
            )
        if projection == _EQUIRECTANGULAR:
            return True
        pictures = (Image.fromarray(_judged(frame).grey) for frame in chain([first], some))
        size = round(first.width * pixel_aspect), first.height
        return may_be_panorama(size) and look_spherical(pictures, video)


def _tag(frame: av.VideoFrame, name: str) -> int | None:
    """The first number of a kind of the frame's side data."""
    # Not frame.side_data, whose reference cycle keeps the frame in memory.
    data = SideDataContainer(frame).get(name)  # type: ignore[call-arg]
    return int(np.frombuffer(bytes(data), np.int32, 1)[0]) if data else None


def _one_eye(frame: av.VideoFrame, image: Image.Image) -> Image.Image:
    layout = _tag(frame, "STEREO3D")
    across, down = (2 if layout == each else 1 for each in (_SIDE_BY_SIDE, _TOP_AND_BOTTOM))
    return image.crop((0, 0, image.width // across, image.height // down))


@contextmanager
def _opened(video: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    try:
        with open_video(video) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, VideoStream) or stream.codec_context is None:
                raise UserError(f"{video} holds no video that can be decoded.")
            yield container, stream
    except av.FFmpegError as error:
        raise UserError(f"{video} is not a readable video: {error.strerror}.") from error


def _time_stamps(video: Path) -> list[int | None]:
    """One for each frame, since many containers do not state their number."""
    with _opened(video) as (container, stream):
        return [packet.pts for packet in container.demux(stream) if packet.size]


def _decoded(
    video: Path,
    container: InputContainer,
    stream: VideoStream,
    stamps: list[int | None],
    picks: int,
) -> Iterator[av.VideoFrame]:
    """The frames, each with its index as its time stamp.

    With many to pick from, those that no other frame builds on are skipped, which often halves the
    work. The first of each stretch never is.
    """
    known = sorted({stamp for stamp in stamps if stamp is not None})
    indices, length = {stamp: index for index, stamp in enumerate(known)}, len(stamps)
    may_skip, count, damaged = len(known) == length >= 2 * _CHOICE * picks, 0, 0
    with tqdm(desc=video.name, total=length, unit="frame") as bar:
        for packet in container.demux(stream):
            is_spare = may_skip and indices.get(packet.pts or 0, 0) * picks % length >= picks
            stream.codec_context.skip_frame = "NONREF" if is_spare else "DEFAULT"
            try:
                frames = stream.decode(packet)
            except av.InvalidDataError:
                damaged, frames = damaged + 1, []
            for frame in (frame for frame in frames if not frame.is_corrupt):
                index = max(count, indices.get(frame.pts or 0, 0)) if may_skip else count
                frame.pts, count = index, index + 1
                yield frame
            bar.update(packet.size > 0)
    if damaged:
        log.warning(f"leaving out {damaged} damaged frames of {video}.")


def _deinterlaced(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Keep the first field of each interlaced frame, and fill in its missing rows."""
    for (interlaced, width, height, layout), run in groupby(
        frames, lambda frame: (frame.interlaced_frame, frame.width, frame.height, frame.format.name)
    ):
        if not interlaced:
            yield from run
            continue
        graph = av.filter.Graph()
        source = graph.add("buffer", f"video_size={width}x{height}:pix_fmt={layout}:time_base=1/30")
        graph.link_nodes(source, graph.add("bwdif", "send_frame"), graph.add("buffersink"))
        graph.configure()
        for frame in chain(run, [None]):
            graph.vpush(frame)
            with suppress(av.BlockingIOError, av.EOFError):
                while True:
                    whole = graph.vpull()
                    whole.pts = (whole.pts or 0) // 2  # The filter counts fields.
                    yield whole


def _judged(frame: av.VideoFrame) -> _Candidate:
    """A frame with its sharpness, which is the variance of its Laplacian."""
    width, height = fitted_size(frame.width, frame.height, _JUDGED_SIZE)
    grey = frame.reformat(width, height, "gray", interpolation="AREA", threads=1).to_ndarray()
    g = grey.astype(np.float32)
    edges = g[:-2, 1:-1] + g[2:, 1:-1] + g[1:-1, :-2] + g[1:-1, 2:] - 4 * g[1:-1, 1:-1]
    thumbnail = np.asarray(Image.fromarray(grey).resize((32, 32), reducing_gap=4), float)
    return _Candidate(frame.pts or 0, frame, grey, thumbnail, float(edges.var()))


def _best_of_each(
    candidates: Iterator[_Candidate], group: Callable[[_Candidate], int]
) -> Iterator[_Candidate]:
    for _, members in groupby(candidates, group):
        yield max(members, key=lambda candidate: candidate.sharpness)


def _sharpest(candidates: Iterator[_Candidate], length: int, picks: int) -> Iterator[_Candidate]:
    """The best frame of each of `picks` equal stretches."""
    return _best_of_each(candidates, lambda candidate: candidate.index * picks // length)


def _moving(picks: Iterator[_Candidate]) -> Iterator[_Candidate]:
    """The best pick of each standstill, since repeats give no baseline and only cost time."""
    last, moves = np.full((32, 32), np.inf), 0

    def moves_until(pick: _Candidate) -> int:
        nonlocal last, moves
        if np.abs(pick.thumbnail - last).mean() >= _STANDING_STILL:
            last, moves = pick.thumbnail, moves + 1
        return moves

    return _best_of_each(picks, moves_until)


def _upright(
    frame: av.VideoFrame, pixel_aspect: float, max_size: int | None, device: torch.device
) -> Image.Image:
    width, height = fitted_size(round(frame.width * pixel_aspect), frame.height, max_size)
    is_hdr = frame.color_trc in (PQ, HLG)
    if frame.colorspace == _UNTAGGED:  # Players go by the size.
        is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
        is_wide = is_hdr or frame.color_primaries == _BT2020
        frame.colorspace = _BT2020 if is_wide else _BT709 if is_hd else _BT601
    is_scaled = (width, height) != (frame.width, frame.height)
    how = _EXACT | (Interpolation.LANCZOS if is_scaled else Interpolation.BILINEAR)
    layout = "rgb48le" if is_hdr else "rgba"
    pixels: np.ndarray = frame.reformat(
        width, height, layout, interpolation=how, threads=1
    ).to_ndarray()
    if is_hdr:
        pixels = tone_map(pixels, frame.color_trc, device)
    elif frame.color_primaries == _BT2020:
        pixels = _narrow_gamut(pixels[..., :3])
    if pixels.shape[2] == 3:
        pixels = np.pad(pixels, ((0, 0), (0, 0), (0, 1)))
    # Pillow shares four channels. Three it would copy under Python's lock, stalling the decoder.
    image = Image.frombuffer(
        "RGBX", (width, height), np.ascontiguousarray(pixels), "raw", "RGBX", 0, 1
    )
    if matrix := SideDataContainer(frame).get("DISPLAYMATRIX"):  # type: ignore[call-arg]
        # The stored (x, y) is shown at (ax + cy, bx + dy).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):
            image, a, d = image.transpose(Image.Transpose.TRANSPOSE), c, b
        image = ImageOps.mirror(image) if a < 0 else image
        image = ImageOps.flip(image) if d < 0 else image
    return image


@cache
def _curves(transfer: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """By 16-bit level: light in nits (PQ) or from 0 to 1 (HLG), and light's 8-bit value in sRGB."""
    if transfer == PQ:
        power = _LEVELS ** (1 / 78.84375)
        light = ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (16384 / 2610)
        light *= 10_000
    else:
        bright = (np.exp((_LEVELS - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(_LEVELS <= 0.5, _LEVELS**2 / 3, bright)
    srgb = np.where(_LEVELS <= 0.0031308, 12.92 * _LEVELS, 1.055 * _LEVELS ** (1 / 2.4) - 0.055)
    return torch.tensor(light, device=device), torch.tensor(255 * srgb + 0.5, device=device).byte()


def tone_map(signal: np.ndarray, transfer: int, device: torch.device = _CPU) -> np.ndarray:
    """Turn HDR (BT.2100, uint16 [H, W, 3]) into uint8 sRGB, by one curve so that frames agree."""
    (linear, srgb), shown = _curves(transfer, device), np.empty(signal.shape, np.uint8)
    luminance, gamut = map(linear.new_tensor, (_BT2020_LUMINANCE, _BT2020_TO_SRGB / _WHITE_NITS))
    step = _BAND_PIXELS[linear.is_cuda] // signal.shape[1] + 1
    for source, target in zip(*(torch.from_numpy(a).split(step) for a in (signal, shown))):
        levels = source.to(device).flatten(0, 1).T.int()
        nits = linear.index_select(0, levels.flatten()).view(3, -1)
        if transfer == HLG:
            nits *= _HLG_PEAK_NITS * ((luminance @ nits).log() * 0.2).exp()
        light = (gamut @ nits).clamp_min_(0)
        # Dimming all three channels alike keeps the hue of highlights.
        peak = light.amax(0).clamp_min_(_KNEE)
        light *= 65535 * (1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)) / peak
        target.view(-1, 3).copy_(srgb.index_select(0, light.int().flatten()).view(3, -1).T)
    return shown


def _narrow_gamut(pixels: np.ndarray) -> np.ndarray:
    """Convert uint8 RGB that is not HDR from BT.2020's primaries to those of sRGB."""
    light = (pixels / np.float32(255)) ** 2.4 @ _BT2020_TO_SRGB.T
    return (255 * light.clip(0, 1) ** (1 / 2.4) + 0.5).astype(np.uint8)
