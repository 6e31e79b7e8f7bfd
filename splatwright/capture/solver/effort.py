"""How much work each stage gets, and how a CPU's cores share it. A GPU affords more."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from scene.storage.system import Item, Result, available_ram, in_threads


@dataclass(frozen=True)
class Effort:
    size: int  # the longer side of the first octave, at most
    features: int  # in a photo, at most; a multiple of 32
    partners: int  # that a photo gets in a round of pair choice
    samples: int  # of RANSAC, for a pair
    observations: int  # in the last bundle adjustments, about
    batch: int = field(repr=False)  # elements in a stage's largest tensor, about


def effort_for(photos: int, device: torch.device, room: int = 0) -> Effort:
    """`room` is the bytes that a GPU may use."""

    def share(total: int, least: int, most: int) -> int:
        return min(max(total // photos, least), most)

    if device.type == "cpu":
        features, partners = 256 * share(900, 10, 16), share(300, 4, 16)
        return Effort(1600, features, partners, 256, max(500_000, 300 * photos), 1 << 21)
    features, partners = 256 * share(6400, 8, 32), 6 + share(2400, 0, 14)
    batch = min(max(room // 96, 1 << 21), 1 << 26)
    observations = min(max(1_500_000, 300 * photos), room // 2500)
    return Effort(2400, features, partners, 1024, observations, batch)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def across_cores(
    work: Callable[[Item], Result], items: Iterable[Item], device: torch.device, item_bytes: int
) -> Iterator[Result]:
    """`map(work, items)`. On a CPU, each of torch's threads takes whole items, as RAM allows.

    Sharing each small operation, they would wait for each other, and long on a busy machine.
    """
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    if threads > 1 and (workers := min(threads, available_ram() // (2 * item_bytes))) > 1:
        with torch_threads(1):
            yield from in_threads(torch.inference_mode()(work), items, workers)
    else:
        yield from map(work, items)
