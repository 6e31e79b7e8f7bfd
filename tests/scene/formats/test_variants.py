"""Splat files and point clouds as other trainers and scanners write them."""

import gzip
import sys

import numpy as np
import pytest
import torch
from plyfile import PlyData, PlyElement

from diff_gaussian_rasterization.sh import sh_basis, sh_to_rgb
from scene.errors import UserError
from scene.formats.ply import gaussian_fields, write_gaussians
from scene.formats.ply_elements import read_points, write_points
from scene.formats.splats import FORMATS, is_antialiased, load_splats, save_splats
from scene.geometry import rotation_of
from scene.loading.gaussians import initial_gaussians
from scene.storage.model_folder import ply_path
from splatwright.commands import export
from splatwright.evaluation.saved_model import SavedModel
from tests.support.loading import assert_same, assert_stops, load
from tests.support.splat_files import (
    STEPS,
    assert_within,
    differences,
    matched,
    version_4,
    with_axes,
    write_las,
)
from tests.support.splats import random_gaussians
from tests.support.training import quick_train

CPU = torch.device("cpu")


def columns_of(raw, path):
    write_gaussians(path, raw)
    rows = PlyData.read(path, mmap=False)["vertex"].data
    return {name: rows[name] for name in rows.dtype.names}


def write_columns(path, columns, comments=(), text=False):
    rows = np.rec.fromarrays(list(columns.values()), names=list(columns))
    PlyData([PlyElement.describe(rows, "vertex")], text, comments=comments).write(path)
    return path


@pytest.mark.parametrize(
    ("comments", "expected"),
    [
        (["SplatRenderMode: mip"], True),
        (["made by hand", "splatrendermode:MIP"], True),
        (["postshot.anti_aliasing=1"], True),
        (["antialiased 1"], True),
        (["SplatRenderMode: default"], False),
        (["SplatRenderMode: mip", "antialiased 0"], False),
        (["postshot.anti_aliasing=0", "not antialiased 1"], False),
    ],
)
def test_antialiasing_marks(tmp_path, comments, expected):
    columns = columns_of(random_gaussians(5), tmp_path / "plain.ply")
    path = write_columns(tmp_path / "a.ply", columns, comments)
    assert SavedModel.at(path, {}).antialiasing == expected


@pytest.mark.parametrize("name", ["a.ply", "a.compressed.ply"])
def test_our_mark_is_one_comment_and_nothing_else(tmp_path, name):
    raw, plain, marked = random_gaussians(5), tmp_path / name, tmp_path / f"marked_{name}"
    save_splats(plain, raw)
    save_splats(marked, raw, antialiased=True)
    assert b"comment" not in plain.read_bytes()
    line = b"comment SplatRenderMode: mip\n"
    assert marked.read_bytes() == plain.read_bytes().replace(b" 1.0\n", b" 1.0\n" + line, 1)
    assert PlyData.read(marked).comments == ["SplatRenderMode: mip"]
    assert is_antialiased(marked) and not is_antialiased(plain)


def test_training_marks_its_ply_and_heeds_the_mark_of_its_start(folder, tmp_path, capsys):
    quick_train(folder, tmp_path / "model", iterations=2, antialiasing=True)
    assert is_antialiased(ply_path(tmp_path / "model", 2))
    start = {"iterations": 2, "init_ply": str(ply_path(tmp_path / "model", 2))}
    quick_train(folder, tmp_path / "more", **start)
    assert "Antialiasing: on" in capsys.readouterr().out
    quick_train(folder, tmp_path / "typed", **start, antialiasing=True)
    assert (
        ply_path(tmp_path / "more", 2).read_bytes() == ply_path(tmp_path / "typed", 2).read_bytes()
    )
    quick_train(folder, tmp_path / "more", iterations=4, resume=True)
    assert is_antialiased(ply_path(tmp_path / "more", 4))
    quick_train(folder, tmp_path / "off", **start, antialiasing=False)
    assert not is_antialiased(ply_path(tmp_path / "off", 2))


