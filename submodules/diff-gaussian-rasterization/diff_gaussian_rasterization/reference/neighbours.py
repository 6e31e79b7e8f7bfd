"""Exact nearest neighbours: compare each leaf of a k-d tree with the leaves that can matter."""

from __future__ import annotations

import torch
from torch import Tensor

NEIGHBOURS = 3
_LEAF_POINTS = 256
_CANDIDATES_AT_ONCE = 1 << 15


def neighbour_distances(points: Tensor) -> Tensor:
    """[N, 3] to [N]: the mean squared distance to the `NEIGHBOURS` nearest other rows."""
    result = points.new_zeros(len(points))
    wanted = min(NEIGHBOURS + 1, len(points))  # a point finds itself first
    if wanted < 2:
        return result
    leaves = _leaves(points, torch.arange(len(points), device=points.device))
    groups = [points[rows] for rows in leaves]
    low = torch.stack([group.amin(0) for group in groups])
    high = torch.stack([group.amax(0) for group in groups])
    for number, (rows, group) in enumerate(zip(leaves, groups)):
        best = _distances(group, group).topk(wanted, largest=False).values
        to_boxes = (torch.clamp(group[:, None], low, high) - group[:, None]).norm(dim=2)
        near = (to_boxes < best[:, -1:]).any(0).nonzero()[:, 0].tolist()
        others = torch.cat([group[:0], *(groups[other] for other in near if other != number)])
        for candidates in others.split(_CANDIDATES_AT_ONCE):
            both = torch.cat([best, _distances(group, candidates)], dim=1)
            best = both.topk(wanted, largest=False).values
        result[rows] = best[:, 1:].square().mean(1)
    return result


def _distances(first: Tensor, second: Tensor) -> Tensor:
    # The matrix-product form cancels badly for close points far from the origin.
    return torch.cdist(first, second, compute_mode="donot_use_mm_for_euclid_dist")


def _leaves(points: Tensor, rows: Tensor) -> list[Tensor]:
    if len(rows) <= _LEAF_POINTS:
        return [rows]
    part = points[rows]
    widest = int((part.amax(0) - part.amin(0)).argmax())
    halves = rows[part[:, widest].argsort()].chunk(2)
    return [leaf for half in halves for leaf in _leaves(points, half)]
