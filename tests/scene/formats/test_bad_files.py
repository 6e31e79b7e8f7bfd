import gzip

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plyfile import PlyData, PlyElement

from scene.errors import UserError
from scene.formats import packing, ply_elements
from scene.formats.splats import load_splats, save_splats
from tests.support.splat_files import STEPS, version_4
from tests.support.splats import random_gaussians


def write_elements(path, elements):
    PlyData([PlyElement.describe(rows, name) for name, rows in elements.items()]).write(path)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    for ending in STEPS:
        save_splats(folder / f"a{ending}", random_gaussians(9, sh_degree=1))
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    files["v4.spz"] = version_4(gzip.decompress(files["a.spz"]), 9, [9, 1, 3, 3, 4, 9])
    return folder, files


def refused(path, data, message):
    path.write_bytes(data)
    with pytest.raises(UserError, match=message) as caught:
        load_splats(path)
    assert path.name in str(caught.value)


@pytest.mark.parametrize("name", ["a.ply", "a.compressed.ply", "a.splat", "a.spz", "v4.spz"])
@pytest.mark.parametrize("missing", [1, 5, 70])
def test_a_file_cut_short(samples, tmp_path, name, missing):
    refused(tmp_path / name, samples[1][name][:-missing], "cut short|truncated")


@pytest.mark.parametrize(
    ("offset", "patch", "message"),
    [
        (0, b"JUNK", "not an .spz"),
        (4, b"\x01", "version 1"),
        (4, b"\x05", "version 5"),
        (8, b"\xff\xff\xff\xff", "4,294,967,295 Gaussians.*at most"),
        (8, b"\x0a", "cut short"),
        (12, b"\x09", "SH degree 9"),
        (13, b"\xc8", "200 fraction bits"),
    ],
)
def test_a_bad_spz_header(samples, tmp_path, offset, patch, message):
    plain = bytearray(gzip.decompress(samples[1]["a.spz"]))
    plain[offset : offset + len(patch)] = patch
    refused(tmp_path / "a.spz", gzip.compress(plain), message)


def test_a_wrong_checksum(samples, tmp_path):
    data = samples[1]["a.spz"]
    refused(tmp_path / "a.spz", data[:-8] + bytes(4) + data[-4:], "damaged")


def test_sizes_in_a_version_4_table_are_checked(samples, tmp_path):
    data = samples[1]["v4.spz"]
    refused(tmp_path / "a.spz", data[:32] + b"\xff" * 8 + data[40:], "cut short")
    refused(tmp_path / "a.spz", data[:40] + b"\xff" * 8 + data[48:], "do not fit")


def test_spz_of_degree_4_loses_its_last_band(samples, tmp_path):
    plain = gzip.decompress(samples[1]["a.spz"])
    sh = np.tile(np.arange(128, 200, dtype=np.uint8), 9).tobytes()
    data = version_4(plain[:12] + b"\x04" + plain[13 : 16 + 9 * 20] + sh, 9, [9, 1, 3, 3, 4, 72])
    (tmp_path / "a.spz").write_bytes(data)
    assert (128 * load_splats(tmp_path / "a.spz").features_rest[8].abs()).flatten().tolist() == [
        *range(45)
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"element vertex 9", b"element vertex 999999999999", "limit"),
        (b"element chunk 1", b"element chunk 0", "0 'chunk' rows where 1"),
        (b"element chunk", b"element other", "without its 'chunk'"),
        (b"element sh 9", b"element sh 8", "8 'sh' rows"),
        (b"uint packed_scale", b"float packed_scale", "packed_scale"),
        (b"max_scale_y", b"max_other_y", "max_scale_y"),
        (b"property uchar f_rest_8\n", b"", "8 SH properties"),
    ],
)
def test_a_bad_compressed_header(samples, tmp_path, old, new, message):
    refused(
        tmp_path / "a.compressed.ply", samples[1]["a.compressed.ply"].replace(old, new), message
    )


def test_a_compressed_ply_from_before_colour_bounds(samples, tmp_path):
    elements = ply_elements.read_elements(samples[0] / "a.compressed.ply")
    chunk = elements["chunk"]
    elements["chunk"] = np.array([chunk[0].item()[:12]], chunk.dtype.descr[:12])
    write_elements(tmp_path / "old.ply", elements)
    red = 0.5 + 0.28209479 * load_splats(tmp_path / "old.ply").features_dc[:, 0, 0]
    assert np.allclose(255 * red.numpy(), elements["vertex"]["packed_color"] >> 24, atol=0.01)


def test_counts_are_checked_against_memory(samples, monkeypatch):
    monkeypatch.setattr(packing, "available_ram", lambda: 100)
    with pytest.raises(UserError, match=r"9 Gaussians, which need .* is available"):
        load_splats(samples[0] / "a.spz")


def test_names_that_are_no_splat_file(samples, tmp_path):
    refused(tmp_path / "a.obj", b"", r"must end in .*\.spz")
    refused(tmp_path / "a.splat", samples[1]["a.ply"][:320], "rename")
    for ending in STEPS:
        with pytest.raises(UserError, match=r"Cannot read .*absent"):
            load_splats(tmp_path / f"absent{ending}")


def test_nans_are_dropped_and_infinite_opacity_is_kept(samples, tmp_path, caplog):
    rows = np.array(ply_elements.read_elements(samples[0] / "a.ply")["vertex"])
    rows["f_rest_3"][1], rows["y"][4] = np.nan, np.inf
    rows["opacity"][0], rows["scale_2"][0] = np.inf, -np.inf
    write_elements(tmp_path / "a.ply", {"vertex": rows})
    read = load_splats(tmp_path / "a.ply")
    assert "dropped 2 Gaussians" in caplog.text
    assert read.xyz[:, 0].tolist() == np.delete(rows["x"], [1, 4]).tolist()
    assert read.opacity[0].sigmoid() == 1


@pytest.mark.parametrize("ending", list(STEPS))
def test_nans_are_never_written(tmp_path, ending):
    source = random_gaussians(5)
    source.scaling[3, 1] = torch.nan
    with pytest.raises(UserError, match="not written"):
        save_splats(tmp_path / f"a{ending}", source)
    assert list(tmp_path.iterdir()) == []


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(["a.compressed.ply", "a.splat", "a.spz", "v4.spz"]),
    st.lists(st.tuples(st.integers(0, 1200), st.binary(min_size=1, max_size=4)), max_size=4),
)
def test_any_damage_gives_finite_gaussians_or_a_message(samples, name, patches):
    folder, files = samples
    data = bytearray(gzip.decompress(files[name]) if name == "a.spz" else files[name])
    for place, patch in patches:
        data[place % len(data) : place % len(data) + len(patch)] = patch
    path = folder / f"damaged-{name}"
    path.unlink(missing_ok=True)
    path.write_bytes(gzip.compress(data) if name == "a.spz" else data)
    try:
        read = load_splats(path)
    except UserError as error:
        assert path.name in str(error)
    else:
        assert all(values.isfinite().all() for values in read)