def test_the_3d_filter_is_folded_in(tmp_path):
    raw = random_gaussians(50, sh_degree=2)
    widths = np.linspace(0, 0.3, 50, dtype="f4")
    columns = columns_of(raw, tmp_path / "plain.ply") | {"filter_3D": widths}
    read = load_splats(write_columns(tmp_path / "a.ply", columns))
    before = raw.scaling.exp() ** 2
    after = before + torch.tensor(widths)[:, None] ** 2
    dimming = (before.prod(dim=1) / after.prod(dim=1)).sqrt()[:, None]
    assert torch.allclose(read.scaling.exp() ** 2, after, rtol=1e-4)
    assert torch.allclose(read.opacity.sigmoid(), raw.opacity.sigmoid() * dimming, rtol=1e-4)
    assert torch.equal(read.features_rest, raw.features_rest)


def test_two_scales_get_a_thin_third(tmp_path):
    raw = random_gaussians(20, sh_degree=3)
    columns = columns_of(raw, tmp_path / "plain.ply")
    del columns["scale_2"]
    read = load_splats(write_columns(tmp_path / "a.ply", columns, text=True))
    assert torch.allclose(read.scaling[:, :2], raw.scaling[:, :2])
    assert (read.scaling[:, 2] < raw.scaling[:, :2].amin(dim=1) - 6).all()
    assert torch.allclose(read.features_rest, raw.features_rest)


