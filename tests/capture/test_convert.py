"""convert.py from end to end, with the real pycolmap."""

import json
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

import convert
from scene.errors import UserError
from tests.support.scenes import ring_pose, trace

pytestmark = pytest.mark.skipif(not find_spec("pycolmap"), reason="needs pycolmap")

WIDTH, HEIGHT, FOCAL = 240, 180, 288
POSES = [ring_pose(0.17 * index) for index in range(7)]


def speckled_photo(rotation, position):
    y, x = np.indices((2 * HEIGHT, 2 * WIDTH)) / 2 + 0.25
    rays = np.stack([(x - WIDTH / 2) / FOCAL, (y - HEIGHT / 2) / FOCAL, np.ones_like(x)], -1)
    rays = rays @ rotation.T
    depth = trace(position, rays)[1]
    hit = np.isfinite(depth)
    points = position + np.where(hit, depth, 0)[..., None] * rays
    waves = np.random.default_rng(0).normal(0, 16, (3, 24))
    speckles = np.tanh(np.sin((points @ waves).astype(np.float32)).sum(-1) / 4)
    grey = (hit * (128 + 120 * speckles)).astype(np.uint8)
    return Image.fromarray(grey).reduce(2).convert("RGB")


@pytest.fixture(scope="module")
def photos():
    return [speckled_photo(*pose) for pose in POSES]


def run(source, *flags):
    convert.main(["-s", str(source), "--threads", "1", *map(str, flags)])


def distances(centres):
    """Between all cameras, which says their layout whatever the frame and scale."""
    matrix = np.linalg.norm(np.array(centres)[:, None] - centres, axis=-1)
    return matrix / matrix.max()


def test_photos_become_the_originals_folders_and_train(tmp_path, photos, capsys):
    scene, model = tmp_path / "my scène", tmp_path / "model"
    (scene / "input").mkdir(parents=True)
    for index, photo in enumerate(photos):
        photo.save(scene / "input" / f"{index}.jpg", quality=95)
    Image.new("RGB", (WIDTH, HEIGHT)).save(scene / "input" / "pocket.jpg")

    run(scene, "--resize", "--no_gpu", "--train", "-m", model, "--iterations", 2, "-r", 4)
    output = capsys.readouterr()
    assert "Placed 7 of 8 images" in output.out and "Not placed: pocket.jpg" in output.out
    for stage in ("Finding features", "Matching pairs", "Undistorting"):
        assert f"{stage}: 100%" in output.err
    for name in ("distorted/database.db", "distorted/sparse/0/images.bin", "sparse/0/images.bin"):
        assert (scene / name).is_file()
    full, half = (Image.open(scene / folder / "0.jpg").width for folder in ("images", "images_2"))
    assert half == (full + 1) // 2 and (scene / "images_8/6.jpg").is_file()
    assert (model / "point_cloud/iteration_2/point_cloud.ply").is_file()
    centres = [view["position"] for view in json.loads((model / "cameras.json").read_text())]
    assert np.abs(distances(centres) - distances([pose[1] for pose in POSES])).max() < 0.03

    with pytest.raises(UserError, match="--overwrite"):
        run(scene)

    # As the original's convert.py leaves a scene: the model's names refer to input/.
    undistorted = (scene / "images/3.jpg").read_bytes()
    for name in ("distorted/images", "images", "sparse"):
        shutil.rmtree(scene / name)
    run(scene, "--skip_matching")
    assert (scene / "images/3.jpg").read_bytes() == undistorted

    (scene / "input/3.jpg").unlink()
    with pytest.raises(UserError, match=r"3\.jpg is in the model, but does not exist"):
        run(scene, "--skip_matching")
    assert (scene / "images/3.jpg").read_bytes() == undistorted


def test_a_portrait_hdr_clip_becomes_a_scene(tmp_path, photos, capsys):
    pytest.importorskip("av")
    from tests.support.clips import write_clip

    frames = [np.rot90(np.asarray(photo)) for photo in photos]
    run(write_clip(tmp_path / "walk.mov", frames, -90, "hlg"), "--mapper", "global")
    output = capsys.readouterr().out
    assert "sequential" in output and "Placed 7 of 7 images" in output
    width, height = Image.open(tmp_path / "walk/images/01_000000.jpg").size
    assert height > width


def test_photos_without_overlap_leave_no_scene(tmp_path):
    for index in range(3):
        Image.new("RGB", (64, 64), (80 * index, 0, 0)).save(tmp_path / f"{index}.png")
    with pytest.raises(UserError, match="could not place the images"):
        run(tmp_path)
    assert not (tmp_path / "sparse").exists() and not (tmp_path / "images").exists()


@pytest.mark.parametrize("flags", [["--iterations", 5], ["--train", "--iterations", "many"]])
def test_bad_flags_stop_before_any_work(tmp_path, flags):
    with pytest.raises(SystemExit) as stop:
        run(tmp_path, *flags)
    assert stop.value.code == 2
