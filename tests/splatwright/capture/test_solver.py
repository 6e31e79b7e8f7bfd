"""The pose solver, on generated captures whose poses are exact."""

import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from benchmarks.poses import pose_errors, read_poses
from scene.images.lenses import Warp
from splatwright.capture.solver import bundle, mapper, solve
from splatwright.capture.solver.records import LensHint, Photo
from splatwright.capture.solver.undistort import pinhole_for
from tests.support import rooms

LENS = rooms.lens()
SMALL = rooms.lens(176, 132)
RING = rooms.orbit(8, 0.2)
needs_pycolmap = pytest.mark.skipif(not find_spec("pycolmap"), reason="needs pycolmap")


class Capture:
    """Photos named by their index, and solves of them."""

    def __init__(self, folder, poses, lenses=(LENS,), device="cpu", **room):
        self.folder, self.poses, self.device = folder, list(poses), torch.device(device)
        self.hints, self.photos = [LensHint(*lens.size) for lens in lenses], []
        for index, pose in enumerate(poses):
            number = index % len(lenses)
            self.add(rooms.photograph(pose, lenses[number], **room), number)

    def add(self, image, lens=0):
        name = f"{len(self.photos)}.png"
        image.save(self.folder / name, compress_level=0)
        self.photos.append(Photo(name, self.folder / name, lens))

    def solve(self, **settings):
        settings = solve.Settings(self.device, 1, **settings)
        return solve.solve(self.photos, self.hints, settings, self.folder)

    def assert_right(self, part, count=None, degrees=0.25):
        true = zip(*(self.poses[int(name[:-4])] for name in part.names))
        angles, distances = pose_errors(part.rotations, part.centres, *map(np.array, true))
        assert len(part.names) == (count or len(self.poses))
        assert angles.max() < degrees and distances.max() < degrees / 15


@pytest.fixture
def alone(monkeypatch):
    """Without the fallback, which would hide a fault of our own mapper."""
    monkeypatch.setitem(sys.modules, "pycolmap", None)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_shuffled_orbit_gives_its_poses_lens_and_colours(tmp_path, alone, device):
    poses = rooms.orbit(20, 0.314)
    poses = [poses[index] for index in np.random.default_rng(0).permutation(20)]
    lens = rooms.lens(focal=0.7, model="SIMPLE_RADIAL", terms=(-0.08,))
    capture = Capture(tmp_path, poses, [lens], device)
    solution = capture.solve()
    (part,) = solution.parts
    capture.assert_right(part, degrees=0.15)
    assert (part.lenses[0].model, part.lenses[0].cx) == ("OPENCV", lens.cx)
    assert part.lenses[0].fx == pytest.approx(lens.fx, rel=0.003)
    assert part.lenses[0].terms[0] == pytest.approx(-0.08, abs=0.01)
    assert (solution.mapper, solution.doubt, solution.dropped) == ("waves", "", {})
    assert solution.points.sum() == len(part.seen_by) and solution.error.max() < 0.4
    x, y = part.seen_at[part.rows()[0]].astype(int).T
    pixels = np.asarray(Image.open(capture.photos[0].path), float)[y, x]
    assert np.abs(pixels - part.colors[part.seen_point[part.rows()[0]]]).mean() < 10


def test_cropped_photos_get_their_principal_point(tmp_path, alone):
    lens = replace(SMALL, cx=SMALL.cx + 20, cy=SMALL.cy - 15)
    capture = Capture(tmp_path, rooms.orbit(10, 0.25), [lens])
    (part,) = capture.solve().parts
    capture.assert_right(part, degrees=0.5)
    assert (part.lenses[0].cx, part.lenses[0].cy) == pytest.approx((lens.cx, lens.cy), abs=1.5)
    assert not Warp(part.lenses[0], pinhole_for(part.lenses[0])).leaves_gaps


def test_a_zoom_that_no_tag_tells_is_found(tmp_path, alone):
    lenses = [SMALL, rooms.lens(*SMALL.size, 1.05)]
    capture = Capture(tmp_path, rooms.orbit(10, 0.2), lenses)
    capture.photos = [replace(photo, lens=0) for photo in capture.photos]
    (part,) = capture.solve().parts
    capture.assert_right(part)
    assert [c.fx for c in part.lenses] == pytest.approx([c.fx for c in lenses] * 5, rel=0.02)


def along_a_wall(count):
    places = np.linspace(-2, 2, count)
    return [
        rooms.looking((2 + np.sin(3 * y) / 3, y, np.cos(5 * y) / 3), (5, y / 2, 0)) for y in places
    ]


