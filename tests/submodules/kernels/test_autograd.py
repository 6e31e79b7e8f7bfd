"""The native stages under autograd, against the original's recorded calls and the reference."""

import numpy as np
import pytest
import torch

from diff_gaussian_rasterization import reference
from diff_gaussian_rasterization.calls import RasterInputs
from diff_gaussian_rasterization.geometry import covariance_matrices
from diff_gaussian_rasterization.native import autograd
from diff_gaussian_rasterization.native.shots import shots_of
from diff_gaussian_rasterization.native.structs import DTYPES, allocate, download, struct, upload
from diff_gaussian_rasterization.native.workspace import Workspace
from diff_gaussian_rasterization.reference.renderer import activate, view_settings
from tests.support.splats import (
    GOLDEN_CALLS,
    golden_call,
    orbit_view,
    random_gaussians,
    relative_error,
)

BACKGROUND = (0.2, 0.7, 0.4)
IMAGES = ("color", "depth", "alpha")
TOLERANCE = 1e-3  # one pixel on the other side of the alpha cutoff moves a gradient about this much


def make_inputs(count, **options):
    raw = random_gaussians(count, **options)
    return activate(raw, means2D=torch.zeros_like(raw.xyz))


def run(rasterize, inputs, view, device, images=IMAGES, degree=3, antialiasing=False, **changes):
    """The outputs and the inputs' gradients under seeded upstream gradients, on the CPU."""
    leaves = RasterInputs._make(
        None if values is None else values.detach().to(device).contiguous().requires_grad_()
        for values in inputs
    )
    settings = view_settings(view, BACKGROUND, degree, leaves.means3D, antialiasing)
    settings = settings._make(v.contiguous() if torch.is_tensor(v) else v for v in settings)
    outputs = rasterize(leaves, settings._replace(**changes))
    generator = torch.Generator().manual_seed(1)
    loss = sum(
        (image * torch.randn(image.shape, generator=generator).to(device)).sum()
        for image in (getattr(outputs, name) for name in images)
    )
    if loss.requires_grad:
        loss.backward()
    results = outputs._asdict()
    for name, leaf in leaves._asdict().items():
        if leaf is not None:
            results[name] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    return {name: values.detach().cpu() for name, values in results.items() if values is not None}


def run_native(stages, inputs, view, **options):
    def rasterize(leaves, settings):
        return autograd.rasterize(stages, leaves, settings)

    return run(rasterize, inputs, view, stages.device, **options)


def assert_matches_reference(stages, inputs, view, tolerance=TOLERANCE, **options):
    ours = run_native(stages, inputs, view, **options)
    expected = run(reference.rasterize, inputs, view, "cpu", **options)
    radii = ours.pop("radii"), expected.pop("radii")
    assert (radii[0] != radii[1]).sum() <= len(radii[0]) // 500  # rounding, just at a whole number
    errors = {name: relative_error(ours[name], expected[name]) for name in expected}
    assert all(error < tolerance for error in errors.values()), errors


@pytest.mark.parametrize("name", GOLDEN_CALLS)
def test_golden_calls(stages, data_dir, name):
    inputs, settings, saved = golden_call(data_dir, name, stages.device)
    settings = settings._make(v.contiguous() if torch.is_tensor(v) else v for v in settings)
    outputs = autograd.rasterize(stages, inputs, settings)
    outputs.color.backward(saved["grad_image"])
    assert torch.equal(outputs.radii, saved["radii"])
    assert relative_error(outputs.color, saved["image"]) < 1e-4
    for field, leaf in inputs._asdict().items():
        if leaf is not None:
            assert relative_error(leaf.grad, saved[f"grad_{field}"]) < TOLERANCE, field


@pytest.mark.parametrize("size", [(1, 1), (7, 5), (37, 29), (64, 32), (131, 17), (9, 70)])
def test_image_sizes(stages, size):
    assert_matches_reference(stages, make_inputs(150, seed=size[0]), orbit_view(0.7, *size))


@pytest.mark.parametrize("count", [0, 1, 33])
def test_few_gaussians(stages, count):
    assert_matches_reference(stages, make_inputs(count), orbit_view())


