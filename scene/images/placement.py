"""Choosing where images wait, from their headers and the memory that is free."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from scene.errors import UserError
from scene.images import parse_data_device
from scene.images.budget import MemoryBudget
from scene.images.cache import ImageCache, Pack
from scene.images.photos import TargetOffsets
from scene.images.ring import RingShape
from scene.limits import GIB, format_size
from scene.storage.system import available_ram, is_ram_backed
from scene.view import View

_AUTO_RAM_SHARE, _ASKED_RAM_SHARE = 0.6, 0.9  # of what is available
_MOST_PINNED = GIB  # pinned RAM cannot be swapped, and some systems allow little of it
_RAM = torch.device("cpu")


@dataclass(frozen=True)
class Placement:
    """Where a run's images will wait. Nothing has been decoded or allocated yet."""

    planner: "Planner"
    name: str  # as `--data_device` would say it
    reason: str
    holder: torch.device | None = None  # the memory that holds all images; None: read from files
    pinned: bool = False
    cached: bool = False  # files are the cache's pack, not the photos
    ram_share: int = 0  # bytes of what is read from files that stay in RAM
    notes: tuple[str, ...] = ()

    @property
    def is_resident(self) -> bool:
        return self.holder == self.planner.device

    @property
    def device_bytes(self) -> int:
        return self.planner.table.nbytes if self.is_resident else self.planner.ring.device_bytes

    @property
    def ram_bytes(self) -> int:
        total, staging = self.planner.table.nbytes, self.planner.ring.source_bytes
        if self.holder is None:
            return (total if self.name == "cpu" else self.ram_share) + staging
        if self.holder != _RAM:
            return 0
        return total + staging * (not self.pinned and not self.is_resident)

    def describe(self) -> list[str]:
        planner = self.planner
        images = f"{len(planner.views):,} views, {format_size(planner.table.nbytes)}"
        return [f"Images: {images}, on {self.name} ({self.reason})", *self.notes]

    def needs(self) -> list[str]:
        """Lines that say how many bytes each device needs and has."""
        planner, size = self.planner, format_size
        lines = [
            f"{planner.device}: {size(self.device_bytes)} for images, and for the model "
            f"{size(planner.start_bytes)} at the start and about {size(planner.peak_bytes)} at "
            f"most; the run may plan on {planner.budget.describe()}",
            f"RAM: {size(self.ram_bytes)} for images; {size(available_ram())} is available",
        ]
        if self.holder not in (None, _RAM, planner.device):
            lines.append(f"{self.holder}: {size(planner.table.nbytes)} for images")
        if self.cached:
            cache, pack = planner.cache, planner.pack
            state = "already there" if cache.holds(pack) else f"room for {size(cache.room(pack))}"
            lines.append(f"Disk: {size(pack.nbytes)} in {cache.folder}; {state}")
        else:
            lines.append("Disk: nothing for images")
        return lines


