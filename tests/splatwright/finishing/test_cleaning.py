from copy import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize

from diff_gaussian_rasterization.appearance import apply_appearance
from diff_gaussian_rasterization.backends import choose
from diff_gaussian_rasterization.fused.raw import RawGaussians
from diff_gaussian_rasterization.sh import rgb_to_sh
from splatwright.evaluation.views import compare_views
from splatwright.finishing.cleaning import find_floaters
from splatwright.finishing.contribution import importance
from splatwright.finishing.editing import training_views
from tests.support.outdoors import SKY_RADIUS, camera_at, truth
from tests.support.splats import random_gaussians

AWAY = [
    camera_at([far * np.cos(turn), far * np.sin(turn), high])
    for turn in np.arange(0.5, 6.2, 1.3)
    for far, high in ((5.5, 2.6), (3.6, 2.6), (5.0, 1.2))
]


def without(raw, mask):
    return raw.map(lambda values: values[~torch.as_tensor(mask)])


def held_out_psnr(raw, model, training):
    compared = compare_views(training.renderer(raw), model.scene().test_views, model.background)
    return np.mean([view.psnr() for view in compared])


def away_psnr(raw, training):
    renderer = training.renderer(raw)
    images = [renderer.render(camera, (0, 0, 0)).color.permute(1, 2, 0) for camera in AWAY]
    errors = [(image.clamp(0, 1).numpy() - truth(c)) ** 2 for image, c in zip(images, AWAY)]
    return np.mean([-10 * np.log10(error.mean()) for error in errors])


def planted(kind, count, seed):
    """Floaters in the air, within the ring of cameras and beyond it."""
    random = np.random.default_rng(seed)
    clump = 10 if kind == "clumps" else 1
    turn, far, high = random.uniform([0, 1.8, -0.3], [6.3, 5, 3], (count // clump, 3)).T
    xyz = np.column_stack([far * np.cos(turn), far * np.sin(turn), high]).repeat(clump, 0)
    colors = random.random((count // clump, 3)).repeat(clump, 0)
    if kind == "sky-coloured":
        colors[:] = [0.55, 0.65, 0.85]
    logit, size = (-1.5, 0.2) if kind == "fog" else (2.0, 0.08)
    floaters = random_gaussians(count, sh_degree=1)
    return floaters._replace(
        xyz=torch.tensor(xyz + random.normal(0, 0.05, xyz.shape)).float(),
        features_dc=rgb_to_sh(torch.tensor(colors).float())[:, None],
        features_rest=0 * floaters.features_rest,
        opacity=torch.full((count, 1), logit),
        scaling=torch.tensor(random.normal(np.log(size), 0.3, (count, 3))).float(),
    )


@pytest.mark.parametrize(
    ("seed", "kind"), list(enumerate(["solid", "fog", "clumps", "sky-coloured"]))
)
def test_planted_floaters_go(outdoors, training, seed, kind):
    model, floaters = outdoors.gaussians(), planted(kind, 100, seed)
    raw = RawGaussians(*map(torch.cat, zip(model, floaters)))
    found = find_floaters(raw, training)
    cleaned = without(raw, found)
    assert found[-100:].mean() >= 0.9
    assert away_psnr(cleaned, training) >= away_psnr(raw, training) + 1


def with_twenty_hidden(raw):
    """The first twenty move into the ball, behind a shell: so short a run leaves it translucent."""
    raw.xyz[:20] = 0.1 * normalize(raw.xyz[:20])
    raw.scaling[:20], raw.opacity[:20] = -4, -2
    shell = planted("solid", 200, 0)
    shell.xyz[:] = 0.3 * normalize(torch.tensor(np.random.default_rng(0).normal(size=(200, 3))))
    return RawGaussians(*map(torch.cat, zip(raw, shell)))


@pytest.mark.parametrize("has_photos", [True, False])
def test_a_sound_model_keeps_its_score_and_its_sky(outdoors, training, has_photos):
    raw = with_twenty_hidden(outdoors.gaussians())
    views = [view if has_photos else replace(view, photo=None) for view in training.views]
    found = find_floaters(raw, replace(training, views=views))
    before, after = (held_out_psnr(r, outdoors, training) for r in (raw, without(raw, found)))
    assert found[:20].all() and before > 25 and after >= before - 0.05

    def sky_cover(gaussians):
        renderer = training.renderer(without(gaussians, gaussians.xyz.norm(dim=1) < SKY_RADIUS / 2))
        return sum(renderer.render(c, (0, 0, 0), depth_and_alpha=True).alpha.mean() for c in AWAY)

    assert sky_cover(without(raw, found)) > 0.98 * sky_cover(raw) > 0.7 * len(AWAY)


def vignetted(image):
    return apply_appearance(image, [0.2, *[0] * 12, -0.8, 0])


def with_passers_by(image):
    for left, top in torch.randint(0, 32, (2, 2)).tolist():
        image[:, top : top + 24, 2 * left : 2 * left + 8] = torch.rand(3, 1, 1)
    return image


@pytest.mark.parametrize(
    ("flawed", "learned"), [(vignetted, vignetted), (with_passers_by, torch.clone)]
)
def test_a_flaw_of_the_photos_is_no_floater(outdoors, training, tmp_path, flawed, learned):
    torch.manual_seed(0)
    views = [replace(view, photo=tmp_path / view.photo.name) for view in training.views]
    for plain, view in zip(training.views, views):
        photo = torch.tensor(np.array(Image.open(plain.photo))).permute(2, 0, 1) / 255
        pixels = (255 * flawed(photo).clamp(0, 1)).round().byte()
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(view.photo)
    raw, model = outdoors.gaussians(), copy(outdoors)
    model.shown = lambda view, frame: learned(frame.color)
    found = find_floaters(raw, training_views(model, views, training.choice))
    before, after = (held_out_psnr(r, outdoors, training) for r in (raw, without(raw, found)))
    assert after >= before - 0.05


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_importance_is_the_change_that_removal_makes(training, backend):
    raw = random_gaussians(12, size=0.15)
    views = [*training.views[:1] * 100, replace(training.views[0], near=99.0)]  # one sees nothing
    training = replace(training, views=views, choice=choose(backend, "cpu"))

    def picture(gaussians):
        frame = training.renderer(gaussians).render(
            views[0].pinhole, (0, 0, 0), depth_and_alpha=True
        )
        return torch.cat([frame.color, frame.alpha])

    true = [
        (picture(without(raw, np.arange(12) == i)) - picture(raw)).square().sum() for i in range(12)
    ]
    assert torch.allclose(importance(raw, training) / 100, torch.stack(true), rtol=0.45)