@pytest.mark.parametrize(("dtype", "most"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_plain_colours_and_opacities(tmp_path, dtype, most):
    raw = random_gaussians(20, sh_degree=0)
    columns, rgb = columns_of(raw, tmp_path / "plain.ply"), np.arange(60).reshape(20, 3) * 4 / 255
    for index, name in enumerate(("red", "green", "blue")):
        del columns[f"f_dc_{index}"]
        columns[name] = (rgb[:, index] * most).round(6).astype(dtype)
    columns["opacity_linear"] = 1 / (1 + np.exp(-columns.pop("opacity")))
    read = load_splats(write_columns(tmp_path / "a.ply", columns))
    assert np.allclose(sh_to_rgb(read.features_dc[:, 0]), rgb, atol=1e-5)
    assert torch.allclose(read.opacity.sigmoid(), raw.opacity.sigmoid(), atol=1e-6)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize(
    "comment",
    [
        b"comment 2024\xc4\xea3\xd4\xc2",
        b"obj_info \0\xff\x85",
        b"comment a\rend_header\relement b 9",
    ],
)
def test_a_comment_may_hold_any_bytes(tmp_path, tiny, newline, comment):
    write_points(path := tmp_path / "a.ply", tiny.points, tiny.colors)
    header, end, rows = path.read_bytes().partition(b"end_header\n")
    lines = (header + end).split(b"\n")
    path.write_bytes(newline.join([*lines[:2], comment + b"\xfe" * 9000, *lines[2:]]) + rows)
    xyz, rgb = read_points(path)
    assert np.allclose(xyz, tiny.points) and np.array_equal(rgb, tiny.colors)


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize(
    ("number", "to_ply"),
    [
        (0, [[1, 0, 0], [0, -1, 0], [0, 0, -1]]),
        (6, np.eye(3)),  # right, down, front
        (8, [[1, 0, 0], [0, -1, 0], [0, 0, 1]]),  # right, up, front: a mirror
        (12, [[1, 0, 0], [0, 0, -1], [0, 1, 0]]),  # right, front, up
        (13, [[-1, 0, 0], [0, 0, 1], [0, -1, 0]]),  # left, back, down
    ],
)
def test_the_axes_that_an_spz_names(tmp_path, version, number, to_ply):
    save_splats(path := tmp_path / "a.spz", random_gaussians(9, sh_degree=2))
    usual, plain = load_splats(path), with_axes(gzip.decompress(path.read_bytes()), number)
    packed = gzip.compress(plain) if version == 3 else version_4(plain, 9, [9, 1, 3, 3, 4, 24])
    path.write_bytes(packed)
    read, turn = load_splats(path), np.array(to_ply) * [1.0, -1, -1]

    def covariances(raw):
        axes = rotation_of(raw.rotation.numpy()) * raw.scaling.exp().numpy()[:, None]
        return axes @ axes.transpose(0, 2, 1)

    def colour(raw, direction):
        return sh_basis(2, torch.tensor(direction[None]).float())[0, 1:] @ raw.features_rest

    direction = np.array([2, 3, 6]) / 7
    assert np.allclose(read.xyz, usual.xyz.numpy() @ turn.T, atol=1e-6)
    assert np.allclose(covariances(read), turn @ covariances(usual) @ turn.T, atol=1e-6)
    assert torch.allclose(colour(read, turn @ direction), colour(usual, direction), atol=1e-5)


def test_unknown_axes_are_refused(tmp_path):
    save_splats(path := tmp_path / "a.spz", random_gaussians(2))
    path.write_bytes(gzip.compress(with_axes(gzip.decompress(path.read_bytes()), 17)))
    with pytest.raises(UserError, match="unknown coordinate system 17"):
        load_splats(path)


@pytest.mark.parametrize("ending", FORMATS)
def test_a_start_in_every_format_that_we_export(folder, clean, tmp_path, ending):
    raw = initial_gaussians(clean.points, clean.colors, 1, CPU)
    write_gaussians(tmp_path / "source.ply", raw)
    path = tmp_path / (f"a{ending}" if ending[0] == "." else f"out/{ending}")
    export.main([str(tmp_path / "source.ply"), "-o", str(path), "--device", "cpu"])
    start = load(folder, path if ending[0] == "." else path.parent).start_gaussians
    errors = differences(start, matched(start, raw))
    assert max(errors["xyz"], errors["base"], errors["scale"], errors["opacity"]) < 0.05


@pytest.mark.parametrize(("name", "level"), [("a.las", 257), ("A.LAZ", 1), ("a.las", 0)])
def test_a_start_from_a_scanner(folder, tiny, tmp_path, name, level):
    write_las(tmp_path / name, tiny.points, tiny.colors.astype(int) * level if level else None)
    scene = load(folder, tmp_path / name)
    assert np.allclose(scene.points, tiny.points, atol=1e-5)
    assert np.allclose(255 * scene.colors, tiny.colors if level else 127)


def test_a_scan_that_cannot_be_read(folder, tiny, tmp_path, monkeypatch):
    write_las(path := tmp_path / "a.las", tiny.points)
    path.write_bytes(path.read_bytes()[:-200])
    assert_stops(folder, path, start_ply=path)
    path.write_bytes(path.read_bytes()[:100] + b"\xff" * 4 + path.read_bytes()[104:])
    assert_stops(folder, path, "header does not fit", start_ply=path)
    monkeypatch.setitem(sys.modules, "laspy", None)
    assert_stops(folder, path, "pip install", start_ply=path)


@pytest.fixture
def model(data_dir):
    return load_splats(data_dir / "cases/model.ply")


def test_brushs_mark_lasts_through_an_export(data_dir, tmp_path):
    source = data_dir / "cases/antialiased_brush/splat.ply"
    assert SavedModel.at(source, {}).antialiasing
    export.main([str(source), "-o", str(tmp_path / "a.ply"), "--device", "cpu"])
    read = PlyData.read(tmp_path / "a.ply")
    assert read.comments == ["SplatRenderMode: mip"]
    assert list(read["vertex"].data.dtype.names) == gaussian_fields(0)


def test_mip_splattings_file(data_dir, model):
    read = load_splats(data_dir / "cases/mip_filter_wide/point_cloud.ply")
    assert_within(read, model, STEPS[".ply"] | {"opacity": 1e-4, "scale": 1e-4})


def test_2dgs_file(data_dir, model):
    read = load_splats(data_dir / "cases/surfels_sh0/point_cloud.ply")
    assert (read.scaling[:, 2] < read.scaling[:, :2].amin(dim=1) - 6).all()
    read.scaling[:, 2] = model.scaling[:, 2]
    assert_within(read, model, STEPS[".ply"])


def test_nerfstudios_rgb_file(data_dir, model):
    read = load_splats(data_dir / "cases/rgb_splat_nerfstudio/splat.ply")
    colors = [sh_to_rgb(raw.features_dc).clamp(0, 1) for raw in (read, model)]
    assert torch.allclose(*colors, atol=1 / 255)
    assert_within(read._replace(features_dc=model.features_dc), model, STEPS[".ply"])


@pytest.mark.parametrize("name", ["start_spz/fox.spz", "sog_fox/fox.sog"])
def test_fox_starts_from_its_exports(data_dir, model, name):
    scene = load(data_dir / "scenes/fox_tiny", data_dir / "cases" / name)
    assert len(scene.start_gaussians.xyz) == 3000
    assert torch.cdist(scene.start_gaussians.xyz.double(), model.xyz.double()).amin(1).max() < 1e-3


def test_a_date_in_a_code_page(data_dir):
    scene, fox = load(data_dir / "cases/ply_comment_date"), load(data_dir / "scenes/fox_tiny")
    assert_same(scene, fox)
