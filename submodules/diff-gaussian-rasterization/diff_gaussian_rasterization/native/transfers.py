"""What ranks send one another, apart from how it travels."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Callable, NamedTuple, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class Transfer(NamedTuple):
    """One rank's side of an `all_to_all_single`. The sizes are rows, by rank."""

    sent: Tensor
    sent_sizes: list[int]
    received: Tensor
    received_sizes: list[int]


# Work that stops at each `Transfer` until that has been carried out.
Routine = Generator[Transfer, None, Result]


def gathering(own: Tensor, ranks: int) -> Routine[Tensor]:
    """Every rank's tensor of this shape, stacked."""
    sent = own.expand(ranks, *own.shape).contiguous()
    received = torch.empty_like(sent)
    yield Transfer(sent, [1] * ranks, received, [1] * ranks)
    return received


def carry_out(routine: Routine[Result], exchange: Callable[[Transfer], None]) -> Result:
    while True:
        try:
            transfer = next(routine)
        except StopIteration as end:
            result: Result = end.value
            return result
        exchange(transfer)


def simulate(routines: Sequence[Routine[Result]]) -> list[Result]:
    """Carry out all ranks' routines in one process."""
    results: list[Result] = []
    while not results:
        transfers = []
        for routine in routines:
            try:
                transfers.append(next(routine))
            except StopIteration as end:
                results.append(end.value)
        if results and transfers:
            raise RuntimeError("Some ranks have ended while others wait for them.")
        parts = [transfer.sent.split(transfer.sent_sizes) for transfer in transfers]
        for rank, transfer in enumerate(transfers):
            if [len(sent[rank]) for sent in parts] != transfer.received_sizes:
                raise RuntimeError(f"Rank {rank} expects other sizes than it is sent.")
            torch.cat([sent[rank] for sent in parts], out=transfer.received)
    return results
