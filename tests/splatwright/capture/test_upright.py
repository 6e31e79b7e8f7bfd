from dataclasses import replace

import numpy as np
import pytest

from scene.geometry import rotation_about
from splatwright.capture.photo_input import PreparedPhoto
from splatwright.capture.solver.records import Part
from splatwright.capture.upright import gps_positions, upright

TURN = rotation_about(np.array([0.7, -1.9, 0.4]))


def camera(heading, pitch):
    """World to camera, in a world with y down. A pitch of 90 degrees looks straight down."""
    return rotation_about(np.radians([pitch, 0, 0])) @ rotation_about(np.radians([0, -heading, 0]))


def flight(headings):
    return [
        ((20.0 * strip, -30, 10.0 * step), camera(heading, 90))
        for strip, heading in enumerate(headings)
        for step in range(8)
    ]


PATHS = {
    "orbit": [(-30 * camera(a, 35)[2], camera(a, 35)) for a in range(0, 200, 20)],
    "wall": [((8.0 * step, step % 3, 0), camera(0, 0)) for step in range(12)],
    "strips": flight([0, 180, 0]),
    "there and back": flight([0, 180, 0, 180, 0, 0])[::8],
    "one heading": flight([0, 0, 0]),
    "one strip": flight([0]),
}


def solved(path):
    """The true centres, and a part in another frame. Each camera sees a point 30 m ahead."""
    centres, rotations = (np.array(column, float) for column in zip(*PATHS[path]))
    each, points = np.arange(len(centres)), centres + 30 * rotations[:, 2]
    moved = (0.07 * values @ TURN.T + 5 for values in (centres, points))
    return centres, Part(list(map(str, each)), [], rotations @ TURN.T, *moved, [], each, each, [])


@pytest.mark.parametrize("path", PATHS)
def test_up_is_along_minus_y(path):
    part, in_metres = upright(solved(path)[1], {})
    truth = np.array([rotation for _, rotation in PATHS[path]])
    assert not in_metres and np.abs(part.rotations[..., 1] - truth[..., 1]).max() < 0.02
    ahead = np.einsum("nij,nj->ni", part.rotations, part.points - part.centres)
    assert np.allclose(ahead, [0, 0, ahead[0, 2]]) and np.allclose(np.linalg.det(part.rotations), 1)


def test_the_scale_is_colmaps_unless_the_near_plane_would_cut_the_subject():
    part = solved("orbit")[1]
    low, high = np.percentile(upright(part, {})[0].centres, [10, 90], axis=0)
    assert np.linalg.norm(high - low) == pytest.approx(10)
    close = upright(replace(part, points=part.centres + part.rotations[:, 2] / 1000), {})[0]
    assert np.linalg.norm(close.points - close.centres, axis=1) == pytest.approx(2)


@pytest.mark.parametrize("has_altitude", [True, False])
@pytest.mark.parametrize("path", PATHS)
def test_gps_gives_metres_east_and_north_despite_a_wild_fix(path, has_altitude):
    centres, part = solved(path)
    fixes = centres + np.random.default_rng(0).normal(0, 0.3, centres.shape)
    fixes[2] += 4000
    # At 60 degrees north, astride the date line.
    degrees = [(60 + z / 111_412, (x / 55_800 + 360) % 360 - 180) for x, _, z in fixes]
    photos = [
        PreparedPhoto(name, (), gps, altitude=100 - y if has_altitude else None)
        for name, gps, y in zip(part.names, degrees, fixes[:, 1])
    ]
    part, in_metres = upright(part, gps_positions(photos)[1])
    assert in_metres
    assert np.abs(part.centres - part.centres.mean(0) - centres + centres.mean(0)).max() < 1
    assert np.abs(part.rotations - [rotation for _, rotation in PATHS[path]]).max() < 0.04


@pytest.mark.parametrize(("size", "noise"), [(0, 0), (0.05, 0), (0.05, 4), (1, 15)])
def test_gps_that_spreads_too_little_is_not_used(size, noise):
    centres, part = solved("orbit")
    fixes = size * centres + np.random.default_rng(0).normal(0, noise, centres.shape)
    assert not upright(part, dict(zip(part.names, fixes)))[1]


def test_rough_gps_over_a_wide_area_gives_metres_but_no_tilt():
    centres, part = solved("strips")
    fixes = centres + np.random.default_rng(0).normal(0, 8, centres.shape)
    fixes[:, 1] += 0.4 * centres[:, 2]  # The altitude drifts.
    part, in_metres = upright(part, dict(zip(part.names, fixes)))
    assert in_metres and np.ptp(part.centres[:, 1]) < 0.01
    assert np.ptp(part.centres[:, 2]) == pytest.approx(70, rel=0.15)