@pytest.mark.parametrize(
    "options",
    [
        {"degree": 0},
        {"degree": 1, "antialiasing": True},
        {"degree": 2, "scale_modifier": 0.6},
        {"images": ["color"]},
        {"images": ["depth"]},
        {"images": ["alpha"]},
        {"near": 3.9},
    ],
    ids=str,
)
def test_settings(stages, options):
    assert_matches_reference(stages, make_inputs(120, seed=3), orbit_view(), **options)


def test_off_centre_camera_inside_the_scene(stages):
    view = orbit_view(2.0, 45, 40, distance=0.6, off_centre=(0.25, -0.2))
    assert_matches_reference(stages, make_inputs(300, size=0.08), view)


def test_precomputed_colours_and_covariances(stages):
    inputs = make_inputs(100, seed=5)
    upper = torch.triu_indices(3, 3)
    covariances = covariance_matrices(inputs.scales, inputs.rotations)[:, upper[0], upper[1]]
    colors = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))
    changes = dict.fromkeys(("dc", "shs", "scales", "rotations"))
    inputs = inputs._replace(colors=colors, covariances=covariances, **changes)
    assert_matches_reference(stages, inputs, orbit_view())


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize(("stored", "used"), [(0, 0), (1, 1), (2, 1), (4, 3)])
def test_sh_rows_of_any_width(stages, stored, used, separate):
    inputs = make_inputs(163, sh_degree=stored)
    if not separate:
        inputs = inputs._replace(dc=None, shs=torch.cat([inputs.dc, inputs.shs], dim=1))
    assert_matches_reference(stages, inputs, orbit_view(distance=1.5), degree=used)


def crowd(opacity):
    """Faint Gaussians fill many segments of a patch, and opaque ones stop it early."""
    inputs = make_inputs(5000, size=0.1)
    return inputs._replace(opacities=torch.full_like(inputs.opacities, opacity))


@pytest.mark.parametrize("opacity", [0.02, 0.999])
def test_long_lists(stages, opacity):
    assert_matches_reference(stages, crowd(opacity), orbit_view(0.1, 40, 24), tolerance=3e-3)


@pytest.mark.parametrize("images", [IMAGES, ["color"]], ids=["all", "color"])
@pytest.mark.parametrize("opacity", [0.02, 0.1, 0.999])
def test_teams_of_warps_blend_as_single_warps_do(cuda_stages, monkeypatch, opacity, images):
    def draw(most_long_tiles):
        workspace = Workspace(cuda_stages)
        workspace.lists.most_long_tiles = most_long_tiles
        monkeypatch.setattr(autograd, "borrow", lambda *_: workspace)
        results = run_native(cuda_stages, crowd(opacity), orbit_view(0.1, 43, 37), images=images)
        del results["radii"]
        return results, download("Counters", workspace.lists._memory[:256]).long_tiles

    (alone, none), (mixed, some), (teams, most) = draw(1), draw(4), draw(64)
    assert 0 == none < some < most
    for results in (mixed, teams):
        errors = {name: relative_error(results[name], alone[name]) for name in alone}
        assert all(error < 1e-4 for error in errors.values()), errors


def test_needles_across_many_tiles(stages):
    inputs = make_inputs(40, size=0.01)
    inputs = inputs._replace(scales=inputs.scales * torch.tensor([40.0, 1, 1]))
    assert_matches_reference(stages, inputs, orbit_view(0.3, 530, 270), tolerance=5e-3)


def test_equal_depths_blend_in_the_order_of_their_indices(stages):
    inputs = make_inputs(2500, size=0.3)
    flat = inputs.means3D * torch.tensor([1.0, 1.0, 0.0])
    assert_matches_reference(stages, inputs._replace(means3D=flat), orbit_view(0.0, 16, 16))


