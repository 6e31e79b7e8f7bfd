import pytest
import torch

from diff_gaussian_rasterization import rasterization
from diff_gaussian_rasterization.geometry import covariance_matrices
from tests.support.backends import device_for, every_backend
from tests.support.dense import (
    COUNT,
    HEIGHT,
    WIDTH,
    Dense,
    assert_close,
    assert_same,
    loss_of,
    small_scene,
)


class Call:
    """Two cameras, and quaternions that are not of unit length."""

    def __init__(self, backend="reference"):
        self.backend, self.scene = backend, small_scene(device_for(backend), off_centre=(0.05, 0.0))
        scene, (fx, fy, cx, cy) = self.scene, self.scene.lens
        self.second = small_scene(device_for(backend), angle=2.0).pose
        scene.opacities.data[::5] = 1.0
        self.quats = (2.5 * scene.rotations).detach().requires_grad_()
        self.leaves = scene.leaves | {"rotations": self.quats, "second": self.second}
        scene.rotations = torch.nn.functional.normalize(self.quats, dim=1)
        self.Ks = scene.means.new_tensor([[[fx, 0, cx], [0, fy, cy], [0, 0, 1]]] * 2)

    def __call__(self, colors=None, **options):
        s = self.scene
        given = (
            s.means,
            self.quats,
            s.scales,
            s.opacities[:, 0],
            s.features if colors is None else colors,
        )
        viewmats = options.pop("viewmats", torch.stack([s.pose, self.second]))
        return rasterization(
            *given, viewmats, self.Ks, WIDTH, HEIGHT, backend=self.backend, **options
        )

    def dense(self, **options):
        return [
            Dense(self.scene, pose, cap=0.999, **options) for pose in (self.scene.pose, self.second)
        ]

    def check(self, ours, images, dense):
        expected = [torch.stack(x).permute(0, 2, 3, 1) for x in (images, [d.alpha for d in dense])]
        assert_same(ours[:2], expected, self.leaves)
        return loss_of(expected)


@every_backend
@pytest.mark.parametrize("mode", ["RGB", "D", "ED", "RGB+D", "RGB+ED"])
def test_render_modes(backend, mode):
    call = Call(backend)
    dense = call.dense()
    parts = {
        "RGB": lambda d: d.color(degree=2),
        "D": lambda d: d.depth,
        "ED": lambda d: d.depth / d.alpha.clamp_min(1e-10),
    }
    images = [torch.cat([parts[part](d) for part in mode.split("+")]) for d in dense]
    backgrounds = call.scene.background.expand(2, 3)
    call.check(
        call(call.scene.sh, sh_degree=2, render_mode=mode, backgrounds=backgrounds), images, dense
    )


@every_backend
@pytest.mark.parametrize("colors", ["degree 4", "one", "three", "by camera"])
def test_colours(backend, colors):
    call = Call(backend)
    s, dense = call.scene, call.dense(dilation=0.1, compensated=True)
    options = {"eps2d": 0.1, "rasterize_mode": "antialiased"}
    if colors == "degree 4":
        ours = call(s.sh, sh_degree=4, backgrounds=s.background.expand(2, 3), **options)
        images = [d.color(degree=4) for d in dense]
    elif colors == "by camera":
        values = torch.stack(s.features.chunk(2, dim=1))
        ours, images = call(values, **options), [d.blend(x) for d, x in zip(dense, values)]
    else:
        values = s.features[:, : 1 if colors == "one" else 3]
        ours, images = call(values, **options), [d.blend(values) for d in dense]
    call.check(ours, images, dense)


@every_backend
@pytest.mark.parametrize("packed", [False, True])
def test_what_the_default_strategy_reads(backend, packed):
    call = Call(backend)
    radii = call(packed=False)[2]["radii"]
    ours = call(packed=packed, absgrad=True, far_plane=5.0, radius_clip=4)
    meta = ours[2]
    meta["means2d"].retain_grad()
    shown = (radii > 4) & (torch.stack([d.z for d in call.dense()]) <= 5)
    assert 0 < shown.sum() < (radii > 4).sum() < 2 * COUNT
    dense = [call.dense(hidden=~each)[index] for index, each in enumerate(shown)]
    loss = call.check(ours, [d.blend(call.scene.features) for d in dense], dense)

    def as_listed(rows):
        return (
            rows[shown]
            if packed
            else (rows.movedim((0, 1), (-2, -1)) * shown).movedim((-2, -1), (0, 1))
        )

    in_pixels = call.Ks.new_tensor([2 / WIDTH, 2 / HEIGHT])
    signed, absolute = (torch.stack(x) * in_pixels for x in zip(*(d.pulls(loss) for d in dense)))
    assert_close(meta["means2d"], as_listed(torch.stack([d.centres for d in dense])))
    assert_close(meta["means2d"].grad, as_listed(signed))
    assert_close(meta["means2d"].absgrad, as_listed(absolute))
    assert torch.equal(meta["radii"], as_listed(radii))
    assert (meta["width"], meta["height"], meta["n_cameras"]) == (WIDTH, HEIGHT, 2)
    ids = meta["camera_ids"], meta["gaussian_ids"]
    assert torch.equal(torch.stack(ids, 1), shown.nonzero()) if packed else ids == (None, None)


@pytest.mark.parametrize("with_alpha", [False, True])
def test_a_loss_on_the_projected_centres_reaches_the_means(with_alpha):
    call = Call()
    (_, alphas, meta), dense = call(packed=False), call.dense()
    centres = torch.stack([d.centres for d in dense])
    expected = [centres, torch.stack([d.alpha[0, ..., None] for d in dense])]
    assert_same(
        [meta["means2d"], alphas][: 1 + with_alpha], expected[: 1 + with_alpha], call.leaves
    )


def test_fixed_means_and_a_skew_change_nothing_that_the_strategy_reads():
    def centres(call):
        colors, _, meta = call()
        meta["means2d"].retain_grad()
        colors.square().sum().backward()
        return torch.cat([meta["means2d"], meta["means2d"].grad])

    odd = Call()
    odd.Ks[:, 0, 1] = 5
    odd.scene.means, odd.scene.pose, odd.second = (
        x.detach() for x in (odd.scene.means, odd.scene.pose, odd.second)
    )
    assert_close(centres(odd), centres(Call()))


def test_covariances_and_the_radii_of_later_versions():
    call = Call()
    usual = call(packed=False)
    covars = covariance_matrices(call.scene.scales, call.scene.rotations)
    call.quats = call.scene.scales = None
    with torch.no_grad():
        later = call(packed=False, covars=covars, version="1.5", with_ut=False, absgrad=True)
    assert_close(later[0], usual[0])
    assert later[2]["radii"].shape == (2, COUNT, 2)
    assert (later[2]["radii"] >= usual[2]["radii"][..., None]).all()


@pytest.mark.parametrize(
    "option",
    [
        {"camera_model": "fisheye"},
        {"sparse_grad": True},
        {"distributed": True},
        {"tile_size": 8},
        {"near_plane": 0.0},
        {"render_mode": "RGBD"},
        {"rasterize_mode": "smooth"},
        {"sh_degree": 5},
        {"with_ut": True},
        {"radial_coeffs": torch.ones(2, 6)},
        {"rolling_shutter": "top to bottom"},
        {"viewmats": torch.ones(1, 2, 4, 4)},
        {"backgrounds": torch.ones(2, 3)},
        {"colors": torch.ones(3, COUNT, 3)},
        {"unheard_of": 1},
    ],
    ids=lambda option: next(iter(option)),
)
def test_what_is_not_served_is_named(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        Call()(**option)
