"""Each stage as its kernel launches."""

from __future__ import annotations

from typing import Callable

from ..native.structs import CONSTANTS, Struct
from .launcher import Launcher
from .lists import BLOCK, CudaTileLists, divide_up

_CELLS = CONSTANTS["CELLS_A_SIDE"] ** 2


class CudaStages:
    def __init__(self, launcher: Launcher) -> None:
        self.device = launcher.device
        self._launcher = launcher

    def project(self, model: Struct) -> None:
        threads = CONSTANTS["PROJECT_BLOCK"]
        blocks = divide_up(model.out.count, threads) * model.views
        self._launcher.launch("project_model", blocks, threads, model)

    def tile_lists(self) -> CudaTileLists:
        return CudaTileLists(self._launcher)

    def loss(self, frame: Struct) -> None:
        self.before_loss(frame)
        threads = CONSTANTS["LOSS_BLOCK"]
        blocks = self._launcher.resident_blocks("loss_photometric", threads)
        self._launcher.launch("loss_photometric", blocks, threads, frame)
        self.after_loss(frame)
        if frame.gradients.inverse_depth:
            self._each_pixel("loss_depth", frame)

    def before_loss(self, frame: Struct) -> None:
        if frame.shrink > 1:
            self._each_pixel("loss_shrink", frame)
        if frame.has_appearance:
            self._each_pixel("loss_appearance", frame)
        if frame.exposure:
            self._each_pixel("loss_expose", frame)
        if frame.has_cells:
            self._each("loss_weigh_cells", 32 * _CELLS, frame)

    def after_loss(self, frame: Struct) -> None:
        measuring = BLOCK * self._launcher.multiprocessors  # each block ends with many atomics
        if frame.has_appearance:
            self._each_pixel("loss_appearance_backward", frame)
        if frame.measures_appearance:
            self._each("loss_measure_appearance", measuring, frame)
        if frame.measures_pose:
            self._each("loss_measure_pose", measuring, frame)
        if frame.exposure:
            self._each_pixel("loss_expose_backward", frame)

    def update(self, model: Struct) -> None:
        kernel = "update_model" if model.views == 1 else "update_model_batch"
        self._each(kernel, model.out.count, model, CONSTANTS["UPDATE_BLOCK"])

    def advance(self, job: Struct) -> None:
        self._each("step_exposure", job.exposure_values, job)
        if job.has_cells:
            self._each("step_keep_cell_errors", _CELLS, job)
        self._each("step_advance", 1, job)

    def project_inputs(self, inputs: Struct) -> None:
        self._each("project_inputs", max(inputs.out.count, 1), inputs, CONSTANTS["INPUTS_BLOCK"])

    def project_inputs_backward(self, inputs: Struct) -> None:
        self._each("project_inputs_backward", inputs.out.count, inputs, CONSTANTS["INPUTS_BLOCK"])

    def move_frame(self, source: Struct, target: Struct) -> None:
        blocks = divide_up(source.max_width * source.max_height, BLOCK)
        self._launcher.launch("move_frame", blocks, BLOCK, source, target)

    def find_neighbours(self, job: Struct) -> None:
        self._each("find_neighbours", job.count, job)

    def count_splats(self, job: Struct) -> None:
        self._each("exchange_count", job.samples, job)

    def project_packed(self, exchange: Struct) -> None:
        self._each("exchange_empty_slots", exchange.model.views, exchange)
        self._each("project_packed", exchange.model.out.count, exchange, CONSTANTS["PACKED_BLOCK"])

    def unpack_splats(self, exchange: Struct) -> None:
        self._each("exchange_unpack_splats", exchange.gathered.count, exchange)

    def pack_gradients(self, exchange: Struct) -> None:
        self._each("exchange_pack_gradients", exchange.gathered.count, exchange)

    def unpack_gradients(self, exchange: Struct) -> None:
        model = exchange.model
        self._each("exchange_unpack_gradients", max(model.out.count, 1) * model.views, exchange)

    def record(self, run: Callable[[], None]) -> Callable[[], None]:
        return self._launcher.record(run)

    def _each(self, kernel: str, threads: int, job: Struct, block: int = BLOCK) -> None:
        self._launcher.launch(kernel, divide_up(threads, block), block, job)

    def _each_pixel(self, kernel: str, frame: Struct) -> None:
        # These kernels loop over the pixels, so the grid need only fill the device.
        threads = min(frame.max_width * frame.max_height, 2048 * self._launcher.multiprocessors)
        self._each(kernel, threads, frame)
