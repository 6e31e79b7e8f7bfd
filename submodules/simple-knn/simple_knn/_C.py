"""Stands where the original has a compiled extension."""

from torch import Tensor

from diff_gaussian_rasterization.neighbours import mean_squared_neighbour_distance


def distCUDA2(points: Tensor) -> Tensor:
    """[N, 3] to [N]: the mean squared distance to the 3 nearest other points, on any device."""
    return mean_squared_neighbour_distance(points)
