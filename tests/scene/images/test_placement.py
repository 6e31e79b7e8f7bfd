"""Choices and budgets on made-up machines. Planning allocates nothing, so it needs no GPU."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from diff_gaussian_rasterization.fused.adam import AdamSchedule, AdamSettings, Group
from diff_gaussian_rasterization.fused.state import GaussianState
from diff_gaussian_rasterization.targets import TargetLayout
from scene.errors import UserError
from scene.images import budget as budget_module
from scene.images import placement as placement_module
from scene.images.budget import MemoryBudget, estimated_model_bytes, model_bytes
from scene.images.cache import ImageCache
from scene.images.order import ViewOrder
from scene.images.placement import Planner
from scene.images.store import ImageStore
from scene.limits import GIB, MIB
from splatwright.training.checkpoint import Snapshot
from tests.support.stores import CPU, NoiseSource, check_plan, mixed_sources

GPU = torch.device("cuda", 1)


@pytest.fixture
def machine(monkeypatch):
    """Three GPUs of 24 GiB, of which GPU 0 must not be asked anything."""
    free = SimpleNamespace(gpus={1: 24 * GIB, 2: 24 * GIB}, ram=64 * GIB, disk=500 * GIB, cap=1.0)
    fakes = {
        "device_count": lambda: 3,
        "mem_get_info": lambda device: (free.gpus[device.index], 24 * GIB),
        "memory_reserved": lambda device: 0,
        "get_per_process_memory_fraction": lambda device: free.cap,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake, raising=False)
    for module in (placement_module, budget_module):
        monkeypatch.setattr(module, "available_ram", lambda: free.ram)
    monkeypatch.setattr(ImageCache, "_free", lambda _: free.disk)
    return free


@pytest.fixture
def place(machine, tmp_path):
    """Places 4K photos (750 take 17.4 GiB) beside a model that grows from 1 to 3 GiB."""

    def place(data_device="auto", count=750, vram=None, ranks=1, device=GPU, ram_budget=None):
        sources = [NoiseSource(seed, TargetLayout(3840, 2160)) for seed in range(count)]
        budget, cache = MemoryBudget(device, vram), ImageCache(tmp_path / "cache")
        try:
            sizes = GIB, 3 * GIB, 1, ranks
            return Planner(sources, budget, data_device, ram_budget, cache, *sizes).choose()
        finally:
            assert not any(source.decodings for source in sources)
            assert not list(tmp_path.iterdir())

    return place


def test_auto_takes_the_first_of_gpu_ram_and_disk_that_fits_and_says_why(place, machine):
    assert place(count=600).name == "cuda:1"
    in_ram = place()
    assert (in_ram.name, in_ram.pinned) == ("cpu", False)
    assert in_ram.device_bytes <= 150 * MIB
    assert "17.4 GiB, on cpu (auto: cuda:1 has only 16.8 GiB spare" in in_ram.describe()[0]
    machine.ram = 20 * GIB
    on_disk = place()
    assert (on_disk.name, on_disk.cached, on_disk.ram_share) == ("disk", True, 12 * GIB)
    assert "RAM only 12.0 GiB" in on_disk.describe()[0]
    assert "Disk: 17.4 GiB" in on_disk.needs()[-1]
    machine.disk = 10 * GIB
    assert (place().name, place().cached) == ("disk", False)


def test_auto_on_a_cpu(place, machine):
    assert place(device=CPU).is_resident
    machine.ram = 16 * GIB
    assert place(device=CPU).name == "disk"


def test_budgets_steer_auto(place):
    assert place(count=200).name == "cuda:1"
    assert place(count=200, vram=6 * GIB).name == "cpu"
    limited = place(count=200, vram=6 * GIB, ram_budget=GIB)
    assert (limited.name, limited.ram_share) == ("disk", GIB)


def test_explicit_disk_keeps_nothing_in_ram_unless_asked(place):
    assert place("disk").ram_share == 0
    assert place("disk", ram_budget=2 * GIB).ram_share == 2 * GIB


def test_only_a_small_set_is_pinned_whole(place):
    small = place("cpu", 30, ram_budget=800 * MIB)
    assert (small.pinned, small.ram_bytes) == (True, small.planner.table.nbytes)
    assert not place("cpu", 50).pinned


def test_refusals_give_the_need_the_room_and_the_flag_that_fits(place, machine):
    with pytest.raises(UserError, match=r"17\.4 GiB on cuda:1, but only 4\.4 GiB.*device cpu w"):
        place("cuda", vram=6 * GIB)
    machine.ram = 10 * GIB
    with pytest.raises(UserError, match="--data_device disk would fit"):
        place("cuda", vram=6 * GIB)
    with pytest.raises(UserError, match=r"17\.4 GiB of RAM, but only 9\.0 GiB.*device disk would"):
        place("cpu")
    with pytest.raises(UserError, match=r"needs 1\.1 GiB on cuda:1.*--vram_budget"):
        place("disk", vram=GIB)


def test_another_gpu_holds_the_images_and_an_absent_one_is_refused(place, machine):
    assert place("cuda").holder == place("cuda:1").holder == GPU
    other = place("cuda:2")
    assert (other.name, other.is_resident, other.ram_bytes) == ("cuda:2", False, 0)
    machine.gpus[2] = 4 * GIB
    with pytest.raises(UserError, match=r"on cuda:2, but only 2\.0 GiB"):
        place("cuda:2")
    with pytest.raises(UserError, match="GPUs present: cuda:0, cuda:1, cuda:2"):
        place("cuda:3")


def test_ram_does_not_multiply_by_the_ranks(place, machine):
    shared = place("cpu", ranks=4)
    assert (shared.name, shared.holder, shared.cached, shared.ram_share) == ("cpu", None, True, 0)
    machine.disk = 0
    assert place(ranks=4).ram_share * 4 <= 0.6 * machine.ram


def test_the_limit_follows_the_desktop_the_user_and_torch(machine):
    assert MemoryBudget(GPU).limit == 22 * GIB
    assert MemoryBudget(GPU, 23 * GIB).limit == 23 * GIB
    assert MemoryBudget(GPU, 99 * GIB).limit == 24 * GIB
    machine.cap = 0.25
    assert MemoryBudget(GPU).limit == MemoryBudget(GPU, 8 * GIB).limit == 6 * GIB


def test_explicit_budgets_hold_above_free_memory(place, machine):
    machine.ram = machine.gpus[1] = GIB // 2
    assert place(count=200, vram=20 * GIB).name == "cuda:1"
    for asked in ("auto", "cpu"):
        assert place(asked, vram=6 * GIB, ram_budget=20 * GIB).name == "cpu"
        assert place(asked, device=CPU, ram_budget=24 * GIB).is_resident
        assert place(asked, device=CPU, vram=40 * GIB).is_resident
    assert place("disk", vram=6 * GIB, ram_budget=2 * GIB).ram_share == 2 * GIB


@pytest.mark.parametrize(("limit", "grows"), [(20 * GIB, True), (None, False)])
def test_only_a_default_budget_shrinks_with_free_memory(machine, limit, grows):
    images = SimpleNamespace(device_bytes=0, demote=lambda: False)
    reserve = MemoryBudget(GPU, limit).reserver(FakeStepper(100), images)
    machine.gpus[1] = 0
    with mock.patch.object(MemoryBudget, "_return_cached_memory"):
        assert (reserve(200) == 200) == grows


@pytest.mark.parametrize("degree", [0, 3])
def test_the_plan_on_a_cpu_counts_a_checkpoints_copies(degree):
    state = GaussianState(
        1000, degree, AdamSchedule(np.ones((1, len(Group))), AdamSettings()), 0, CPU
    )
    saved = Snapshot.of_state(state, active_sh_degree=0)
    copies = [*saved.gaussians, *saved.moments[0], *saved.moments[1], saved.statistics]
    stepper = SimpleNamespace(state=state, scratch_bytes=lambda rows: 0)
    assert model_bytes(stepper, 1000) >= sum(array.nbytes for array in [*state.arrays(), *copies])


class FakeStepper:
    def __init__(self, count):
        self.state = GaussianState(count, 3, None, 0, CPU)
        self.releases = 0

    def scratch_bytes(self, capacity):
        return 10_000 + 100 * capacity

    def release_scratch(self):
        self.releases += 1


@pytest.fixture
def growing(tmp_path, said):
    """100 Gaussians and 0.4 MiB of images within 1 MiB."""
    opened = []

    def growing(data_device, most_rows=None, is_viewed=False):
        run = SimpleNamespace(stepper=FakeStepper(100), sources=mixed_sources(240), said=said)
        run.budget = MemoryBudget(CPU, MIB)
        cache, start = ImageCache(tmp_path), model_bytes(run.stepper, 100)
        placement = Planner(run.sources, run.budget, data_device, None, cache, start).choose()
        run.images = ImageStore(placement, ViewOrder(240, 0), progress=False)
        run.reserve = run.budget.reserver(run.stepper, run.images, most_rows, is_viewed=is_viewed)
        opened.append(run.images)
        return run

    yield growing
    for images in opened:
        images.close()


def test_growth_leaps_within_the_cap(growing):
    run = growing("auto", most_rows=250)
    assert [run.reserve(rows) for rows in (90, 200, 220)] == [90, 200, 220]
    assert (run.stepper.state.capacity, run.stepper.releases) == (224, 1)
    assert (run.reserve(245), run.stepper.state.capacity) == (245, 250)
    assert (run.images.name, run.said) == ("cpu", [])


def test_images_move_down_before_growth_stops(growing):
    run = growing("auto")
    assert (run.reserve(500), run.images.name, len(run.said)) == (500, "disk", 1)
    check_plan(run.images, run.sources, 30, 50)
    most = run.reserve(5000)
    assert run.reserve(6000) == most == run.stepper.state.capacity
    needs = [model_bytes(run.stepper, rows) + run.images.device_bytes for rows in (most, most + 1)]
    assert needs[0] <= run.budget.room < needs[1]
    assert len(run.said) == 2
    assert f"Growth stops at {most:,} Gaussians" in run.said[1]


def test_work_is_held_to_a_users_budget_until_it_needs_more(machine, monkeypatch, said):
    def work():
        seen.append(24 * machine.cap)
        if seen[-1] < needed:
            raise torch.cuda.OutOfMemoryError

    def cap(share, _):
        machine.cap = share

    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", cap)
    budget, seen = MemoryBudget(GPU, 6 * GIB), []
    for needed in (5, 7, 7):  # noqa: B007  (`work` reads it)
        budget.attempt(work, reset=lambda: seen.append("reset"))
    assert seen == [6, 6, "reset", 24, 24] and machine.cap == 1
    assert said == ["The run needs more than its --vram_budget of 6.0 GiB."]


def test_only_a_run_with_a_viewer_keeps_room_for_it(growing):
    assert growing("cpu", is_viewed=True).reserve(5000) < growing("cpu").reserve(5000)


def test_ten_million_gaussians_on_4k_photos_may_resume_within_6_gib():
    ring = 4 * 3 * (pixels := 3840 * 2160)
    assert estimated_model_bytes(10**7, 3, pixels, GPU) + ring <= MemoryBudget(CPU, 6 * GIB).room


def test_an_explicit_store_stays_and_no_gaussian_is_taken_away(growing):
    run = growing("cpu")
    most = run.stepper.state.count = run.reserve(800)
    assert (100 < most < 800, run.images.name) == (True, "cpu")
    run.stepper.scratch_bytes = lambda capacity: MIB
    assert run.reserve(most + 1) == most


def test_running_out_of_memory_half_way_through_growth_only_stops_growth(growing, monkeypatch):
    run, new_zeros = growing("cpu"), torch.Tensor.new_zeros

    def fail_on_colours(tensor, *shape):
        if tensor.dim() == 3:
            raise torch.cuda.OutOfMemoryError
        return new_zeros(tensor, *shape)

    monkeypatch.setattr(torch.Tensor, "new_zeros", fail_on_colours)
    assert run.reserve(200) == 100
    assert {len(array) for array in run.stepper.state.arrays()} == {100}
    assert "Growth stops" in run.said[0]
