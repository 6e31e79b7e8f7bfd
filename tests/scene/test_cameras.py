import copy
import json
import pickle
import weakref
from argparse import Namespace
from collections import OrderedDict
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from scene import GaussianModel, Scene
from scene.cameras import Camera, MiniCam
from scene.errors import UserError
from scene.projection import getProjectionMatrix, getWorld2View2
from scene.storage.files import atomic_write
from tests.support.loading import camera_of, load
from tests.support.scenes import make_scene, ring_pose

R, POSITION = ring_pose(1.0)
POSE = (7, R, -R.T @ POSITION, 0.9, 0.7)


def picture_camera(image=None, depth_params=None, depth=None, **options):
    image = image or Image.fromarray(make_scene(views=1).photos[0].pixels)
    return Camera((24, 18), *POSE, depth_params, image, depth, "a.png", 3, **options)


def test_the_matrices_are_the_originals():
    camera = picture_camera(trans=np.array([1.0, 2, 3]), scale=2.0, device="cpu")
    centre = (POSITION + np.array([1, 2, 3])) * 2
    view = np.linalg.inv(np.block([[R, centre[:, None]], [np.eye(4)[3]]]))
    projection = np.diag([1 / np.tan(0.45), 1 / np.tan(0.35), 100 / 99.99, 0])
    projection[2, 3], projection[3, 2] = -1 / 99.99, 1
    assert np.allclose(camera.world_view_transform, view.T, atol=1e-6)
    assert np.allclose(camera.projection_matrix, projection.T)
    assert np.allclose(camera.full_proj_transform, (projection @ view).T, atol=1e-5)
    assert np.allclose(camera.camera_center, centre)
    assert np.allclose(getWorld2View2(R, POSE[2], [1, 2, 3], 2), view, atol=1e-6)
    assert np.allclose(getProjectionMatrix(0.01, 100, 0.9, 0.7), projection)
    assert (camera.colmap_id, camera.uid, camera.image_name) == (7, 3, "a.png")
    assert isinstance(camera, torch.nn.Module) and camera.world_view_transform.is_contiguous()
    mini = MiniCam(
        24, 18, 0.7, 0.9, 0.01, 100, camera.world_view_transform, camera.full_proj_transform
    )
    assert np.allclose(mini.camera_center, centre, atol=1e-5) and mini.FoVx == 0.9


def test_a_picture_with_alpha_depth_and_a_hidden_half():
    image, depth = Image.new("RGBA", (24, 18), (255, 0, 0, 51)), np.full((9, 12), 2.0)
    params = {"scale": 2.0, "offset": 1.0, "med_scale": 1.0}
    camera = picture_camera(image, params, depth, train_test_exp=True, is_test_view=True)
    assert camera.original_image[:, 0, 0].tolist() == [1, 0, 0]
    assert camera.alpha_mask[0, 0].tolist() == pytest.approx([0.2] * 12 + [0] * 12)
    assert camera.depth_reliable and camera.depth_mask.all()
    assert camera.invdepthmap.shape == (1, 18, 24) and (camera.invdepthmap == 5).all()
    assert not picture_camera(image, {**params, "scale": 6.0}, depth).depth_reliable


def test_the_older_form_keeps_its_floats():
    image, mask = torch.rand(3, 18, 24), torch.rand(1, 18, 24)
    keywords = dict(zip(["colmap_id", "R", "T", "FoVx", "FoVy"], POSE))
    for camera in (
        Camera(*POSE, image, mask, "a", 0),
        Camera(**keywords, image=image, gt_alpha_mask=mask, image_name="a", uid=0),
    ):
        assert torch.equal(camera.original_image.cpu(), image * mask)
        assert torch.equal(camera._planes().color, (255 * image * mask).round().byte())
        assert (camera.image_width, camera.image_height) == (24, 18)


@pytest.mark.parametrize("place", ["cpu", torch.device("cpu"), "disk", "auto", "cuda"])
def test_pixels_are_kept_after_their_first_use_except_on_disk(folder, clean, place, monkeypatch):
    monkeypatch.setattr("scene.cameras._loans", OrderedDict())  # other tests' would be ended first
    camera = camera_of(load(folder).train_views[0], data_device=place)
    assert camera.data_device == torch.device("cpu")
    assert torch.equal(camera.original_image, camera_of(clean.train_views[0]).original_image)
    Image.new("RGB", (48, 36)).save(camera.view.photo)
    assert camera.original_image.any() == (place != "disk")


