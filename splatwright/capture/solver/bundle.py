"""Bundle adjustment: Levenberg-Marquardt on a Cauchy loss, with the points eliminated.

A *node* is six unknowns: a photo's pose, or a lens. A *link* joins a node to a point. Each two
links of a point add a 6 x 6 block to the reduced system. Derivatives are float32; the points' 3 x 3
blocks, the sums and the solve are float64, since they cancel.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from splatwright.capture.solver import optics
from splatwright.capture.solver.arrays import (
    count_by,
    cross,
    inverse_root,
    max_by,
    ranks,
    rotation_by,
    starts,
    sum_by,
    take,
    times,
    where,
)
from splatwright.capture.solver.reconstruction import Reconstruction

MOST_DENSE_NODES = 400  # on a CPU; twice as many on a GPU
FEWEST_TO_CALIBRATE = 10  # photos that tell a principal point
_MOST_STEPS = 40
_GROUP = 16  # terms of a block that one matrix product sums
# A lens number this far from its first guess costs as much as one typical error. That holds
# what few photos, or a flat scene, leave open.
_LENS_SPREAD = (0.1, 0.001, 0.02, 0.01, 0.0002, 0.0002)
_FISHEYE_SPREAD = (0.1, 0.001, 0.02, 0.005, 0.001, 0.0005)
_SHIFT_SPREAD = 20  # pixels
_LENT = slice(1, 4, 2)  # the aspect and k2, whose places in a node the principal point borrows


class _BlockSums:
    """For each key, the sum of rows[left]' rows[right] over the terms that have that key."""

    def __init__(self, keys: Tensor, left: Tensor, right: Tensor, rows: int, batch: int) -> None:
        keys, order = keys.int().sort(stable=True)
        keys, counts = keys.unique_consecutive(return_counts=True)
        groups = (counts + _GROUP - 1) // _GROUP
        self.keys, self._block, self._batch = keys.long(), torch.repeat_interleave(groups), batch
        gaps = starts(groups) * _GROUP - starts(counts)
        slots = torch.arange(len(order), device=keys.device) + gaps.repeat_interleave(counts)
        self._terms = keys.new_full((2, len(self._block) * _GROUP), rows)  # the row of zeros
        self._terms[0, slots], self._terms[1, slots] = left[order].int(), right[order].int()

    def __call__(self, rows: Tensor) -> Tensor:
        """[keys, width, width] of [height, width, rows]"""
        height, width = rows.shape[:2]
        table = pad(rows.flatten(0, 1), (0, 1)).T.contiguous()
        sums = rows.new_zeros(len(self.keys), width, width, dtype=torch.double)
        step = max(1, self._batch // (2 * _GROUP * height * width))
        for first in range(0, len(self._block), step):
            block = self._block[first : first + step]
            terms = self._terms[:, first * _GROUP : (first + step) * _GROUP]
            left, right = table.index_select(0, terms.flatten()).view(2, len(block), -1, width)
            sums.index_add_(0, block, (left.mT @ right).double())
        return sums


def linearise(
    model: Reconstruction,
    features: Tensor,
    points: Tensor,
    scale: float | Tensor,
    cameras: bool,
    centring: bool = False,
) -> Tensor:
    """[2, 16, n] weighted derivatives by turn, centre, lens and point, then the residuals.

    Without `cameras`, only the last four columns. `scale` is the Cauchy loss's, in pixels.
    """
    graph = model.graph
    rotation, centre, lens = model.cameras(features)
    local = times(rotation, (points - centre)[:, None])[:, 0]
    pixels, slopes = optics.project_with_slopes(local, lens, graph.kind(features))
    miss, weight = pixels - take(graph.xy, features), graph.weight[features]
    by_point = times(slopes, rotation)
    columns = [by_point, miss[:, None]]
    if cameras:
        by_lens = optics.lens_slopes(local, lens, graph.kind(features), pixels)
        if centring:
            by_lens[:, _LENT] = torch.eye(2, device=by_lens.device)[..., None]
        columns = [cross(local[None], slopes, 1), -by_point, by_lens, *columns]
    weight = weight * (1 + miss.square().sum(0) * (weight / scale) ** 2).rsqrt()
    return torch.cat(columns, 1).mul_(weight).nan_to_num_(0, 0, 0)


def _eliminate(rows: Tensor, point: Tensor, count: int, damping: float) -> tuple[Tensor, ...]:
    """The inverse roots of the points' blocks, and in their terms the derivatives and gradients."""
    by_point, miss = rows[:, -4:-1].double(), rows[:, -1:]
    blocks = sum_by(times(by_point.transpose(0, 1), by_point), point, count)
    blocks.diagonal().add_(blocks.diagonal().mean(1, True) * (damping + 1e-9) + 1e-12)
    root = inverse_root(blocks)
    whitened = times(take(root, point), by_point.transpose(0, 1)).float()
    return root.float().transpose(0, 1), whitened, sum_by(times(whitened, miss), point, count)


def refit_points(model: Reconstruction, among: Tensor, scale: float, steps: int) -> None:
    """Gauss-Newton on the points that `among` marks, with the cameras held."""
    features, point = model.observations(among)
    point, chosen = (among.cumsum(0) - 1)[point], where(among)
    points = _refit(model, features, point, take(model.points, chosen), scale, steps)
    model.points = model.points.index_copy(1, chosen, points)


def _refit(
    model: Reconstruction, features: Tensor, point: Tensor, points: Tensor, scale: float, steps: int
) -> Tensor:
    for _ in range(steps):
        rows = linearise(model, features, take(points, point), scale, cameras=False)
        root, _, gradient = _eliminate(rows, point, points.shape[1], 1e-6)
        points = points - times(root, gradient)[:, 0]
    return points


class Bundle:
    """Adjusts the `moving` photos to the `chosen` points. It leaves `model.points` as they are.

    `centring` fits the principal points too, and holds two other numbers of each lens for that.
    """

    def __init__(
        self,
        model: Reconstruction,
        moving: Tensor,
        chosen: Tensor,
        longest: int,
        batch: int,
        centring: bool = False,
    ) -> None:
        graph, (features, point) = model.graph, model.observations(chosen)
        point, order = point.sort(stable=True)
        self._model, self._features, self._centring = model, features[order], centring
        # A track costs its length squared, so long ones are dealt out into several.
        pieces = (count_by(point, len(chosen)) + longest - 1) // longest
        self._point = starts(pieces)[point] + ranks(point, len(chosen)) % pieces[point]
        self._points = take(model.points, torch.repeat_interleave(pieces))

        self._photos, node = graph.photo[self._features].unique(return_inverse=True)
        self._lenses, lens = graph.lens[self._photos].unique(return_inverse=True)
        self._lens_node = lens + len(self._photos)
        self._nodes = nodes = len(self._photos) + len(self._lenses)
        both = torch.stack([node, self._lens_node[node]]) + self._point * nodes
        links, self._links = both.unique(return_inverse=True)
        self._link_point, self._link_node = links // nodes, links % nodes

        poses = (moving & ~model.held)[self._photos, None].expand(-1, 6)
        shared = count_by(graph.lens[model.placed & ~moving], graph.free.shape[1]) > 0
        free = graph.free & ~shared
        if centring:  # Not a pinhole's: its pixels are kept, and other trainers want them centred.
            shown_by = count_by(graph.lens[model.placed], len(shared))
            free[_LENT] = free[2] & (shown_by >= FEWEST_TO_CALIBRATE)
        self._free = torch.cat([poses, free.T[self._lenses]])

        each = torch.arange(len(node), device=node.device)
        self._photo_sums = _BlockSums(node, each, each, len(node), batch)
        live = where(self._free.any(1)[self._link_node])
        ends = count_by(self._link_point[live], self._points.shape[1]).cumsum(0)
        left = torch.repeat_interleave(
            ends[self._link_point[live]] - torch.arange(len(live), device=node.device)
        )
        left, right = live[left], live[left + ranks(left, len(live))]
        keys = self._link_node[left] * nodes + self._link_node[right]
        self._link_sums = _BlockSums(keys, left, right, len(links), batch)

        kinds = max_by(graph.kinds, graph.lens, graph.free.shape[1])[self._lenses]
        spreads = graph.xy.new_tensor([_LENS_SPREAD, _FISHEYE_SPREAD, _FISHEYE_SPREAD])
        if centring:
            spreads[:, _LENT] = _SHIFT_SPREAD
        self._firmness = spreads[kinds] ** -2

    def hold_centres(self) -> None:
        self._free[: len(self._photos), 3:] = False

    def adjust(self, scale: float, tolerance: float) -> Reconstruction:
        """Stops once a step gains less than `tolerance` of the cost; later steps must gain more."""
        model, points, damping = self._model.copy(), self._points, 1e-6
        cost = self._cost(model, points, scale)
        for step in range(_MOST_STEPS):
            moved = self._step(model, points, scale, damping)
            new_cost = self._cost(*moved, scale)
            if new_cost > cost:  # A long step often fails only because the points lag behind.
                moved = moved[0], _refit(moved[0], self._features, self._point, moved[1], scale, 2)
                new_cost = self._cost(*moved, scale)
            if new_cost < cost:
                (model, points), gain, cost = moved, 1 - new_cost / cost, new_cost
                damping = max(damping / 10, 1e-8)
            else:
                gain, damping = new_cost / max(cost, 1e-9) - 1, max(damping * 30, 1e-5)
            if gain < min(tolerance * (1 + step), 0.01):
                break
        return self._in_first_frame(model) if self._free[: len(self._photos)].all() else model

    def _in_first_frame(self, model: Reconstruction) -> Reconstruction:
        """With no photo held, all may turn, shift and grow as one, away from `model.points`."""
        first, photos = self._model, self._photos
        turns = (first.rotations[photos].mT @ model.rotations[photos]).permute(1, 2, 0)
        axes = (turns - turns.transpose(0, 1)).roll((-2, -1), (0, 1)).diagonal()
        # Medians, since a photo with a wrong pose may fly off.
        turn = rotation_by((2 * axes / (1 + turns.diagonal().sum(1, True))).median(0).values)
        old, new = first.centres[photos], model.centres[photos] @ turn.T
        was, now = (torch.pdist(c[:: 1 + len(c) // 64]) for c in (old, new))
        new *= (was / now).masked_fill(was < was.mean() / 2, torch.nan).nanmedian().nan_to_num(1)
        model.centres[photos] = new + (old - new).median(0).values
        model.rotations[photos] @= turn.T
        return model

    def noise(self) -> float:
        """The median weighted error, in pixels."""
        errors = self._model.errors(self._features, take(self._points, self._point))
        return float((errors * self._model.graph.weight[self._features]).median())

    def _prior(self, scale: float) -> Tensor:
        return self._firmness * min(scale, 1) ** 2

    def _offsets(self, model: Reconstruction) -> Tensor:
        offsets = model.lenses - model.graph.guess
        if self._centring:
            offsets[_LENT] = model.graph.shift
        return offsets.T[self._lenses]

    def _cost(self, model: Reconstruction, points: Tensor, scale: float) -> float:
        errors = model.errors(self._features, take(points, self._point))
        losses = (errors * model.graph.weight[self._features] / scale).square().log1p()
        priors = self._offsets(model).square() * self._prior(scale)
        return float(scale**2 * losses.sum(dtype=torch.double) + priors.sum())

    def _step(
        self, model: Reconstruction, points: Tensor, scale: float, damping: float
    ) -> tuple[Reconstruction, Tensor]:
        point, photos, nodes = self._point, len(self._photos), self._nodes
        rows = linearise(model, self._features, take(points, point), scale, True, self._centring)
        root, whitened, gradient = _eliminate(rows, point, points.shape[1], damping)
        left_over = rows[:, -1:] - times(whitened.transpose(0, 1), take(gradient, point))
        own = self._photo_sums(torch.cat([rows[:, :12], left_over], 1))
        links = sum_by(times(whitened, rows[:, :6]), self._links[0], len(self._link_node))
        links.scatter_add_(2, self._links[1].expand(3, 6, -1), times(whitened, rows[:, 6:12]))

        # Each node's own block, with its gradient as a seventh column.
        lens_rows = own.new_zeros(nodes, 6, 7).index_add_(0, self._lens_node, own[:, 6:12, 6:])
        lens_rows[photos:, :, 6] += self._offsets(model) * self._prior(scale)
        lens_rows[photos:].diagonal(0, 1, 2).add_(self._prior(scale))
        diagonal = torch.cat([own[:, :6, :6], lens_rows[photos:, :, :6]])
        diagonal.diagonal(0, 1, 2).mul_(1 + damping).add_(1e-6)
        slope = torch.cat([own[:, :6, 12], lens_rows[photos:, :, 6]])
        each, keys = torch.arange(nodes, device=point.device), self._link_sums.keys
        row = torch.cat([each, each[:photos], keys // nodes])
        column = torch.cat([each, self._lens_node, keys % nodes])
        blocks = torch.cat([diagonal, own[:, :6, 6:12], -self._link_sums(links)])
        step = -_solve_free(row, column, blocks, slope, self._free).float()

        pushed = times(links, take(step.T.contiguous(), self._link_node)[:, None])
        gradient += sum_by(pushed, self._link_point, points.shape[1])
        rotations = model.rotations.clone()
        rotations[self._photos] = rotation_by(step[:photos, :3]) @ rotations[self._photos]
        centres = model.centres.index_add(0, self._photos, step[:photos, 3:])
        change = torch.zeros_like(model.lenses).index_copy_(1, self._lenses, step[photos:].T)
        moved = replace(model, rotations=rotations, centres=centres)
        if self._centring:
            moved.graph, change[_LENT] = model.graph.shifted(change[_LENT]), 0
        change[0] = change[0].clamp_min(-0.5).log1p()  # It grows in step with the distances.
        moved.lenses = model.lenses + change
        return moved, points - times(root, gradient)[:, 0]


def _solve_free(row: Tensor, column: Tensor, blocks: Tensor, slope: Tensor, free: Tensor) -> Tensor:
    """Solves for the [nodes, 6] unknowns that are free. The others get zero."""
    blocks = blocks * (free[row, :, None] & free[column, None])
    blocks[: len(free)].diagonal(0, 1, 2).add_(~free)
    live, solution = free.any(1), torch.zeros_like(slope)
    kept, nodes, number = where(live[row] & live[column]), where(live), live.cumsum(0) - 1
    if len(nodes):
        system = number[row[kept]], number[column[kept]], blocks[kept]
        solution[nodes] = _solve(*system, (slope * free)[nodes])
    return solution


def _solve(row: Tensor, column: Tensor, blocks: Tensor, slope: Tensor) -> Tensor:
    """Solves the symmetric system whose upper blocks are given."""
    nodes = len(slope)
    if nodes <= MOST_DENSE_NODES * (2 if slope.is_cuda else 1):
        matrix = blocks.new_zeros(nodes * nodes, 6, 6).index_add_(0, row * nodes + column, blocks)
        upper = matrix.view(nodes, nodes, 6, 6).transpose(1, 2).reshape(6 * nodes, -1)
        lower = torch.linalg.cholesky_ex(upper.T).L
        half = torch.linalg.solve_triangular(lower, slope.view(-1, 1), upper=False)
        return torch.linalg.solve_triangular(lower.T, half, upper=True).view(nodes, 6)

    # Conjugate gradients, preconditioned by the diagonal blocks.
    off = row != column
    inverse = torch.linalg.inv_ex(
        blocks.new_zeros(nodes, 6, 6).index_add_(0, row[~off], blocks[~off])
    )[0]
    row, column = torch.cat([row, column[off]]), torch.cat([column, row[off]])
    blocks = torch.cat([blocks, blocks[off].mT])
    solution, residual = torch.zeros_like(slope), slope
    direction = (inverse * residual[:, None]).sum(2)
    first = size = (direction * residual).sum()
    for step in range(1, 401):
        product = torch.zeros_like(slope).index_add_(
            0, row, (blocks * direction[column, None]).sum(2)
        )
        length = size / (direction * product).sum()
        solution, residual = solution + length * direction, residual - length * product
        scaled = (inverse * residual[:, None]).sum(2)
        last, size = size, (scaled * residual).sum()
        direction = scaled + size / last * direction
        if step % 10 == 0 and not size > 1e-5 * first:
            break
    return solution