def zoomed(folder, poses, chosen, device="cpu"):
    """Photos of one size, of which no tag says that the `chosen` have twice the focal length."""
    lenses = [rooms.lens(focal=1.8 if index in chosen else 0.9) for index in range(len(poses))]
    capture = Capture(folder, poses, lenses, device, balls=[])
    capture.photos = [replace(photo, lens=0) for photo in capture.photos]
    return capture


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_an_untagged_zoom_on_a_flat_subject_gets_its_own_lens(tmp_path, alone, device):
    capture = zoomed(tmp_path, along_a_wall(10), (1, 4, 8), device)
    (part,) = capture.solve().parts
    capture.assert_right(part, degrees=1)
    assert len(set(part.lenses)) == 2
    assert part.lenses[1].fx == pytest.approx(2 * part.lenses[0].fx, rel=0.02)


def test_a_jump_in_zoom_halfway_through_a_walk_is_found(tmp_path, alone):
    places = np.linspace(-3, 0, 10)
    poses = [rooms.looking((2 + np.sin(4 * y) / 3, y, -0.5), (3, y + 9, -2)) for y in places]
    capture = zoomed(tmp_path, poses, range(5, 10))
    capture.assert_right(capture.solve().parts[0], degrees=1)


def test_a_lone_zoom_that_a_flat_subject_leaves_open_is_not_placed(tmp_path):
    capture = zoomed(tmp_path, along_a_wall(7), (2,))
    solution = capture.solve()
    capture.assert_right(solution.parts[0], 6)
    assert (solution.dropped, solution.mapper) == ({2: "open focal"}, "waves")


def test_a_rolling_shutter_over_flat_ground_is_not_taken_for_a_zoom(tmp_path, alone):
    random, capture = np.random.default_rng(1), Capture(tmp_path, [])
    for row, column in np.ndindex(3, 4):
        place = np.array([0.7 * column - 1, 0.7 * row])
        pose = rooms.looking((*place, 1.9), (*place + random.uniform(-0.4, 0.4, 2), -2), (0, 1, 0))
        shear, stretch = random.normal(0, 0.004, 2)
        warp = 1, shear, -shear * LENS.cy, 0, 1 + stretch, -stretch * LENS.cy
        photo = rooms.photograph(pose, LENS, balls=[])
        capture.add(photo.transform(photo.size, Image.Transform.AFFINE, warp, Image.BICUBIC))
    (part,) = capture.solve().parts
    assert len(part.names) == 12 and len(set(part.lenses)) == 1


def test_added_photos_may_have_an_untagged_zoom(tmp_path, alone):
    capture = zoomed(tmp_path, along_a_wall(8), (0, 1))
    capture.hints[0] = LensHint(*LENS.size, known=LENS)
    capture.photos[3:] = [replace(p, pose=q) for p, q in zip(capture.photos, capture.poses)][3:]
    (part,) = capture.solve().parts
    capture.assert_right(part, degrees=1)
    assert part.lenses[2:] == [LENS] * 6
    assert part.lenses[0].fx == pytest.approx(2 * LENS.fx, rel=0.03)


def test_no_start_mirrors_the_tilt_of_a_wall(tmp_path, alone, data_dir, monkeypatch):
    monkeypatch.setattr(solve, "_STARTS", 1)
    true = read_poses(scene := data_dir / "scenes/fox_tiny")
    capture = Capture(tmp_path, [], [rooms.lens(112, 200)])
    for name in sorted(true):
        capture.add(Image.open(scene / "images" / name))
        capture.poses.append(true[name])
    capture.assert_right(capture.solve().parts[0], degrees=1)


def test_copies_of_photos_do_no_harm(tmp_path, alone):
    capture = Capture(tmp_path, RING[:3] * 2, [SMALL])
    capture.assert_right(capture.solve().parts[0], degrees=1)


def test_a_flat_scene_from_above(tmp_path, alone):
    tilts = np.random.default_rng(0).uniform(-0.5, 0.5, (4, 3, 2))
    poses = [
        rooms.looking((*place, 1.9), (*(place + tilts[row, column]), -2), (0, (-1) ** row, 0))
        for row, column in np.ndindex(4, 3)
        for place in [np.array([column - 1.0, row * 0.9])]
    ]
    capture = Capture(tmp_path, poses, balls=[])
    solution = capture.solve()
    capture.assert_right(solution.parts[0], degrees=0.4)
    assert solution.pair_flat.mean() > 0.9


def test_walking_straight_ahead(tmp_path, alone):
    poses = [
        rooms.looking((2.5, y, -0.3), (2.5 + np.sin(3 * y), y + 9, -2))
        for y in np.arange(-3, 3, 0.4)
    ]
    capture = Capture(tmp_path, poses)
    capture.assert_right(capture.solve().parts[0])


