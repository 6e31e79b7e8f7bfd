"""How much of the training device a run may use, and whether its model may grow."""

import gc
import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import torch

from diff_gaussian_rasterization.fused.state import GaussianState
from diff_gaussian_rasterization.fused.step import Stepper
from scene.errors import UserError
from scene.limits import GIB, MIB, format_size
from scene.storage.system import available_ram

if TYPE_CHECKING:
    from scene.images.store import ImageStore

log = logging.getLogger(__name__)

# The rest of a limit is for the allocator's rounding and for buffers that grow between checks.
_PLANNED_SHARE = 0.9
# Growing copies the state and records the step anew, so it goes by leaps.
_GROWTH = 1.12
_TYPICAL_SCRATCH_PER_GAUSSIAN, _TYPICAL_SCRATCH_PER_PIXEL = 192, 96
_VIEWER_BYTES = 72  # for each Gaussian, as a viewer draws beside the step's buffers


def model_bytes(stepper: Stepper, rows: int) -> int:
    """Device memory for training with room for `rows` Gaussians, images aside."""
    state = stepper.state
    return _state_bytes(rows, state.sh_degree, state.device) + stepper.scratch_bytes(rows)


def estimated_model_bytes(rows: int, sh_degree: int, pixels: int, device: torch.device) -> int:
    """A guess at `model_bytes` before there is a stepper. `pixels` are those of one step."""
    scratch = rows * _TYPICAL_SCRATCH_PER_GAUSSIAN + pixels * _TYPICAL_SCRATCH_PER_PIXEL
    return _state_bytes(rows, sh_degree, device) + scratch


def _state_bytes(rows: int, sh_degree: int, device: torch.device) -> int:
    spare = 0  # growth, density control and scoring take the place of the step's buffers
    if device.type == "cpu":  # a checkpoint copies the values, both moments and the statistics
        spare = 3 * 4 * (11 + 3 * (sh_degree + 1) ** 2) + 96
    return rows * (GaussianState.bytes_per_gaussian(sh_degree) + spare)


