"""The options that make up a training recipe. The defaults are the published one."""

from dataclasses import dataclass

from .option import option, original

MAX_ITERATIONS = 10_000_000


@dataclass(frozen=True)
class OptimizationOptions:
    iterations: int = original(
        30_000, "images to train on", low=1, high=MAX_ITERATIONS, counts_iterations=True
    )
    batch_size: int = option(
        1, "images a step; rates and betas scale by themselves", low=1, high=64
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
    feature_lr: float = original(0.0025, "rate of the base colour; higher SH bands get 1/20 of it")
    opacity_lr: float = original(0.025, "rate of the opacity")
    scaling_lr: float = original(0.005, "rate of the scales")
    rotation_lr: float = original(0.001, "rate of the rotation")
    exposure_lr_init: float = original(0.01, "first exposure rate")
    exposure_lr_final: float = original(0.001, "last exposure rate")
    exposure_lr_delay_steps: int = original(
        0, "iterations over which the exposure rate eases in", counts_iterations=True
    )
    exposure_lr_delay_mult: float = original(0.0, "share of the exposure rate at the very start")
    sh_degree_interval: int = option(
        1000, "iterations after which another SH band is trained", low=1, counts_iterations=True
    )

    lambda_dssim: float = original(0.2, "weight of SSIM in the loss; L1 has the rest", high=1)
    depth_l1_weight_init: float = original(1.0, "first weight of the depth loss")
    depth_l1_weight_final: float = original(0.01, "last weight of the depth loss")
    random_background: bool = original(False, "train each image on a background of a random colour")

    densify: str = option("original", "how Gaussians come and go", choices=("original", "mcmc"))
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
    densify_grad_threshold: float = original(
        0.0002, "mean screen-space gradient from which a Gaussian is cloned or split"
    )
    percent_dense: float = original(
        0.01, "size, in scene extents, above which a Gaussian is split and not cloned"
    )
