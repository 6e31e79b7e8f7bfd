from fractions import Fraction

import numpy as np
import pytest
from PIL import Image, ImageFilter

pytest.importorskip("av")

import av

from scene.errors import UserError
from splatwright.capture.video_input import HLG, PQ, extract_frames, pick_count, tone_map
from tests.support.clips import SRGB_TO_BT2020, write_clip

PATCHES = np.array([[[170, 60, 40], [40, 150, 70]], [[50, 70, 180], [120, 120, 120]]], np.uint8)


def blurred(pixels, radius):
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(radius)))


def noise(seed, blur=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (24, 32, 3), np.uint8)
    return blurred(pixels.repeat(2, 0).repeat(2, 1), blur)


def picked(videos, folder, most=300, max_size=None):
    return [shot.name for shot in extract_frames(videos, folder / "out", most, max_size, 1)]


@pytest.mark.parametrize(("frames", "picks"), [(20, 20), (100, 60), (600, 200), (9000, 300)])
def test_how_many_frames_are_picked(frames, picks):
    assert pick_count(frames, 300) == picks


def test_the_sharpest_frame_of_each_stretch_is_picked(tmp_path):
    sharp = [2, 5, 11, 12, 19]
    clip = write_clip(tmp_path / "a.mp4", [noise(i, 0 if i in sharp else 2) for i in range(20)])
    assert picked([clip], tmp_path, most=5) == [f"01_{index:06d}.jpg" for index in sharp]


