import numpy as np
import pytest
import torch

from scene import GaussianModel
from scene.formats.ply_elements import write_points
from scene.gaussian_model import BasicPointCloud
from scene.loading.start import distinct_rows
from scene.readers import colmap
from tests.support.loading import load

CLOUD = np.random.default_rng(0).normal(size=(2000, 3))


def first_gaussians(points):
    model = GaussianModel(0, device="cpu")
    model.create_from_pcd(BasicPointCloud(points, np.zeros_like(points)), (), 1.0)
    return model.raw()


@pytest.mark.parametrize("rounding", [0, 1e-7, 2e-5])
@pytest.mark.parametrize(("times", "part"), [(2, 2000), (2, 400), (4, 20), (10, 2000), (10, 600)])
def test_repeated_points_start_as_if_listed_once(times, part, rounding):
    copies = np.tile(CLOUD[:part], (times - 1, 1))
    copies += np.random.default_rng(1).uniform(-rounding, rounding, copies.shape)
    repeated = first_gaussians(np.concatenate([CLOUD, copies]))
    assert all(map(torch.equal, repeated, first_gaussians(CLOUD)))


def test_a_scene_drops_its_repeats(folder, tiny, clean):
    listed = (np.repeat(values, 4, axis=0) for values in (tiny.points, tiny.colors))
    write_points(folder / "sparse/0/points3D.ply", *listed)
    assert np.allclose(load(folder).points, clean.points, atol=1e-6)


def test_usual_pairs_and_a_dense_object_before_a_far_background_stay():
    for points in (
        np.concatenate([CLOUD, CLOUD[:100]]),
        np.concatenate([CLOUD, CLOUD[:900] / 1e4]),
    ):
        assert len(first_gaussians(points).xyz) == len(points)


def test_real_clouds_stay_whole(data_dir):
    models = sorted(data_dir.glob("**/sparse/0/points3D.bin"))
    assert models
    for model in models:
        if "scenes" in model.parts:
            assert distinct_rows(colmap.read_points(model.parent, []).xyz) == slice(None), model