@pytest.mark.parametrize("planes", [2, 40, 10**6])
@pytest.mark.parametrize("count", [700, 6500])
def test_tiles_are_sorted_however_their_depths_crowd(cuda_stages, count, planes):
    """Long slabs are sorted in device memory, and by a network if very many depths are equal."""
    generator = torch.Generator().manual_seed(planes)
    depths = 2 + torch.randint(planes, (count,), generator=generator) / planes
    depths[:3] = torch.tensor([0.3, 900.0, 1e6])
    splats = np.zeros(count, DTYPES["Splat"])
    splats["a"] = splats["d"] = 1
    splats["x"][::9] = splats["box"][::9, 0] = splats["box"][::9, 1] = 32  # in the second tile
    keys = depths.to(cuda_stages.device)
    stored = allocate("Splat", count, keys.device)
    shot, status = (allocate(name, 1, keys.device, zero=True) for name in ("Shot", "Status"))
    upload(splats, stored)
    upload(shots_of([orbit_view(0, 40, 8)]), shot)
    given = struct("Splats", keys=keys, splats=stored, count=count)
    frame = struct("FrameJob", splats=given, shot=shot, status=status, max_width=40, max_height=8)
    lists = cuda_stages.tile_lists()
    lists.prepare(frame)
    lists.bin(frame)
    start = lists._addresses["by_tile"] - lists._memory.data_ptr()
    order = lists._memory[start : start + 8 * count].view(torch.int32)[1::2]
    assert order.tolist() == np.lexsort([depths, splats["x"]]).tolist()


@pytest.mark.parametrize("field", ["means3D", "opacities", "scales", "rotations", "shs"])
@pytest.mark.parametrize("rubbish", [float("nan"), float("inf")])
def test_non_finite_gaussians_are_left_out(stages, field, rubbish):
    inputs = make_inputs(60)
    getattr(inputs, field)[:10] = rubbish
    ours = run_native(stages, inputs, orbit_view())
    rest = RasterInputs._make(None if values is None else values[10:] for values in inputs)
    assert torch.equal(ours["color"], run_native(stages, rest, orbit_view())["color"])
    assert all(values.isfinite().all() for values in ours.values())
    assert not ours["radii"][:10].any()


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e4, 1e15, 1e30])
def test_extreme_sizes_give_a_finite_image(stages, scale):
    inputs = make_inputs(40)
    inputs.scales[:20] = scale
    inputs.scales[:10, 1:] = 0
    inputs.rotations[::7] = 0
    ours = run_native(stages, inputs, orbit_view())
    assert all(ours[name].isfinite().all() for name in IMAGES)


@pytest.mark.parametrize(("pairs", "segments"), [(4, 10_000), (100_000, 2)])
def test_an_overflowing_call_is_repeated(cuda_stages, monkeypatch, pairs, segments):
    workspace = Workspace(cuda_stages)
    monkeypatch.setattr(autograd, "borrow", lambda *_: workspace)
    lists = workspace.lists
    lists.pair_capacity, lists.segment_capacity = pairs, segments
    assert_matches_reference(cuda_stages, make_inputs(200), orbit_view())
    assert lists.pair_capacity > 4
    assert lists.segment_capacity > 2


def test_calls_that_overlap_or_repeat_keep_apart(stages):
    inputs = RasterInputs._make(
        None if v is None else v.to(stages.device).contiguous() for v in make_inputs(80)
    )
    opacities = inputs.opacities.requires_grad_()

    def image(angle):
        settings = view_settings(orbit_view(angle), BACKGROUND, 3, opacities.detach())
        return autograd.rasterize(stages, inputs, settings).color

    def gradient(color):
        return torch.autograd.grad(color.square().sum(), opacities)[0]

    one_by_one = [gradient(image(angle)) for angle in range(4)]
    for _ in range(3):
        with torch.inference_mode():
            unrelated = image(9)
        together = [image(angle) for angle in range(4)]
        assert not torch.equal(unrelated, together[-1])
        for color, expected in zip(together, one_by_one, strict=True):
            assert relative_error(gradient(color), expected) < 1e-5


def test_backward_twice_after_the_image_was_changed_in_place(stages):
    inputs = RasterInputs._make(
        None if v is None else v.to(stages.device).contiguous() for v in make_inputs(100)
    )
    opacities = inputs.opacities.requires_grad_()
    settings = view_settings(orbit_view(), BACKGROUND, 3, opacities.detach(), False)
    settings = settings._make(v.contiguous() if torch.is_tensor(v) else v for v in settings)
    color = autograd.rasterize(stages, inputs, settings).color
    (first,) = torch.autograd.grad(color.sum(), opacities, retain_graph=True)
    (second,) = torch.autograd.grad(color.mul_(2).sum(), opacities)
    assert relative_error(second, 2 * first) < 1e-5