def test_a_blurred_stretch_and_standing_still_give_no_frames(tmp_path):
    views = [noise(seed).repeat(4, 0).repeat(4, 1) // 2 + 64 for seed in range(4)]
    frames = [views[0], blurred(views[1], 6), blurred(views[2], 0.7), views[2], views[3]]
    names = picked([write_clip(tmp_path / "a.mkv", frames)], tmp_path)
    assert names == ["01_000000.jpg", "01_000003.jpg", "01_000004.jpg"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == names


def test_clips_share_the_frames_by_length(tmp_path):
    clips = [write_clip(tmp_path / f"{n}.mp4", map(noise, range(n))) for n in (20, 10)]
    assert [name[:2] for name in picked(clips, tmp_path, most=6)] == ["01"] * 4 + ["02"] * 2


@pytest.mark.parametrize(
    ("rotation", "transfer"), [(0, None), (-90, None), (180, None), (-90, "hlg"), (90, "pq")]
)
def test_frames_come_out_as_a_player_shows_them(tmp_path, rotation, transfer):
    shown = PATCHES.repeat(48, 0).repeat(32, 1)
    clip = write_clip(tmp_path / "a.mov", [shown], rotation, transfer)
    (name,) = picked([clip], tmp_path, max_size=48)
    result = np.asarray(Image.open(tmp_path / "out" / name), int)
    assert result.shape == (48, 32, 3)
    assert np.abs(result[12::24, 8::16] - PATCHES).max() <= 4


@pytest.mark.parametrize(("transfer", "white"), [(HLG, 0.75), (PQ, 0.58)])
def test_hdr_highlights_roll_off_above_white(transfer, white):
    ramp = np.linspace(0, 65535, 101).astype(np.uint16)[None, :, None].repeat(3, 2)
    grey = tone_map(ramp, transfer)[0, :, 1].astype(int)
    assert grey[0] == 0 and (np.diff(grey) >= 0).all()
    assert 220 <= grey[round(100 * white)] <= 230
    assert grey[-1] >= 248


@pytest.mark.parametrize("keep", [0, 0.5])
def test_an_empty_or_cut_video_is_named(tmp_path, keep):
    clip = write_clip(tmp_path / "cut.mp4", map(noise, range(5)))
    clip.write_bytes(clip.read_bytes()[: int(keep * clip.stat().st_size)])
    with pytest.raises(UserError, match=r"cut\.mp4 is not a readable video"):
        picked([clip], tmp_path)


def test_a_tag_that_is_not_utf_8(tmp_path):
    data = write_clip(tmp_path / "a.mp4", map(noise, range(4))).read_bytes()
    assert b"Cafe clip" in data
    (tmp_path / "a.mp4").write_bytes(data.replace(b"Cafe clip", "Café clip".encode("cp1252")))
    assert len(extract_frames([tmp_path / "a.mp4"], tmp_path / "out", 4, None, 1)) == 4


def first_frame(folder, pixels, weights=(0.299, 0.114), turn=(0,), x264="", **tags):
    """`pixels` through a clip whose YCbCr has those weights of red and blue, whatever its tags."""
    (red, blue), rgb = weights, pixels / 255
    luma = rgb @ [red, 1 - red - blue, blue]
    chroma = np.stack([(rgb[..., 2] - luma) / (1 - blue), (rgb[..., 0] - luma) / (1 - red)]) / 2
    black, white, swing = (0, 255, 255) if tags.get("color_range") == 2 else (16, 235, 224)
    planes = np.stack([black + (white - black) * luma, *(128 + swing * chroma)]).round()
    with av.open(str(folder / "a.mov"), "w") as container:
        options = {"crf": "4", "preset": "ultrafast", "x264-params": x264}
        stream = container.add_stream("libx264", rate=30, options=options)
        stream.set_display_rotation(turn[0], hflip="mirrored" in turn)
        context = stream.codec_context
        context.pix_fmt, context.height, context.width = "yuv444p", *luma.shape
        for name, value in tags.items():
            setattr(context, name, value)
        for _ in range(2):
            frame = av.VideoFrame.from_ndarray(planes.astype(np.uint8), "yuv444p")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return np.asarray(Image.open(folder / "out" / picked([folder / "a.mov"], folder)[0]), int)


@pytest.mark.parametrize("mirror", ["", "mirrored"])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_all_eight_orientations_with_wide_pixels(tmp_path, degrees, mirror):
    stored, wide = PATCHES.repeat(16, 0).repeat(16, 1), Fraction(2)
    result = first_frame(tmp_path, stored, turn=(degrees, mirror), sample_aspect_ratio=wide)
    shown = np.rot90(stored.repeat(2, 1), degrees // 90)[:, :: -1 if mirror else 1]
    assert result.shape == shown.shape and np.abs(result - shown)[8::16, 8::16].max() <= 3


@pytest.mark.parametrize(
    ("size", "weights", "tags"),
    [
        ((1280, 720), (0.2126, 0.0722), {}),
        ((720, 1280), (0.2126, 0.0722), {"color_range": 2}),
        ((720, 576), (0.299, 0.114), {}),
        ((480, 854), (0.299, 0.114), {}),
        ((1280, 720), (0.299, 0.114), {"colorspace": 6}),
        ((64, 64), (0.2126, 0.0722), {"colorspace": 1, "color_range": 2}),
        ((64, 64), (0.2126, 0.0722), {"colorspace": 1, "color_range": 2, "x264": "tff=1"}),
        ((64, 64), (0.2627, 0.0593), {"colorspace": 9}),
        ((64, 64), (0.2627, 0.0593), {"colorspace": 9, "color_primaries": 9}),
    ],
)
def test_colours_follow_the_tags_or_else_the_size(tmp_path, size, weights, tags):
    stored, rounding = PATCHES, 3
    if "color_primaries" in tags:
        stored = 255 * ((PATCHES / 255) ** 2.4 @ SRGB_TO_BT2020.T) ** (1 / 2.4)
        rounding = 6  # Eight bits are coarser over the wider gamut.
    x, y = size[0] // 4, size[1] // 4
    result = first_frame(tmp_path, stored.repeat(2 * y, 0).repeat(2 * x, 1), weights, **tags)
    assert np.abs(result[y :: 2 * y, x :: 2 * x] - PATCHES).max() <= rounding


@pytest.mark.parametrize("fields", ["tff", "bff", ""])
def test_only_interlaced_clips_lose_their_combs(tmp_path, fields):
    moments = np.zeros((3, 2, 64, 96, 3), np.uint8)
    for time, moment in enumerate(moments.reshape(6, 64, 96, 3)):
        moment[:, 12 * time : 12 * time + 10] = 255
    woven, later = moments[:, 0].copy(), int(fields != "bff")
    woven[:, later::2] = moments[:, 1, later::2]
    clip = write_clip(tmp_path / "a.mov", woven, fields=fields)
    names = picked([clip], tmp_path)
    errors = [
        np.abs(np.asarray(Image.open(tmp_path / "out" / name), int) - expected).mean()
        for name, expected in zip(names, moments[:, 0] if fields else woven, strict=True)
    ]
    assert max(errors) < 3


@pytest.mark.parametrize("x264", ["bframes=7:b-adapt=0:b-pyramid=0:scenecut=0", "tff=1"])
def test_each_stretch_of_a_long_clip_gives_a_frame_under_its_own_number(tmp_path, x264):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=30, options={"x264-params": x264})
        stream.codec_context.width, stream.codec_context.height = 64, 48
        for index in range(60):
            pixels = noise(0) // 8 + 3 * index
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    names = picked([tmp_path / "a.mp4"], tmp_path, most=10)
    indices = np.array([int(name[3:9]) for name in names])
    assert (indices // 6).tolist() == list(range(10))
    levels = [np.mean(Image.open(tmp_path / "out" / name)) for name in names]
    assert levels == pytest.approx((noise(0) // 8).mean() + 3 * indices, abs=1.4)
