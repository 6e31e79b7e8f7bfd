"""The options that make up a training recipe. The defaults are the published one."""

from dataclasses import dataclass

from arguments.option import option, original
from arguments.presets import STRATEGY_VALUES

MAX_ITERATIONS = 10_000_000
_WHOLE_MODEL_FROM = (
    0.9  # share of the run; the rest fits all Gaussians at once, as viewers draw them
)


@dataclass(frozen=True)
class OptimizationOptions:
    iterations: int = original(
        30_000, "images to train on", low=1, high=MAX_ITERATIONS, counts_iterations=True
    )
    batch_size: int = option(
        1,
        "images a step (a multiple of torchrun's ranks); rates and betas scale by themselves",
        low=1,
        high=64,
    )
    seed: int = option(0, "seed of the view order and all other randomness", high=2**32 - 1)

    optimizer_type: str = original(
        "default",
        "Adam, or Adam on visible Gaussians only and without bias correction",
        choices=("default", "sparse_adam"),
    )
    position_lr_init: float = original(0.00016, "first position rate, in scene extents")
    position_lr_final: float = original(0.0000016, "last position rate, in scene extents")
    position_lr_delay_mult: float = original(0.01, "has no effect, as in the original")
    position_lr_max_steps: int = original(
        30_000,
        "iteration at which the last position rate is reached",
        low=1,
        counts_iterations=True,
    )
    feature_lr: float = original(0.0025, "rate of the base colour")
    higher_sh_lr_share: float = option(0.05, "rate of the higher SH bands, as a share of that")
    opacity_lr: float = original(0.025, "rate of the opacity")
    scaling_lr: float = original(0.005, "rate of the scales")
    rotation_lr: float = original(0.001, "rate of the rotation")
    cooldown: float = option(
        0.0, "last share of the run, over which all those rates fall evenly to zero", high=1
    )
    exposure_lr_init: float = original(0.01, "first exposure rate")
    exposure_lr_final: float = original(0.001, "last exposure rate")
    exposure_lr_delay_steps: int = original(
        0, "iterations over which the exposure rate eases in", counts_iterations=True
    )
    exposure_lr_delay_mult: float = original(0.0, "share of the exposure rate at the very start")
    refine_poses: bool = option(False, "correct poses and focal lengths, if the photos call for it")
    sh_degree_interval: int = option(
        1000, "iterations after which another SH band is trained", low=1, counts_iterations=True
    )

    coarse_until_iter: int = option(
        0, "train on shrunk images up to this iteration", counts_iterations=True
    )
    coarse_factor: int = option(4, "shrink them by this at first, then by less", low=1, high=16)
    # With fewer than the default a GPU's step is hardly cheaper.
    coarse_pixels: int = option(80_000, "but never to fewer pixels than this", low=1)

    lambda_dssim: float = original(0.2, "weight of SSIM in the loss; L1 has the rest", high=1)
    structure_until_iter: int = option(
        0, "up to this iteration SSIM weighs four times as much", counts_iterations=True
    )
    lambda_huber: float = option(
        0.0, "after densification, this times Huber's loss replaces L1; 0 keeps L1"
    )
    depth_l1_weight_init: float = original(1.0, "first weight of the depth loss")
    depth_l1_weight_final: float = original(0.01, "last weight of the depth loss")
    random_background: bool = original(False, "train each image on a background of a random colour")
    random_background_share: float = option(
        1.0, "first share of the run with such backgrounds", high=1
    )
    dropout: float = option(
        0.0, "share of the Gaussians that steps leave out, against overfitting", high=0.5
    )
    passers_by: bool = option(False, "ignore what a photo shows and the others contradict")

    densify: str = option("original", "how Gaussians come and go", choices=tuple(STRATEGY_VALUES))
    cap_max: int | None = option(None, "hard limit on the number of Gaussians", low=1)
    densify_from_iter: int = original(
        500, "densify after this iteration", low=-1, counts_iterations=True
    )
    densify_until_iter: int = original(
        15_000, "densify before this iteration", low=-1, counts_iterations=True
    )
    densification_interval: int = original(
        100, "iterations between densifications", low=1, counts_iterations=True
    )
    opacity_reset_interval: int = original(
        3000, "iterations between opacity resets", low=1, counts_iterations=True
    )
    opacity_reset_value: float = option(
        0.01, "opacity to which a reset lowers every Gaussian; 1 for no resets", low=1e-6, high=1
    )
    densify_grad_threshold: float = original(
        0.0002,
        "original: mean screen-space gradient from which a Gaussian is cloned or split",
        strategies=("original",),
    )
    percent_dense: float = original(
        0.01,
        "original: size, in scene extents, above which a Gaussian is split and not cloned",
        strategies=("original",),
    )
    budget_factor: float = option(
        90.0,
        "without --cap_max, mcmc and long_axis grow to this many Gaussians times the square root "
        "of the pixels in all training views",
        strategies=("mcmc", "long_axis"),
    )
    adapt_budget: bool = option(
        False,
        "raise that budget for a scene of which each photo shows little, and fit it to the memory",
        strategies=("mcmc", "long_axis"),
    )
    growth_power: float = option(
        0.5,
        "long_axis: the budget is released as this power of the progress; higher is later",
        low=0.1,
        high=4,
        strategies=("long_axis",),
    )
    split_threshold: float = option(
        0.00027,
        "long_axis: mean absolute gradient from which a Gaussian may be split",
        strategies=("long_axis",),
    )
    opacity_fade: float = option(
        0.003,
        "long_axis: fall in the logit of a Gaussian's opacity for each image that shows it",
        strategies=("long_axis",),
    )
    scale_fade: float = option(
        0.0004, "long_axis: likewise, in the logarithm of its scales", strategies=("long_axis",)
    )
    ensemble: int = option(
        1,
        "long_axis: train this many copies of the model in turns, and join them at the end",
        low=1,
        high=16,
        strategies=("long_axis",),
    )
    ensemble_from_iter: int = option(
        3000,
        "long_axis: make those copies after this iteration",
        low=1,
        counts_iterations=True,
        strategies=("long_axis",),
    )
    clear_fog: bool = option(
        False,
        "long_axis: keep the cameras' path clear of fog, and do not split along the line of sight",
        strategies=("long_axis",),
    )
    sky: bool = option(
        False, "long_axis: keep the sky far away, if the photos show one", strategies=("long_axis",)
    )
    opacity_reg: float = option(0.0, "weight of the mean opacity in the loss (mcmc: 0.01)")
    scale_reg: float = option(0.0, "weight of the mean scale in the loss (mcmc: 0.01)")
    noise_lr: float = option(0.0, "strength of faint Gaussians' random walk (mcmc: 500000)")

    @property
    def dropout_end(self) -> int:
        """The iteration after which no step leaves Gaussians out."""
        return int(_WHOLE_MODEL_FROM * self.iterations)

    @property
    def turns(self) -> range:
        """The iterations after which a step trains only one member of the ensemble."""
        return range(self.ensemble_from_iter, self.dropout_end if self.ensemble > 1 else 0)