@dataclass
class Planner:
    """A run's sizes, and the rules that turn them into a placement."""

    views: Sequence[View]
    budget: MemoryBudget
    data_device: str = "auto"
    ram_budget: int | None = None
    cache: ImageCache = field(default_factory=ImageCache)
    start_bytes: int = 0  # what the model takes of the training device at the start
    peak_bytes: int = 0  # and what it is expected to take at most
    batch_size: int = 1  # the views that this process reads for a step
    local_ranks: int = 1

    @property
    def device(self) -> torch.device:
        return _RAM if self.budget.device.type == "cpu" else self.budget.device

    @cached_property
    def table(self) -> TargetOffsets:
        return TargetOffsets(self.views)

    @cached_property
    def ring(self) -> RingShape:
        return RingShape.fitting(self.table, self.batch_size)

    @cached_property
    def pack(self) -> Pack:
        return Pack(self.views)

    def choose(self) -> Placement:
        """Follow `data_device`, or raise `UserError` if that cannot fit."""
        try:
            asked = parse_data_device(self.data_device)
        except ValueError as error:
            raise UserError(f"--data_device: {error}") from None
        self.budget.allow_images(self.ram_budget or 0)
        self.peak_bytes = max(self.start_bytes, self.peak_bytes)
        if asked == "auto":
            placement = self._first_that_fits()
        elif asked == "disk":
            placement = self._on_disk("as asked", self.ram_budget or 0)
        else:
            placement = self._asked_ram() if asked == "cpu" else self._asked_gpu(asked)
        if (needed := self.start_bytes + placement.device_bytes) > self.budget.room:
            raise UserError(
                f"Training needs {format_size(needed)} on {self.device} from the start, but may "
                f"plan on only {self.budget.describe()}. Raise --vram_budget, free some memory, "
                "or use a smaller --resolution or fewer Gaussians (--cap_max)."
            )
        return placement

    def below(self, placement: Placement) -> Placement | None:
        """Where `auto` moves resident images when the Gaussians need their room."""
        if self.data_device != "auto" or self.ring.device_bytes >= placement.device_bytes:
            return None
        reason = f"auto: the Gaussians need the room on {self.device}"
        return self._on_disk(reason, 0) if self.device == _RAM else self._off_gpu(reason)

    def _first_that_fits(self) -> Placement:
        size, room = format_size, self._device_room(self.peak_bytes)
        beside = f"beside a model of about {size(self.peak_bytes)}"
        fits = self.table.nbytes <= max(room, self.ring.device_bytes)
        if self.device != _RAM:
            if fits:
                reason = f"auto: {size(room)} is spare there {beside}"
                return Placement(self, str(self.device), reason, self.device)
            return self._off_gpu(f"auto: {self.device} has only {size(room)} spare {beside}")
        room = min(room, self._ram_room())
        in_ram = self._in_ram(f"auto: RAM has {size(room)} for them", room)
        return in_ram or self._on_disk(f"auto: RAM has only {size(room)} for them {beside}", room)

    def _off_gpu(self, reason: str) -> Placement:
        room = self._ram_room()
        in_ram = self._in_ram(f"{reason}; RAM has {format_size(room)} for them", room)
        return in_ram or self._on_disk(f"{reason}, and RAM only {format_size(room)}", room)

    def _asked_gpu(self, asked: str) -> Placement:
        holder = self._find_gpu(asked)
        if holder == self.device:
            room = self._device_room(self.start_bytes)
        else:
            room = MemoryBudget(holder).limit
        if self.table.nbytes > room:
            fitting = "cpu" if self._in_ram("", self._ram_room()) else "disk"
            raise self._refusal(f"on {holder}", room, fitting)
        notes: tuple[str, ...] = ()
        if holder == self.device and self.table.nbytes > self._device_room(self.peak_bytes):
            notes = ("They may leave the Gaussians short of room; --data_device auto would not.",)
        return Placement(self, str(holder), "as asked", holder, notes=notes)

    def _find_gpu(self, asked: str) -> torch.device:
        index = asked.partition(":")[2]
        if not index and self.device.type == "cuda":
            return self.device
        count = torch.cuda.device_count()
        if int(index or 0) >= count:
            present = ", ".join(f"cuda:{gpu}" for gpu in range(count)) or "none"
            raise UserError(
                f"--data_device {asked}: there is no such GPU (GPUs present: {present}). "
                "--data_device auto works on any machine."
            )
        return torch.device("cuda", int(index or 0))

    def _asked_ram(self) -> Placement:
        room = self._ram_room()
        if self.device == _RAM:
            room = min(room, self._device_room(self.start_bytes))
        if placement := self._in_ram("as asked", room):
            return placement
        within = "" if self.ram_budget is None else " within --ram_budget"
        raise self._refusal(f"of RAM{within}", room, "disk")

    def _in_ram(self, reason: str, room: int) -> Placement | None:
        total = self.table.nbytes
        if self.local_ranks > 1 and total <= room and not self.cache.obstacle(self.pack):
            note = f"All ranks read {self.cache.path(self.pack)}, which the system keeps in RAM."
            return Placement(self, "cpu", reason, cached=True, notes=(note,))
        room //= self.local_ranks
        if total > room:
            return None
        pinned = self.device.type == "cuda" and total <= _MOST_PINNED
        return Placement(self, "cpu", reason, _RAM, pinned)

    def _on_disk(self, reason: str, ram_room: int) -> Placement:
        cache, obstacle = self.cache, self.cache.obstacle(self.pack)
        if obstacle:
            notes = [without_cache(obstacle)]
        else:
            state = "reused" if cache.holds(self.pack) else "new"
            notes = [f"Image cache: {cache.path(self.pack)} ({state})"]
            if is_ram_backed(cache.folder):
                notes.append(f"{cache.folder} takes RAM, not disk. Name a disk with --cache_dir.")
        # Ranks would each keep the same images; the system's file cache keeps them once for all.
        shared_by_ranks = self.local_ranks > 1 and not obstacle
        share = 0 if shared_by_ranks else min(ram_room // self.local_ranks, self.table.nbytes)
        if share:
            notes.append(f"RAM keeps up to {format_size(share)} of them (see --ram_budget).")
        return Placement(
            self, "disk", reason, cached=not obstacle, ram_share=share, notes=tuple(notes)
        )

    def _device_room(self, model_bytes: int) -> int:
        return max(0, self.budget.room - model_bytes)

    def _ram_room(self) -> int:
        """The RAM for images of all this machine's ranks. --ram_budget overrides the caution."""
        if self.ram_budget is not None:
            return self.ram_budget
        available = available_ram()
        if self.device == _RAM and self.budget.is_users:
            available = max(available, self.budget.limit)
        if self.data_device == "auto":
            models = self.peak_bytes * self.local_ranks if self.device == _RAM else 0
            return int(_AUTO_RAM_SHARE * max(0, available - models))
        return int(_ASKED_RAM_SHARE * available)

    def _refusal(self, where: str, room: int, fitting: str) -> UserError:
        return UserError(
            f"--data_device {self.data_device}: {len(self.views):,} images need "
            f"{format_size(self.table.nbytes)} {where}, but only {format_size(room)} is free for "
            f"them. --data_device {fitting} would fit."
        )


def without_cache(obstacle: str) -> str:
    return f"No image cache: {obstacle}. Photos are decoded at each visit, which is slower."
