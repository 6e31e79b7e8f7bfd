"""Builds the tree of boxes in which a native back end finds nearest neighbours."""

from __future__ import annotations

import torch
from torch import Tensor

from ..morton import morton_order
from .stages import Stages
from .structs import CONSTANTS, struct

_LEAF = CONSTANTS["NEIGHBOUR_LEAF"]


def neighbour_distances(stages: Stages, points: Tensor) -> Tensor:
    """Each point's mean squared distance to its three nearest others. Takes float32 [N, 3]."""
    count = len(points)
    if count == 0:
        return points.new_empty(0)
    order = morton_order(points)
    ordered = points[order].contiguous()
    leaves = 1 << ((count - 1) // _LEAF).bit_length()
    # Maxima are held as negated minima, so one reduction serves both. Empty boxes are infinite.
    bounds = points.new_full((leaves * _LEAF, 6), torch.inf)
    bounds[:count] = torch.cat([ordered, -ordered], dim=1).nan_to_num(torch.inf)
    levels = [bounds.view(leaves, _LEAF, 6).amin(1)]
    while len(levels[0]) > 1:
        levels.insert(0, levels[0].view(-1, 2, 6).amin(1))
    boxes = torch.cat([levels[0], *levels])  # node 0 is unused
    boxes[:, 3:] *= -1
    distances = points.new_empty(count)
    stages.find_neighbours(
        struct(
            "NeighboursJob",
            points=ordered,
            boxes=boxes,
            distances=distances,
            count=count,
            leaves=leaves,
        )
    )
    return torch.empty_like(distances).index_copy_(0, order, distances)