class MemoryBudget:
    """The bytes that a run may take: those that are free, or the user's limit.

    It plans ahead, as Windows answers a full GPU with slow paging and not with an error. A user's
    limit may exceed what is free, since Macs and GPUs with unified memory report too little.
    """

    def __init__(self, device: torch.device, limit: int | None = None) -> None:
        self.device = device
        self.limit = available_ram() if limit is None else limit
        self.is_users = limit is not None
        if device.type == "cuda":
            free, total = _gpu_memory(device)
            desktop = min(max(total // 10, 512 * MIB), 2 * GIB)
            most = int(total * _allowed_share(device))
            self.is_users = limit is not None and limit <= most
            self.limit = max(0, min(free - desktop if limit is None else limit, most))
        self._follows_free = limit is None
        self._is_capped = self.is_users and device.type == "cuda"

    def allow_images(self, ram_budget: int) -> None:
        """Raise the limit of a CPU run, whose images count against it, by a larger --ram_budget."""
        if self.device.type == "cpu" and self._follows_free and ram_budget > self.room:
            self.limit += int(ram_budget / _PLANNED_SHARE)

    @property
    def room(self) -> int:
        """Return the bytes that the plan may give to the model and the images together."""
        return int(self.limit * _PLANNED_SHARE)

    def describe(self) -> str:
        origin = "--vram_budget allows" if self.is_users else "is free"
        return f"{format_size(self.room)} of the {format_size(self.limit)} that {origin}"

    def attempt(self, work: Callable[[], object], reset: Callable[[], None]) -> None:
        """Do `work` with torch held to the user's limit, so that it frees cached blocks in time.

        Work that needs more even so is done again after `reset`, as that beats losing the run.
        """
        if self._is_capped:
            with suppress(torch.cuda.OutOfMemoryError), _capped(self.device, self.limit):
                work()
                return
            self._is_capped = False
            reset()
            log.warning(f"The run needs more than its --vram_budget of {format_size(self.limit)}.")
        work()

    def reserver(
        self,
        stepper: Stepper,
        images: "ImageStore",
        most_rows: int | None = None,
        prefix: str = "",
        is_viewed: bool = False,
    ) -> Callable[[int], int]:
        """A function that makes room for some Gaussians, and returns how many there may be.

        `most_rows` keeps the spare capacity within a cap. `prefix` starts each warning.
        """
        has_warned = False

        def overflows(rows: int) -> bool:
            beside = images.device_bytes + is_viewed * rows * _VIEWER_BYTES
            return model_bytes(stepper, rows) + beside > self.room

        def reserve(wanted: int) -> int:
            nonlocal has_warned
            state = stepper.state
            if wanted <= state.capacity and not overflows(state.capacity):
                return wanted
            if self.device.type == "cuda" and self._follows_free:  # other programs may have grown
                self.limit = min(self.limit, _gpu_memory(self.device)[0])
            if overflows(max(wanted, state.capacity)) and images.demote():
                log.warning(prefix + "\n".join(images.placement.describe()))
                self._return_cached_memory(self.limit)
            leap = max(wanted, min(int(wanted * _GROWTH), most_rows or 2 * wanted))
            fitting = bisect_left(range(leap + 1), True, key=overflows) - 1
            if min(wanted, fitting) > state.capacity:
                self._grow(stepper, fitting)
            allowed = min(wanted, max(state.count, min(fitting, state.capacity)))
            if allowed < wanted and not has_warned:
                has_warned = True
                advice = "A larger --vram_budget" if self.is_users else "More free memory"
                log.warning(
                    f"{prefix}Growth stops at {allowed:,} Gaussians: on {self.device} the run may "
                    f"plan on {self.describe()}, and images take {format_size(images.device_bytes)}"
                    f". Training goes on. {advice} or a smaller --resolution would allow more."
                )
            return allowed

        return reserve

    def _grow(self, stepper: Stepper, rows: int) -> None:
        state, old_capacity = stepper.state, stepper.state.capacity
        needed = model_bytes(stepper, rows)
        stepper.release_scratch()
        self._return_cached_memory(needed)
        try:
            state.reserve(rows)
        except torch.cuda.OutOfMemoryError:
            for name in state.ARRAYS:  # some have grown and some have not
                setattr(state, name, getattr(state, name)[:old_capacity])
        self._return_cached_memory(needed)

    def _return_cached_memory(self, needed: int) -> None:
        """Give back the freed blocks that torch keeps. That is slow, so only near the limit."""
        is_gpu = self.device.type == "cuda"
        if is_gpu and torch.cuda.memory_reserved(self.device) + needed > self.room:
            with torch.cuda.device(self.device):
                torch.cuda.empty_cache()


@contextmanager
def within_budget(device: torch.device, limit: int | None) -> Iterator[None]:
    """Hold torch's GPU allocator to --vram_budget, for work that makes no plan of its own."""
    if limit is None or device.type != "cuda":
        yield
        return
    gc.collect()  # or an earlier step's tensors would count
    torch.cuda.empty_cache()
    try:
        with _capped(device, limit):
            yield
    except torch.cuda.OutOfMemoryError:
        free, total = _gpu_memory(device)
        if min(free, total * _allowed_share(device)) < limit:  # the GPU itself is full
            raise
        raise UserError(
            f"This needs more than the {format_size(limit)} that --vram_budget allows. Raise it, "
            "or use a smaller -r or --device cpu."
        ) from None


@contextmanager
def _capped(device: torch.device, limit: int) -> Iterator[None]:
    index = torch.cuda.current_device() if device.index is None else device.index
    before = _allowed_share(device)
    torch.cuda.set_per_process_memory_fraction(min(limit / _gpu_memory(device)[1], before), index)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, index)


def _allowed_share(device: torch.device) -> float:
    return getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)


def _gpu_memory(device: torch.device) -> tuple[int, int]:
    """Bytes that are free or already this process's, and the GPU's total."""
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device), total
