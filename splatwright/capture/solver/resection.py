"""Places photos by the points that they see: RANSAC on three-point poses, many photos at once."""

import torch
from torch import Tensor

from splatwright.capture.solver import optics
from splatwright.capture.solver.arrays import (
    count_by,
    cross,
    evenly,
    random,
    starts,
    take,
    unit,
    where,
)
from splatwright.capture.solver.reconstruction import Reconstruction

FEWEST_POINTS = 12
_LEAST_SHARE = 0.25
_SCORED = 256
_SHARPNESS = 400  # It halves the credit at a twentieth of the tolerance.


def resect(
    model: Reconstruction,
    photos: Tensor,
    features: Tensor,
    point: Tensor,
    tolerance: float,
    samples: int,
    generator: torch.Generator,
) -> None:
    """Places those of `photos` that enough of their sorted `features` and points agree on."""
    graph = model.graph
    counts = count_by(graph.photo[features], len(graph.lens))
    picks, real = evenly(counts[photos], _SCORED)
    picks = (picks + starts(counts)[photos, None]).flatten()
    lens = graph.lens[photos]
    numbers = take(model.lenses, lens.repeat_interleave(_SCORED))
    xy, world = take(graph.xy, features[picks]), take(model.points, point[picks])
    world = world.view(3, len(photos), -1).transpose(0, 1)
    middle = world.median(2, keepdim=True).values
    world, kind = world - middle, graph.kind(features[picks])

    # A lens that no placed photo has shown yet is tried at several focal lengths.
    new = graph.free[0, lens] & (count_by(graph.lens[model.placed], graph.free.shape[1])[lens] == 0)
    zooms = (
        [0, *(sign * 0.15 * step for step in range(1, 9) for sign in (1, -1))] if new.any() else [0]
    )
    found = []
    for zoom in zooms:
        focal = model.lenses[0, lens] + zoom * new
        numbers[0] = focal.repeat_interleave(_SCORED)
        rays = optics.rays(xy, numbers, kind).view(3, len(photos), -1).transpose(0, 1)
        pose, score, inliers = _ransac(
            rays, world, real, tolerance / focal.exp(), samples, generator
        )
        found.append(torch.cat([pose.flatten(1), torch.stack([focal, score, inliers], 1)], 1))
    table = torch.stack(found)
    best = table[table[..., 13].argmax(0), torch.arange(len(photos), device=photos.device)]
    good = where(best[:, 14] >= (_LEAST_SHARE * real.sum(1)).clamp_min(FEWEST_POINTS))
    photos, pose = photos[good], best[good, :12].view(-1, 3, 4)
    model.placed[photos], model.rotations[photos] = True, pose[..., :3]
    model.centres[photos] = (middle[good] - pose[..., :3].mT @ pose[..., 3:])[..., 0]
    model.lenses[0].scatter_reduce_(0, lens[good], best[good, 12], "mean", include_self=False)


def _ransac(
    rays: Tensor,
    world: Tensor,
    real: Tensor,
    angle: Tensor,
    samples: int,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor, Tensor]:
    """For [photos, 3, n] rays and points: [photos, 3, 4] poses, their scores and their inliers."""
    picks = random(generator, len(real), 1, 3 * samples) * (real.sum(1)[:, None, None] - 0.01)
    triples = (t.gather(2, picks.long().expand(-1, 3, -1)) for t in (rays, world))
    poses = _three_point_poses(*(t.unflatten(2, (3, samples)).permute(2, 1, 0, 3) for t in triples))
    poses = poses.permute(3, 2, 4, 0, 1).flatten(1, 2)
    # In each ray's own frame a point lies at (0, 0, depth), and each of the three is linear.
    sideways = unit(cross(rays, rays.roll(1, 1) + 0.3, 1), 1)
    axes = torch.stack([sideways, cross(rays, sideways, 1), rays])
    lifted = torch.cat([world, torch.ones_like(world[:, :1])], 1)
    x, y, depth = poses.flatten(2) @ (axes[:, :, :, None] * lifted[:, None]).flatten(2, 3)
    reach = depth.clamp_min_(0).mul_(angle[:, None, None]).square_()
    credit = (1 - x.square_().addcmul_(y, y).div_(reach)).nan_to_num_(0).clamp_min_(0) * real[
        :, None
    ]
    # Close fits count for far more. On a plane, a mirrored tilt or a wrong focal length also keeps
    # every point within the tolerance.
    credit /= 1 + _SHARPNESS * (1 - credit)
    score, best = credit.sum(2).max(1)
    each = torch.arange(len(real), device=real.device)
    return poses[each, best], score, (credit[each, best] > 0).sum(1).float()


