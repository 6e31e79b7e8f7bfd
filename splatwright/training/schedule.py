"""Everything about a step that follows from the options alone."""

import math

import numpy as np

from arguments.optimization import OptimizationOptions
from diff_gaussian_rasterization.fused.adam import AdamSchedule, AdamSettings, Group
from scene.schedules import get_expon_lr_func


class Schedule:
    """Each step's rates, depth weight, SH degree and background.

    Iterations count images: step t trains on the batch that ends at t * batch_size.
    """

    def __init__(self, options: OptimizationOptions, extent: float, white_background: bool) -> None:
        self.iterations = options.iterations
        self.batch_size = batch = options.batch_size
        self.steps = self.step_of(options.iterations)
        self.background = (float(white_background),) * 3
        self._options = options

        # These arrays hold step t at index t - 1.
        self.reached = reached = np.arange(1, self.steps + 1) * batch  # iterations
        self.rate_gain = gain = math.sqrt(batch)  # multiplies every learning rate
        rates = np.empty((self.steps, len(Group)))
        rates[:, Group.POSITION] = extent * get_expon_lr_func(
            options.position_lr_init,
            options.position_lr_final,
            max_steps=options.position_lr_max_steps,
        )(reached)
        rates[:, Group.BASE_COLOR] = options.feature_lr
        rates[:, Group.HIGHER_SH] = options.feature_lr * options.higher_sh_lr_share
        rates[:, Group.OPACITY] = options.opacity_lr
        rates[:, Group.SCALE] = options.scaling_lr
        rates[:, Group.ROTATION] = options.rotation_lr
        if options.cooldown:
            left = 1 - np.arange(self.steps) / self.steps
            rates *= np.minimum(left / options.cooldown, 1)[:, None]
        # Adam's second moment averages over the others' turns too, which lengthens each step.
        turns = options.turns
        rates[(reached > turns.start) & (reached <= turns.stop)] /= math.sqrt(options.ensemble)
        single = AdamSettings()
        settings = AdamSettings(
            single.beta1**batch,
            single.beta2**batch,
            single.epsilon / gain,
            sparse=options.optimizer_type == "sparse_adam",
        )
        self.adam = AdamSchedule(gain * rates, settings)

        # Inverse depths grow as a scene's units shrink, and would drown the colours' loss.
        self.depth_weights = min(extent, 1) * get_expon_lr_func(
            options.depth_l1_weight_init, options.depth_l1_weight_final, max_steps=self.iterations
        )(reached)

    def step_of(self, iteration: int) -> int:
        """Return the step that reaches or crosses an iteration."""
        return -(-iteration // self.batch_size)

    def iteration_of(self, step: int) -> int:
        return min(step * self.batch_size, self.iterations)

    def sh_raises(self, step: int) -> int:
        """Return how often the SH degree has been due to rise, at this step or before."""
        return step * self.batch_size // self._options.sh_degree_interval

    def last_step_before_sh_raise(self, step: int) -> int:
        return self.step_of((self.sh_raises(step) + 1) * self._options.sh_degree_interval) - 1

    def backgrounds(self, done: int, steps: int) -> np.ndarray:
        """Return colours [steps, batch_size, 3] for the steps after the first `done`."""
        shape = (steps, self.batch_size)
        if not self._options.random_background:
            return np.full((*shape, 3), self.background[0], np.float32)
        # One counter value gives four numbers, so an image's colour depends on its place alone.
        bits = np.random.Philox(key=self._options.seed, counter=done * self.batch_size)
        colors = np.random.Generator(bits).random((*shape, 4))[..., :3].astype(np.float32)
        random_steps = round(self._options.random_background_share * self.steps)
        colors[max(random_steps - done, 0) :] = self.background[0]
        return colors