@pytest.mark.parametrize("place", ["gpu", "cuda:99"])
def test_an_absent_data_device(place):
    with pytest.raises(UserError, match=place):
        picture_camera(data_device=place)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ("cuda", "cuda:0"),
        (torch.device("cuda:0"), "cuda:0"),
        ("auto", "cuda:0"),
        ("cpu", "cpu"),
        ("disk", "cpu"),
    ],
)
def test_data_device_on_a_gpu(place, expected):
    camera = picture_camera(data_device=place)
    assert camera.original_image.device == camera.alpha_mask.device == torch.device(expected)
    assert camera.full_proj_transform.is_cuda and camera.camera_center.is_cuda
    on_cpu = picture_camera(device="cpu").original_image
    assert torch.allclose(camera.original_image.cpu(), on_cpu)


def test_attributes_may_be_assigned_and_cameras_copied(clean):
    camera = copy.deepcopy(original := camera_of(clean.train_views[0]))
    camera.original_image, camera.world_view_transform = torch.zeros(1), torch.eye(4)
    assert camera.original_image.shape == (1,) and camera.world_view_transform.sum() == 4
    assert original.original_image.shape == (3, 36, 48)


def test_scene_starts_saves_and_loads_a_model(folder, clean, tmp_path):
    args = Namespace(source_path=folder, model_path=str(tmp_path / "model"), eval=True)
    scene = Scene(args, GaussianModel(2, device="cpu"), resolution_scales=[1.0, 2.0])
    full, half = scene.getTrainCameras(), scene.getTrainCameras(2.0)
    assert [camera.image_name for camera in full] == [camera.image_name for camera in half]
    assert [camera.uid for camera in half] == list(range(10))
    assert (full[0].image_width, half[0].image_width, len(scene.getTestCameras())) == (48, 24, 2)
    assert scene.cameras_extent == scene.gaussians.spatial_lr_scale == clean.extent
    scene.save(5)
    assert len(json.loads((tmp_path / "model/exposure.json").read_text())) == 10
    again = Scene(args, GaussianModel(2, device="cpu"), load_iteration=-1, shuffle=False)
    assert again.loaded_iter == 5 and again.getTrainCameras()[0].image_name == "001.png"
    assert np.array_equal(again.gaussians.get_xyz.detach(), clean.points)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "new/file"
    with atomic_write(path) as file:
        file.write(b"old")
    with pytest.raises(UserError, match="file: No space"), atomic_write(path) as file:
        file.write(b"new")
        raise OSError(28, "No space left on device")
    assert [child.read_bytes() for child in path.parent.iterdir()] == [b"old"]


EDITS = {
    "index": lambda read: read().__setitem__(..., 0),
    "view": lambda read: read()[0].T[2:].mul_(0),
    "data": lambda read: read().data.zero_(),
    "new data": lambda read: setattr(read(), "data", read() * 0),
    "numpy": lambda read: read().cpu().numpy().fill(0),
    "to": lambda read: read().to("cpu").zero_(),
    "no_grad": torch.no_grad()(lambda read: read().zero_()),
    "inference": torch.inference_mode()(lambda read: read().zero_()),
}
IMAGES = ["original_image", "alpha_mask", "invdepthmap", "depth_mask"]


def depth_camera(place="cpu"):
    image, depth = Image.new("RGB", (24, 18), "white"), np.ones((18, 24))
    return picture_camera(image, None, depth, data_device=place, device="cpu")


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_edits_in_place_are_kept(edit, place):
    for name in IMAGES:
        camera = depth_camera(place)
        EDITS[edit](partial(getattr, camera, name))
        for seen in (copy.deepcopy(camera), pickle.loads(pickle.dumps(camera)), camera, camera):
            assert not getattr(seen, name)[0, :, 2:].any()
            assert all(getattr(seen, other).all() for other in IMAGES if other != name)


@pytest.mark.parametrize("hold", [lambda t: t, lambda t: t[0], torch.detach, torch.Tensor.numpy])
def test_a_held_image_may_be_edited_later(hold):
    camera = depth_camera()
    with torch.inference_mode():
        image = camera.alpha_mask
    held = hold(image)
    del image
    assert depth_camera().alpha_mask.all() and camera.alpha_mask.all()
    held[...] = 0
    del held
    assert depth_camera().alpha_mask.all() and not camera.alpha_mask.any()
    camera.alpha_mask += 2
    assert (camera.alpha_mask == 2).all()


def test_images_that_are_only_read_are_not_kept():
    cameras, read = [depth_camera() for _ in range(20)], []
    weight = torch.ones(1, requires_grad=True)
    for camera in cameras:
        for name in IMAGES:
            (getattr(camera, name)[0] * weight).sum().backward()
            getattr(camera, name).clone().zero_()
            read.append(weakref.ref(getattr(camera, name)))
    assert sum(image() is not None for image in read) == 1
