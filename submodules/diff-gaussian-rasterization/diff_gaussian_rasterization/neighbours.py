"""How far each point is from its nearest neighbours, which sets the first size of a Gaussian."""

from __future__ import annotations

import torch
from torch import Tensor

from .backends import choose
from .reference.neighbours import NEIGHBOURS, neighbour_distances


def mean_squared_neighbour_distance(points: Tensor, backend: str = "auto") -> Tensor:
    """[N, 3] to float32 [N]: the exact mean over the 3 nearest other rows, on the points' device.

    Duplicates count as 0. With fewer than 4 points the mean is over all others, and 0 for one.
    """
    if points.dim() != 2 or points.shape[1] != 3:
        raise ValueError(f"points must have the shape [N, 3], not {list(points.shape)}")
    points = points.detach().to(torch.float32).contiguous()
    choice = choose(backend, points.device)
    if choice.backend == "reference" or len(points) <= NEIGHBOURS:
        return neighbour_distances(points)
    from .native import neighbours
    from .native.stages import load_stages

    return neighbours.neighbour_distances(load_stages(choice.backend, choice.device), points)
