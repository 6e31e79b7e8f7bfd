"""Short training runs on the CPU, and what they leave."""

from dataclasses import dataclass, field

from diff_gaussian_rasterization.fused.step import StepSettings
from diff_gaussian_rasterization.reference.losses import l1, ssim
from scene.storage.model_folder import find_iteration, ply_path
from splatwright.training.run import train

QUICK = {
    "preset": "original",
    "device": "cpu",
    "data_device": "cpu",
    "disable_viewer": True,
    "sh_degree": 1,
}

# Densifies, resets the opacity and raises the SH degree within 12 iterations.
BUSY = {
    "iterations": 12,
    "densify_from_iter": 2,
    "densification_interval": 4,
    "opacity_reset_interval": 9,
    "sh_degree_interval": 7,
    "random_background": True,
    "exposure": True,
}


def quick_train(scene, folder, **flags):
    return train(source_path=scene, model_path=folder, **{**QUICK, "iterations": 4, **flags})


def built_in_loss(inputs):
    loss = 0.8 * l1(inputs.image, inputs.photo) + 0.2 * (1 - ssim(inputs.image, inputs.photo))
    if inputs.photo_inverse_depth is None:
        return loss
    error = (inputs.inverse_depth - inputs.photo_inverse_depth).abs()
    return loss + inputs.depth_weight * (error * inputs.depth_mask).mean()


def command_words(**flags):
    words = []
    for name, value in flags.items():
        words += [f"--{name}", *([] if value is True else [str(value)])]
    return words


def ply_bytes(folder, iteration=-1):
    return ply_path(folder, find_iteration(folder, iteration)).read_bytes()


@dataclass
class ScriptedStrategy:
    """Calls `actions[iteration](state)` and nothing else."""

    actions: dict = field(default_factory=dict)
    resets = rounds = ()

    def prepare(self, start):
        return start

    def expected_count(self):
        return 0

    def next_event(self, iteration):
        return min((i for i in self.actions if i > iteration), default=None)

    def step_settings(self, iteration):
        return StepSettings()

    def act(self, state, iteration, reserve):
        self.actions[iteration](state)
