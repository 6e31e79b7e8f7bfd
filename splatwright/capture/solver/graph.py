"""Between the caller's records and the mapper's tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from scene.images.lenses import MODELS, PANORAMA
from scene.view import Lens
from splatwright.capture.solver import optics
from splatwright.capture.solver.arrays import sum_by, take, where
from splatwright.capture.solver.matching import Matches
from splatwright.capture.solver.reconstruction import GRID, Graph, Reconstruction
from splatwright.capture.solver.records import LensHint, Part, Photo
from splatwright.capture.solver.start import guess_focal

_SPAN = 1200  # the longer side in the solver's pixels, at most
_FISHEYE_FOCAL = 0.45  # of the longer side, as on an action camera


@dataclass(frozen=True)
class Matched:
    """All that the mappers need of the photos."""

    counts: Tensor  # [photos]
    keypoints: Tensor  # as in Features
    colors: Tensor
    matches: Matches
    fisheyes: Mapping[int, float] = field(default_factory=dict)  # lenses found so, and their focals


def first_lenses(
    photos: Sequence[Photo], hints: Sequence[LensHint], matched: Matched, camera: str
) -> list[Lens]:
    matches = matched.matches
    lens_of = matches.pairs.new_tensor([photo.lens for photo in photos])[matches.pairs]

    def guess(index: int, hint: LensHint) -> Lens:
        side, own = max(hint.width, hint.height), (lens_of == index).all(0)
        model = "OPENCV_FISHEYE" if index in matched.fisheyes and camera == "OPENCV" else camera
        if "FISHEYE" in model:
            focal = matched.fisheyes.get(index) or hint.focal or _FISHEYE_FOCAL * side
        else:
            focal = hint.focal or side * guess_focal(
                matches.fundamental[:, own], matches.counts[own], matches.flat[own]
            )
        centre, terms = (hint.width / 2, hint.height / 2), (0.0,) * MODELS[model].terms
        return Lens(hint.width, hint.height, focal, focal, *centre, model, terms)

    return [hint.known or guess(index, hint) for index, hint in enumerate(hints)]


def _pixel(lens: Lens) -> float:
    return max(1, max(lens.size) / _SPAN / (2 if lens.model == PANORAMA else 1))


def make_graph(
    photos: Sequence[Photo], hints: Sequence[LensHint], lenses: Sequence[Lens], matched: Matched
) -> tuple[Graph, Tensor]:
    """The graph of the features that have a match, and which slots those are."""
    matches, floats = matched.matches, matched.keypoints.new_tensor
    used = torch.zeros_like(matched.keypoints[..., 0], dtype=torch.bool).flatten()
    used[matches.ends] = True
    slots, lens = where(used), matches.pairs.new_tensor([photo.lens for photo in photos])
    photo = slots // matched.keypoints.shape[1]
    table = floats([(c.cx, c.cy, c.width, c.height, _pixel(c)) for c in lenses]).T
    centre, size, pixel = take(table, lens[photo]).split(2)
    xy, scale = matched.keypoints.flatten(0, 1)[slots].T.contiguous().split(2)
    # In Z order, so that each run of 4 or 16 cells is a square too.
    x, y = (xy / size * GRID).long().clamp(0, GRID - 1)
    cell = photo
    for bit in reversed(range(GRID.bit_length() - 1)):
        cell = cell * 4 + (x >> bit & 1) * 2 + (y >> bit & 1)
    free = [
        [f and not hint.known for f in optics.free_numbers(c.model)]
        for hint, c in zip(hints, lenses, strict=True)
    ]
    kinds = [optics.kind_of(lenses[each.lens].model) for each in photos]
    guess = floats([optics.numbers_of(c, _pixel(c)) for c in lenses]).T.contiguous()
    xy, weight = (xy - centre) / pixel, (1 + (scale / pixel / 1.5).square()).rsqrt()[0]
    if optics.SPHERE in kinds:
        own = where(lens.new_tensor(kinds)[photo] == optics.SPHERE)
        numbers = take(guess, lens[photo[own]])
        # The fisheye stretches errors along a parallel, more so towards the ground.
        weight[own] *= (0.5 + xy[1, own] / numbers[:2].sum(0).exp() / torch.pi).sinc().abs().sqrt()
        xy[:, own] = optics.around_zenith(xy[:, own], numbers)
    graph = Graph(
        xy=xy,
        weight=weight,
        photo=photo,
        cell=cell,
        ends=(used.cumsum(0) - 1)[matches.ends],
        pair=torch.repeat_interleave(matches.counts),
        pairs=matches.pairs,
        pair_matches=matches.counts,
        lens=lens,
        guess=guess,
        free=used.new_tensor(free).T.contiguous(),
        shift=torch.zeros_like(guess[:2]),
        kinds=lens.new_tensor(kinds),
        only_kind=kinds[0] if len(set(kinds)) == 1 else None,
    )
    return graph, slots


def given_model(photos: Sequence[Photo], graph: Graph) -> Reconstruction | None:
    """The photos that come with a pose."""
    poses = {index: photo.pose for index, photo in enumerate(photos) if photo.pose}
    if not poses:
        return None
    model, held = Reconstruction.empty(graph), list(poses)
    model.placed[held] = model.held[held] = True
    rotations, centres = (graph.xy.new_tensor(np.array(column)) for column in zip(*poses.values()))
    model.rotations[held], model.centres[held] = rotations, centres
    return model


def adopt(part: Part, photos: Sequence[Photo], graph: Graph) -> Reconstruction:
    """Another mapper's poses and lenses, without its points."""
    model, number = Reconstruction.empty(graph), {photo.name: i for i, photo in enumerate(photos)}
    placed, floats = [number[name] for name in part.names], graph.xy.new_tensor
    model.placed[placed] = True
    model.rotations[placed], model.centres[placed] = floats(part.rotations), floats(part.centres)
    model.lenses[:, graph.lens[placed]] = floats(
        [optics.numbers_of(c, _pixel(c)) for c in part.lenses]
    ).T
    return model


def make_part(
    model: Reconstruction,
    slots: Tensor,
    photos: Sequence[Photo],
    lenses: Sequence[Lens],
    matched: Matched,
) -> Part:
    features, point = model.observations()
    placed = [photos[index] for index in where(model.placed).tolist()]
    colors = matched.colors.flatten(0, 1)[slots[features]].T.float()
    colors = sum_by(colors, point, model.points.shape[1]) / model.track_lengths()
    graph = model.graph
    table = take(torch.cat([model.lenses, graph.shift, graph.free[:1]]), graph.lens[model.placed])
    fitted = [
        optics.with_numbers(lens, row[:-1], _pixel(lens)) if row[-1] else lens
        for lens, row in zip((lenses[photo.lens] for photo in placed), _array(table.T))
    ]
    left, _, right = np.linalg.svd(_array(model.rotations[model.placed]))
    found = zip(left @ right, _array(model.centres[model.placed]))
    rotations, centres = zip(*(photo.pose or pose for photo, pose in zip(placed, found)))
    return Part(
        [photo.name for photo in placed],
        fitted,
        np.array(rotations),
        np.array(centres),
        _array(model.points.T),
        colors.T.round().byte().cpu().numpy(),
        (model.placed.cumsum(0) - 1)[graph.photo[features]].cpu().numpy(),
        point.cpu().numpy(),
        _array(matched.keypoints.flatten(0, 1)[slots[features], :2]),
    )


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().numpy().astype(float, order="C")