def _three_point_poses(rays: Tensor, world: Tensor) -> Tensor:
    """Grunert's solution: [3, 4, 4 roots, ...] poses for [3 points, 3, ...]; NaN without a root."""
    r, w = rays.double(), world.double()
    ca, cb, cc = (r.roll(-1, 0) * r.roll(-2, 0)).sum(1)
    a, b, c = (w.roll(-1, 0) - w.roll(-2, 0)).square().sum(1)
    a, c = a / b, c / b
    p, q = a - c, a + c
    quartic = (
        (p - 1) ** 2 - 4 * c * ca**2,
        4 * (p * (1 - p) * cb - (1 - q) * ca * cc + 2 * c * ca**2 * cb),
        2 * (p**2 * (1 + 2 * cb**2) - 1 + 2 * (1 - c) * ca**2 + 2 * (1 - a) * cc**2)
        - 8 * q * ca * cb * cc,
        4 * (2 * a * cc**2 * cb - p * (1 + p) * cb - (1 - q) * ca * cc),
        (1 + p) ** 2 - 4 * a * cc**2,
    )
    v = _quartic_roots(*(coefficient / quartic[0] for coefficient in quartic[1:]))
    u = ((p - 1) * v**2 - 2 * p * cb * v + 1 + p) / (2 * (cc - v * ca))
    depths = torch.stack([torch.ones_like(v), u, v]) * (b / (1 + v**2 - 2 * v * cb)).sqrt()
    local, world = depths.float()[:, None] * rays[:, :, None], world[:, :, None]

    def frame(points: Tensor) -> Tensor:
        along = unit(points[1] - points[0], 0)
        normal = unit(cross(along, points[2] - points[0], 0), 0)
        return torch.stack([along, normal, cross(along, normal, 0)])

    rotation = (frame(local)[:, :, None] * frame(world)[:, None]).sum(0)
    return torch.cat([rotation, (local[0] - (rotation * world[0]).sum(1))[:, None]], 1)


def _quartic_roots(b: Tensor, c: Tensor, d: Tensor, e: Tensor) -> Tensor:
    """The [4, ...] roots of x^4 + b x^3 + c x^2 + d x + e, after Ferrari; NaN where complex."""
    p = c - 3 / 8 * b**2
    q = d - b * c / 2 + b**3 / 8
    r = e - b * d / 4 + b**2 * c / 16 - 3 / 256 * b**4
    # The largest root m of the resolvent cubic, by Cardano's formula or by the cosine's.
    third, half = -(p**2) / 36 - r / 3, p**3 / 216 - p * r / 6 + q**2 / 16
    gap = half**2 + third**3
    cube = (half.abs() + gap.sqrt()) ** (1 / 3) * half.sign()
    cosine = 2 * (-third).sqrt() * ((-gap).sqrt().atan2(half) / 3).cos()
    m = torch.where(gap > 0, cube - third / cube, cosine) - p / 3
    s = torch.stack([(2 * m).sqrt(), -(2 * m).sqrt()])
    t = (-2 * (p + m + q / s)).sqrt()
    return torch.cat([s + t, s - t]) / 2 - b / 4
