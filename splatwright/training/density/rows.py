"""Edits of the trainer's state, in place and on its device."""

from collections.abc import Callable

import torch
from torch import Tensor

from diff_gaussian_rasterization.fused.raw import MEMBER, OPACITY, POSITION, ROTATION
from diff_gaussian_rasterization.fused.state import GaussianState
from diff_gaussian_rasterization.morton import morton_order
from splatwright.training.distributed.team import ALONE, Team, shares

# Given the number of Gaussians wanted, grows the state's capacity and returns the number that
# may exist: fewer than wanted where memory ends.
Reserve = Callable[[int], int]


def opacities(state: GaussianState, rows: Tensor | None = None) -> Tensor:
    return state.current_geometry(OPACITY, rows)[:, 0].sigmoid_()


def members(state: GaussianState) -> Tensor:
    """Return the member of an ensemble to which each row belongs, or 0 for all."""
    return state.geometry[: state.count, MEMBER][:, 0]


def to_world(state: GaussianState, rows: Tensor, offsets: Tensor) -> Tensor:
    """Turn offsets [n, 3] along each Gaussian's own axes into the world's frame."""
    return rotated(state.current_geometry(ROTATION, rows), offsets)


def rotated(quaternions: Tensor, offsets: Tensor) -> Tensor:
    # Building rotation matrices would cost the host forty more small operations.
    real, axis = (quaternions / lengths(quaternions).clamp_min(1e-12)[:, None]).split([1, 3], dim=1)
    twist = 2 * torch.linalg.cross(axis, offsets)
    return offsets + real * twist + torch.linalg.cross(axis, twist)


def lengths(vectors: Tensor) -> Tensor:
    # Torch's norms would take a GPU 50 ms to load.
    return (vectors * vectors).sum(-1).sqrt_()


def transformed(matrices: Tensor, positions: Tensor) -> Tensor:
    """Apply the rows [..., 4] of affine maps to positions [..., 3]. Their shapes broadcast."""
    # A matrix product would load cuBLAS, which takes time and 32 MiB.
    (x, y, z), (*axes, origin) = positions.unbind(-1), matrices.unbind(-1)
    return origin.addcmul(x, axes[0]).addcmul_(y, axes[1]).addcmul_(z, axes[2])


def remove(state: GaussianState, unwanted: Tensor) -> None:
    """Remove rows. The holes are filled with the last rows, so that few rows move."""
    holes = unwanted.nonzero()[:, 0]
    if not len(holes):
        return
    count = state.count - len(holes)
    last_rows = count + (~unwanted[count:]).nonzero()[:, 0]
    state.move_rows(last_rows, holes[: len(last_rows)])
    state.count = count


def room(
    state: GaussianState, wanted: int, limit: int | None, reserve: Reserve, team: Team = ALONE
) -> int:
    """Return how many of the `wanted` new rows fit in memory and in the limit for all ranks."""
    if limit is not None:
        counts, wishes = team.gather(state.count, wanted)
        granted = int(min(wishes.sum(), max(limit - counts.sum(), 0)))
        wanted = int(shares(granted, wishes)[team.rank])
    total = state.count + wanted
    return max(min(total, reserve(total)) - state.count, 0) if total > state.count else 0


def best_rows(candidates: Tensor, scores: Tensor, count: int) -> Tensor:
    """Return the `count` rows among `candidates` with the highest scores, in rising order."""
    if count >= len(candidates):
        return candidates
    return candidates[scores[candidates].topk(count, sorted=False).indices].sort().values


def append(state: GaussianState, count: int) -> Tensor:
    """Add rows for the caller to fill, and return their indices. There must be room."""
    state.count += count
    return torch.arange(state.count - count, state.count, device=state.device)


def append_copies(state: GaussianState, parents: Tensor) -> Tensor:
    """Add a copy of each parent, and return their indices. There must be room."""
    children = append(state, len(parents))
    state.clone_rows(parents, children)
    return children


def add(
    state: GaussianState, new: GaussianState, cap: int | None, reserve: Reserve, team: Team
) -> None:
    """Append the rows of `new`. Where room is short, they replace the faintest."""
    count = room(state, new.count, cap, reserve, team)
    places = opacities(state).topk(min(new.count - count, state.count), largest=False).indices
    places = torch.cat([places, append(state, count)])
    for array, values in zip(state.arrays(), new.arrays(), strict=True):
        array[places] = values[: len(places)]


def sort_spatially(state: GaussianState) -> None:
    """Sort the rows in Morton order, so that neighbours in memory are in view together.

    The members of an ensemble stay apart, since a step reads only one.
    """
    if state.count:
        order = morton_order(state.current_geometry(POSITION))
        if members(state).any():
            order = order[members(state)[order].argsort(stable=True)]
        state.reorder(order)
