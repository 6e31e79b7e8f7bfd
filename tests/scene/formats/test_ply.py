import numpy as np
import plyfile
import pytest
import torch

from scene.errors import UserError
from scene.formats import ply, ply_elements
from tests.support.splats import random_gaussians


def write_table(path, columns, **options):
    """By plyfile's own writer."""
    rows = np.rec.fromarrays(list(columns.values()), names=list(columns))
    plyfile.PlyData([plyfile.PlyElement.describe(rows, "vertex")], **options).write(path)
    return path


@pytest.fixture
def saved(tmp_path):
    ply.write_gaussians(tmp_path / "model.ply", random_gaussians(20, 1))
    return tmp_path / "model.ply"


@pytest.mark.parametrize(("count", "degree"), [(0, 3), (1, 0), (33, 1), (33, 2), (20_000, 3)])
def test_round_trip(tmp_path, count, degree):
    raw = random_gaussians(count, degree)
    ply.write_gaussians(tmp_path / "a.ply", raw)
    torch.testing.assert_close(ply.read_gaussians(tmp_path / "a.ply"), raw, atol=0, rtol=0)


def test_the_originals_file_is_written_byte_for_byte(data_dir, tmp_path):
    theirs = data_dir / "golden/fox_tiny_model/point_cloud/iteration_1000/point_cloud.ply"
    raw = ply.read_gaussians(theirs)
    ply.write_gaussians(tmp_path / "a.ply", raw)
    assert (tmp_path / "a.ply").read_bytes() == theirs.read_bytes()
    green_second = plyfile.PlyData.read(theirs)["vertex"]["f_rest_16"]
    assert np.array_equal(raw.features_rest[:, 1, 1], green_second)


@pytest.mark.parametrize("options", [{}, {"text": True}, {"byte_order": ">"}])
def test_fields_go_by_name(saved, tmp_path, options):
    rows = ply_elements.read_elements(saved)["vertex"]
    columns = {name: rows[name] for name in sorted(rows.dtype.names) if name[0] != "n"}
    columns |= {"label": np.arange(20, dtype="u1"), "x": rows["x"].astype("f8")}
    other = write_table(tmp_path / "other.ply", columns, **options)
    torch.testing.assert_close(ply.read_gaussians(other), ply.read_gaussians(saved))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[1:], "not a PLY"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-5], "truncated"),
        (lambda data: data.replace(b"vertex 20", b"vertex 999999999"), "too short for its 999,"),
        (lambda data: data.replace(b"vertex 20", b"vertex 2000000000"), "limit is 1,000,000,000"),
        (lambda data: data.replace(b"vertex 20", b"vertex -1"), "declares -1 rows"),
        (lambda data: data.replace(b"vertex 20", b"vertex"), "damaged"),
        (lambda data: data.replace(b"vertex", b"splat"), "no vertex element"),
        (lambda data: data.replace(b"float nx", b"float x"), "damaged"),
        (lambda data: data.replace(b"f_rest_8", b"other"), "8 f_rest fields"),
        (lambda data: data.replace(b"scale_0", b"other"), "lacks the fields scale_0"),
        (lambda data: data.replace(b"element", b"comment a\n" * 2**17 + b"element"), "limit of"),
    ],
)
def test_damage_is_named(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(UserError, match=f"model.ply.*{message}"):
        ply.read_gaussians(saved)


def test_any_changed_byte_of_the_header_is_read_or_refused(saved):
    data = saved.read_bytes()
    random, refused = np.random.default_rng(0), 0
    for place in range(data.index(b"end_header") + 11):
        byte = random.choice(list(b"\0\n\r 09-x\xff"))
        saved.write_bytes(data[:place] + bytes([byte]) + data[place + 1 :])
        try:
            assert len(ply.read_gaussians(saved).xyz) <= 20
        except UserError:
            refused += 1
    assert refused > 100


def test_a_model_larger_than_memory_is_refused(saved, monkeypatch):
    monkeypatch.setattr(ply_elements, "available_ram", lambda: 1000)
    with pytest.raises(UserError, match=r"20 rows of .* need"):
        ply.read_gaussians(saved)


def test_values_that_are_not_finite_leave_the_earlier_file(saved):
    before, raw = saved.read_bytes(), random_gaussians(9000, 0)
    raw.scaling[8999, 1] = torch.inf
    with pytest.raises(UserError, match="scale_1 of Gaussian 8999 is inf"):
        ply.write_gaussians(saved, raw)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_points_round_trip_and_are_no_model(tmp_path):
    xyz, rgb = np.arange(6.0).reshape(2, 3), np.array([[0, 1, 0], [1, 1, 0]])
    ply_elements.write_points(tmp_path / "input.ply", xyz, rgb)
    assert np.array_equal(ply_elements.read_points(tmp_path / "input.ply"), (xyz, rgb))
    with pytest.raises(UserError, match=r"lacks the fields f_dc_0, .* opacity, .* rot_3"):
        ply.read_gaussians(tmp_path / "input.ply")


@pytest.mark.parametrize(
    ("names", "value", "expected"),
    [
        ("red green blue", np.float32(0.2), 51),
        ("red green blue", np.uint16(51 * 257), 51),
        ("diffuse_red diffuse_green diffuse_blue", np.uint8(51), 51),
        ("f_dc_0 f_dc_1 f_dc_2", np.float32(-1.0635), 51),
        ("intensity", np.uint8(51), 127),
        ("f_dc_0 f_dc_1 f_dc_2", np.float32(3e38), 255),
        ("red green blue", np.float32(-3e38), 0),
        ("red green blue", np.float64(1e300), 255),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_colours_of_other_programs(tmp_path, names, value, expected):
    columns = dict.fromkeys("xyz", np.array([5e6 + 0.001]))
    columns |= dict.fromkeys(names.split(), np.array([value]))
    xyz, rgb = ply_elements.read_points(write_table(tmp_path / "points.ply", columns))
    assert xyz.tolist() == [[5e6 + 0.001] * 3] and rgb.tolist() == [[expected] * 3]
