"""--sky: keep the sky that the photos show far away.

Nothing in a smooth sky tells its depth, so left alone it is painted by blobs among the rooftops.
Instead it gets two shells of ordinary Gaussians. The outer one, the backdrop, covers the whole sky
and never changes: it would learn the colours of whatever stands before it. The inner one starts
where photos show sky, and trains like the rest of the model. Near Gaussians in the sky are removed.

The shells come halfway through densification. A sky that is there from the start gives roofs worse
edges: on one outdoor scene that cost 1 dB.
"""

import math

import numpy as np
import torch
from torch import Tensor

from diff_gaussian_rasterization.fused.raw import POSITION, SCALE, RawGaussians
from diff_gaussian_rasterization.fused.state import GaussianState
from diff_gaussian_rasterization.sh import rgb_to_sh
from scene import backdrop
from scene.geometry import intrinsics_of, rig_of
from scene.loading.sky import CLIPPED, SkyPixels
from splatwright.training.density import rows
from splatwright.training.density.rows import Reserve
from splatwright.training.distributed.team import Team

_GLARE = 330  # a clipped sky is brighter than white, and must stay white if dimmed
_DISTANCE = 10  # of the inner shell, in sizes of the scene
_BEYOND = 1.3  # the backdrop's distance, as a multiple of that
_NEAR = 0.5  # likewise: what is nearer may not paint the sky
_PHOTOS_TO_REMOVE = 2  # in which a Gaussian lies in the sky
_TURNS_BETWEEN_CLEARINGS = 8
_PAIRS_AT_ONCE = 1 << 22
_FROZEN = 1e8  # as Adam's second moment, which gradients never come near


class Sky:
    """The sky's pixels in a sample of the training views, and the shells that they colour."""

    def __init__(self, found: SkyPixels) -> None:
        views, photos, masks, points = found
        self.share = float(masks.mean())
        positions = np.array([view.position for view in views])
        centre = positions.mean(0)
        distances = np.linalg.norm(points - centre, axis=1)
        usual, farthest = np.quantile(distances, [0.5, 0.995]).tolist()
        size = max(usual, float(np.linalg.norm(positions - centre, axis=1).max()))
        self.distance = min(max(_DISTANCE * size, farthest), 4 * _DISTANCE * size)

        shown = np.asarray(masks.any((1, 2)))
        self._centre, self._masks = _tensor(centre), torch.from_numpy(masks[shown])
        cameras = [view.pinhole for view, has_sky in zip(views, shown, strict=True) if has_sky]
        lenses = intrinsics_of(cameras)
        self._matrices = _tensor(lenses @ np.array([c.world_to_camera for c in cameras]))
        self._frozen: GaussianState | None = None

        up = rig_of([view.pinhole for view in views]).up
        self._directions = directions = _tensor(backdrop.directions(up))
        pixels, is_sky = self._in_photos(self._centre + self.distance * directions)
        samples = _tensor(photos[shown]).flatten(2).gather(2, pixels[:, None].expand(-1, 3, -1))
        samples = samples.where(samples < CLIPPED, _GLARE)
        counts = is_sky.sum(0)
        self._is_seen = seen = counts > 0
        colors = ((samples * is_sky[:, None]).sum(0) / counts / 255).T[seen]
        # Where no photo shows it, the sky blends the nearest parts that one does.
        gaps = (1 - directions @ directions[seen].T).clamp(min=backdrop.SPACING**2 / 8)
        weights = counts[seen] / gaps**2
        self._colors = weights @ colors / weights.sum(1, keepdim=True)

    @property
    def count(self) -> int:
        """The Gaussians of both shells, at the start."""
        return backdrop.COUNT + int(self._is_seen.sum())

    def hold(
        self, state: GaussianState, turn: int, cap: int | None, reserve: Reserve, team: Team
    ) -> None:
        """Lay both shells at turn 0. Every few turns, clear the sky and lay the backdrop afresh."""
        for name in ("_centre", "_masks", "_matrices"):
            setattr(self, name, getattr(self, name).to(state.device))
        positions = state.current_geometry(POSITION)
        reach = rows.lengths(positions - self._centre) / self.distance
        if turn == 0:  # what the backdrop would hide is drawn in
            shares = 1 / reach.clamp(min=1)[:, None]
            everyone = slice(0, state.count)
            state.shift_geometry(POSITION, everyone, (shares - 1) * (positions - self._centre))
            state.shift_geometry(SCALE, everyone, shares.log())
            reach.clamp_(max=1)
        is_backdrop = reach > (1 + _BEYOND) / 2
        if turn % _TURNS_BETWEEN_CLEARINGS:  # without statistics, it neither fades nor splits
            state.statistics[: state.count] *= ~is_backdrop[:, None]
            return
        pieces = positions.split(_PAIRS_AT_ONCE // len(self._masks))
        photos = torch.cat([self._in_photos(piece)[1].sum(0) for piece in pieces])
        rows.remove(state, is_backdrop | ((reach < _NEAR) & (photos >= _PHOTOS_TO_REMOVE)))

        def shard(shell: RawGaussians, square: float) -> GaussianState:
            own = shell.map(lambda values: values[team.rank :: team.size])
            moments = own.map(torch.zeros_like), own.map(lambda v: torch.full_like(v, square))
            return GaussianState.from_raw(own, state.schedule, state.device, state.step, moments)

        if turn == 0:
            inner = self._shell(1, state.sh_degree).map(lambda values: values[self._is_seen])
            rows.add(state, shard(inner, 0), cap, reserve, team)
        self._frozen = self._frozen or shard(self._shell(_BEYOND, state.sh_degree), _FROZEN)
        self._frozen.last_update.fill_(state.step)
        rows.add(state, self._frozen, cap, reserve, team)

    def _shell(self, reach: float, sh_degree: int) -> RawGaussians:
        count, distance = len(self._directions), reach * self.distance
        return RawGaussians(
            xyz=self._centre.cpu() + distance * self._directions,
            features_dc=rgb_to_sh(self._colors)[:, None],
            features_rest=self._colors.new_zeros(count, (sh_degree + 1) ** 2 - 1, 3),
            opacity=self._colors.new_full((count, 1), backdrop.OPACITY).logit(),
            scaling=self._colors.new_full((count, 3), math.log(backdrop.WIDTH * distance)),
            rotation=self._colors.new_tensor([1, 0, 0, 0]).repeat(count, 1),
        )

    def _in_photos(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pixel [V, N] of each position in each photo, and whether it is sky there."""
        side = self._masks.shape[1]
        x, y, z = rows.transformed(self._matrices[:, :, None], positions).unbind(1)
        x, y = x / z, y / z
        is_framed = (z > 0) & (x.minimum(y) >= 0) & (x.maximum(y) < side)
        pixels = (y.floor_() * side + x.floor_()).where(is_framed, 0).long()
        return pixels, is_framed & self._masks.flatten(1).gather(1, pixels)


def _tensor(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")
