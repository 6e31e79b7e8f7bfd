"""What the mapper starts from, and the reconstruction that it grows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from splatwright.capture.solver import optics
from splatwright.capture.solver.arrays import count_by, take, times, where

GRID = 32  # cells along each side of a photo


@dataclass(frozen=True)
class Graph:
    """Features and matches. Pixels are the solver's own: a large photo's count for less."""

    xy: Tensor  # [2, features], from the principal point
    weight: Tensor  # [features]: 1 for the finest, less for those that are placed less exactly
    photo: Tensor  # [features]
    cell: Tensor  # [features]: numbers the squares of a grid over each photo
    ends: Tensor  # [2, matches] features, pair after pair
    pair: Tensor  # [matches]
    pairs: Tensor  # [2, pairs] photos
    pair_matches: Tensor  # [pairs]
    lens: Tensor  # [photos]
    guess: Tensor  # [6, lenses]; see optics.py
    free: Tensor  # [6, lenses] bool
    shift: Tensor  # [2, lenses]: how far the principal points have moved from the first guess
    kinds: Tensor  # [photos]; see optics.py
    only_kind: int | None  # if all are of one

    def kind(self, features: Tensor) -> optics.Kind:
        return self.kinds[self.photo[features]] if self.only_kind is None else self.only_kind

    def shifted(self, by: Tensor) -> Graph:
        """With the principal points moved by [2, lenses] pixels."""
        return replace(self, xy=self.xy - take(by, self.lens[self.photo]), shift=self.shift + by)


@dataclass
class Reconstruction:
    graph: Graph
    placed: Tensor  # [photos] bool
    held: Tensor  # [photos] bool: the pose was given
    rotations: Tensor  # [photos, 3, 3], world to camera
    centres: Tensor  # [photos, 3]
    lenses: Tensor  # [6, lenses]
    points: Tensor  # [3, points]
    point: Tensor  # [features]: the point that each is a view of, or -1

    @staticmethod
    def empty(graph: Graph) -> Reconstruction:
        none, zeros = torch.zeros_like(graph.lens, dtype=torch.bool), graph.xy.new_zeros
        poses = torch.eye(3, device=none.device).repeat(len(none), 1, 1), zeros(len(none), 3)
        point = torch.full_like(graph.photo, -1)
        return Reconstruction(
            graph, none, none.clone(), *poses, graph.guess.clone(), zeros(3, 0), point
        )

    def copy(self) -> Reconstruction:
        graph, *tensors = vars(self).values()
        return Reconstruction(graph, *(tensor.clone() for tensor in tensors))

    def observations(self, among: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The features that have a point, or one of those that `among` marks, and their points."""
        features = where(self.point >= 0 if among is None else pad(among, (0, 1))[self.point])
        return features, self.point[features]

    def track_lengths(self) -> Tensor:
        return count_by(self.point + 1, self.points.shape[1] + 1)[1:]

    def seen_by(self, photos: Tensor) -> Tensor:
        """[points] bool, of [photos] bool."""
        return (
            count_by((self.point + 1) * photos[self.graph.photo], self.points.shape[1] + 1)[1:] > 0
        )

    def cameras(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each feature's [3, 3, n] rotation, [3, n] centre and [6, n] lens."""
        table = [self.rotations.flatten(1).T, self.centres.T, take(self.lenses, self.graph.lens)]
        rotation, centre, lens = take(torch.cat(table), self.graph.photo[features]).split([9, 3, 6])
        return rotation.unflatten(0, (3, 3)), centre, lens

    def rays(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """[3, n] centres and unit directions, in the world."""
        rotation, centre, lens = self.cameras(features)
        local = optics.rays(take(self.graph.xy, features), lens, self.graph.kind(features))
        return centre, times(rotation.transpose(0, 1), local[:, None])[:, 0]

    def errors(self, features: Tensor, points: Tensor) -> Tensor:
        """Reprojection errors of [3, n] points; very large behind the camera."""
        rotation, centre, lens = self.cameras(features)
        local = times(rotation, (points - centre)[:, None])[:, 0]
        kind = self.graph.kind(features)
        miss = optics.project(local, lens, kind) - take(self.graph.xy, features)
        errors = miss.square().sum(0).sqrt().nan_to_num(1e4, 1e4)
        return errors.masked_fill((local[2] <= 0) & (kind == optics.FLAT), 1e4)

    def median_error(self, among: Tensor | None = None) -> float:
        features, point = self.observations(among)
        return float(self.errors(features, take(self.points, point)).median())
