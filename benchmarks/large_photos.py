"""Times convert.py on a capture enlarged to 12-megapixel photos, or to a 4K video."""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageChops

from benchmarks.poses import timed_conversion


def enlarge_photos(photos: list[Path], folder: Path) -> Path:
    def enlarge(path: Path) -> None:
        with Image.open(path) as photo:
            zoom = (12e6 / (photo.width * photo.height)) ** 0.5
            large = photo.resize((round(zoom * photo.width), round(zoom * photo.height)))
        # Grain gives a real file's size. Pillow's own noise would hold the interpreter's lock.
        noise = np.random.default_rng().standard_normal(large.size[::-1], np.float32)
        grain = Image.fromarray((128.5 + 4 * noise).astype(np.uint8)).convert(large.mode)
        ImageChops.add(large, grain, offset=-128).save(folder / f"{path.stem}.jpg", quality=95)

    with ThreadPoolExecutor() as pool:
        list(pool.map(enlarge, photos))
    return folder


def enlarge_video(video: Path, target: Path) -> Path:
    """At a phone's 45 Mbit/s."""
    with av.open(video) as source, av.open(target, "w") as large:
        stream = large.add_stream("h264", 30, {"preset": "superfast", "b": "45M"})
        stream.codec_context.width, stream.codec_context.height = 3840, 2160
        for index, frame in enumerate(source.decode(video=0)):
            frame.pts, frame.time_base = index, Fraction(1, 30)
            large.mux(stream.encode(frame))
        large.mux(stream.encode())
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a folder of overlapping photos, or a video")
    parser.add_argument("--count", type=int, default=100, help="how many of the photos to take")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as scene:
        if args.source.is_dir():
            large = enlarge_photos(sorted(args.source.iterdir())[: args.count], Path(folder))
        else:
            large = enlarge_video(args.source, Path(folder, "large.mp4"))
        timed_conversion(args.source.name, large, Path(scene), [], {})


if __name__ == "__main__":
    main()