def test_three_photos_far_apart(tmp_path, alone):
    capture = Capture(tmp_path, rooms.orbit(3, 0.4), [rooms.lens(384, 288)])
    capture.assert_right(capture.solve(camera="SIMPLE_PINHOLE").parts[0], degrees=0.5)


def test_several_lenses(tmp_path, alone):
    lenses = [LENS, rooms.lens(240, 320, 0.7), rooms.lens(320, 200, 1.4)]
    capture = Capture(tmp_path, rooms.orbit(12, 0.15), lenses)
    (part,) = capture.solve().parts
    capture.assert_right(part)
    assert [lens.fx for lens in part.lenses[:3]] == pytest.approx([c.fx for c in lenses], rel=0.015)


AHEAD = [
    rooms.looking((2.5, y, -0.3), (2.5 + np.sin(3 * y) / 9, y + 9, -0.3))
    for y in np.arange(-2, 2, 0.5)
]


@pytest.mark.parametrize(("degrees", "poses"), [(165, RING[:6]), (115, AHEAD)])
def test_a_fisheye_needs_no_flag(tmp_path, alone, degrees, poses):
    lens = rooms.lens(256, 160, 1 / np.radians(degrees), "OPENCV_FISHEYE", (0.03, 0, 0, 0))
    capture = Capture(tmp_path, poses, [lens])
    (part,) = capture.solve().parts
    capture.assert_right(part)
    assert part.lenses[0].model == lens.model
    assert part.lenses[0].fx == pytest.approx(lens.fx, rel=0.01)
    view, rays = pinhole_for(part.lenses[0]), rooms.rays_of(lens)
    shown = abs(rays[..., :2]) < rays[..., 2:] * (view.cx / view.fx, view.cy / view.fy)
    assert shown.all(-1).mean() > 0.65 and not Warp(part.lenses[0], view).leaves_gaps


def test_a_wide_lens_that_was_taken_for_a_fisheye_is_put_right(tmp_path, alone, monkeypatch):
    monkeypatch.setattr(solve, "find_fisheyes", lambda *_: {0: 110.0})
    capture = Capture(tmp_path, RING[:5], [rooms.lens(192, 144, 0.55)])
    (part,) = capture.solve().parts
    capture.assert_right(part)
    assert part.lenses[0].model == "OPENCV"


def test_a_lone_lens_that_faces_a_wall_is_not_placed(tmp_path, alone):
    lens, pose = rooms.lens(200, 150, 0.6), rooms.looking((3, 0, 0), (5, 0, 0))
    along = [rooms.looking((1 + np.sin(3 * y) / 3, y, 0), (5, y / 2, -1)) for y in (-1, -0.4, 0, 1)]
    capture = Capture(tmp_path, [*along, pose], [LENS] * 4 + [lens])
    capture.photos[:4] = [replace(photo, lens=0) for photo in capture.photos[:4]]
    assert capture.solve().dropped == {4: "open focal"}


def test_separate_parts_are_both_kept_and_strays_are_not_placed(tmp_path, alone):
    capture = Capture(tmp_path, RING[:6])
    for pose in RING[:4]:
        capture.add(rooms.photograph(pose, LENS, seed=1))
    capture.poses += RING[:4]
    capture.add(rooms.photograph(RING[0], LENS, seed=2))
    capture.add(Image.new("RGB", LENS.size))
    capture.add(rooms.photograph(RING[0], LENS).filter(ImageFilter.GaussianBlur(12)))
    solution = capture.solve()
    assert solution.part.tolist() == [0] * 6 + [1] * 4 + [-1] * 3
    assert solution.group[:10].tolist() == [0] * 6 + [1] * 4 and solution.features[11] == 0
    for part, count in zip(solution.parts, (6, 4)):
        capture.assert_right(part, count, degrees=0.5)


def test_turning_on_the_spot_places_nothing(tmp_path, alone):
    poses = [rooms.looking((3, 0, 0), (3 - np.cos(a), np.sin(a), -0.2)) for a in np.arange(6) / 5]
    solution = Capture(tmp_path, poses).solve()
    assert (
        not solution.parts and "only 0 of 6" in solution.doubt and solution.pair_flat.mean() > 0.9
    )


def test_turning_with_a_long_lens_does_not_pass_for_a_walk(tmp_path, monkeypatch):
    monkeypatch.setattr(solve, "run_colmap", None)  # It has nothing to add.
    poses = [rooms.looking((3, 0, 0), (3 - np.cos(a), np.sin(a), -0.2)) for a in np.arange(5) / 10]
    solution = Capture(tmp_path, poses, [rooms.lens(*SMALL.size, 2)]).solve()
    assert not solution.parts and list(solution.dropped.values()) == ["turns"] * 5


def test_a_logo_does_not_hold_the_cameras_still(tmp_path, alone):
    capture = Capture(tmp_path, RING)
    logo = rooms.photograph(RING[0], rooms.lens(256, 60, 0.4), seed=3)
    for photo in capture.photos:
        image = Image.open(photo.path)
        image.paste(logo)
        image.save(photo.path)
    capture.assert_right(capture.solve().parts[0], degrees=0.5)


def test_masked_pixels_give_no_points(tmp_path, alone):
    capture = Capture(tmp_path, RING)
    mask = Image.new("L", LENS.size, 255)
    mask.paste(0, (0, 0, 100, 192))
    mask.reduce(2).save(tmp_path / "mask.png")
    capture.photos[0] = replace(capture.photos[0], mask=tmp_path / "mask.png")
    Image.merge("RGBA", [*Image.open(tmp_path / "1.png").split(), mask]).save(tmp_path / "1.png")
    (part,) = capture.solve().parts
    leftmost = [part.seen_at[rows, 0].min() for rows in part.rows()]
    assert min(leftmost[:2]) > 100 and max(leftmost[2:]) < 30


def test_given_poses_and_lenses_stay_and_new_photos_join_their_frame(tmp_path, alone):
    capture = Capture(tmp_path, RING)
    capture.photos[:4] = [replace(p, pose=pose) for p, pose in zip(capture.photos, RING[:4])]
    capture.hints = [LensHint(*LENS.size, known=LENS)]
    (part,) = capture.solve().parts
    centres = np.array([centre for _, centre in RING])
    assert set(part.lenses) == {LENS} and np.array_equal(part.centres[:4], centres[:4])
    assert np.abs(part.centres - centres).max() < 0.02


def test_conjugate_gradients_give_the_dense_solvers_poses(tmp_path, alone, monkeypatch):
    capture = Capture(tmp_path, RING)
    (dense,) = capture.solve(cache=tmp_path / "cache").parts
    monkeypatch.setattr(bundle, "MOST_DENSE_NODES", 0)
    monkeypatch.setattr(solve, "find_features", None)  # The cache has them.
    (part,) = capture.solve(cache=tmp_path / "cache").parts
    assert pose_errors(part.rotations, part.centres, dense.rotations, dense.centres)[0].max() < 0.03


def test_the_cache_of_other_photos_is_not_used(tmp_path, alone):
    capture = Capture(tmp_path, RING[:4])
    capture.solve(cache=tmp_path / "cache")
    Image.new("RGB", LENS.size).save(capture.photos[3].path)
    assert capture.solve(cache=tmp_path / "cache").part.tolist() == [0, 0, 0, -1]


def test_a_wrong_pose_is_dropped(tmp_path, alone, monkeypatch):
    finish = mapper.Mapper.finish

    def flung(self, model):
        model.centres[5] += 3 * (model.centres[7] - model.centres[0])
        return finish(self, model)

    monkeypatch.setattr(mapper.Mapper, "finish", flung)
    capture = Capture(tmp_path, RING)
    solution = capture.solve()
    assert list(solution.dropped) == [5] and solution.part[5] == -1
    capture.assert_right(solution.parts[0], 7)


def test_a_warped_solve_is_started_again(tmp_path, alone, monkeypatch):
    inner, solves = mapper.Mapper.models, []

    def warped_at_first(self, given):
        solves.append(models := inner(self, given))
        if len(solves) == 1:
            models[0].centres[::2] += models[0].centres.std() * models[0].rotations[0, 1]
            mapper.prune(models[0], 4)
        return models

    monkeypatch.setattr(mapper.Mapper, "models", warped_at_first)
    capture = Capture(tmp_path, RING[:5])
    solution = capture.solve()
    assert (len(solves), solution.mapper, solution.doubt) == (2, "waves", "")
    capture.assert_right(solution.parts[0], degrees=0.5)


@needs_pycolmap
def test_a_failed_solve_falls_back_to_colmaps_mapper(tmp_path, monkeypatch):
    monkeypatch.setattr(mapper, "resect", lambda *_: None)
    capture = Capture(tmp_path, RING)
    solution = capture.solve()
    assert (solution.mapper, solution.doubt) == ("incremental", "")
    capture.assert_right(solution.parts[0])


@needs_pycolmap
def test_a_camera_model_that_only_pycolmap_fits(tmp_path):
    capture = Capture(tmp_path, RING, [rooms.lens(model="SIMPLE_RADIAL", terms=(-0.1,))])
    (part,) = capture.solve(camera="SIMPLE_DIVISION").parts
    capture.assert_right(part, degrees=0.5)
    assert part.lenses[0].model == "SIMPLE_DIVISION"
    assert part.lenses[0].terms == pytest.approx([-0.1], abs=0.02)
