"""Recipes by name. A preset is a set of option values, and any flag overrides it.

Its values suit its own `iterations`. When the user gives another number, the options that count
iterations are stretched alike, except under `original`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

DEFAULT_PRESET, PUBLISHED_PRESET = "auto", "original"
MOST_VIEWS = 400  # that a preset's iterations suit; more views get more in proportion
# With fewer views than this, many Gaussians would fit their noise, the more so in that many epochs.
FEW_VIEWS, MANY_EPOCHS = 80, 100
FEW_VIEWS_VALUES = {
    "split_threshold": 0.00027,
    "opacity_fade": 0.003,
    "scale_fade": 0.0004,
    "lambda_huber": 0.0,
    "structure_until_iter": 0,
}
FEW_VIEWS_DROPOUT = 0.2
ENSEMBLE_ITERATIONS = 30_000  # at least; in a shorter run one model gains more from all the steps
ENSEMBLE_EPOCHS = 500  # at most, if that leaves those iterations: more would fit the photos' noise


@dataclass(frozen=True)
class Preset:
    promise: str
    values: Mapping[str, Any]  # by option name
    few_views_sh_share: float = 0.02  # --higher_sh_lr_share, beside FEW_VIEWS_DROPOUT
    few_views: Mapping[str, Any] = field(default_factory=dict)  # beside FEW_VIEWS_VALUES

    @property
    def iterations(self) -> int:
        return int(self.values.get("iterations", 30_000))


_BRISK = {
    "densify": "long_axis",
    "position_lr_init": 0.0001,
    "opacity_lr": 0.05,
    "scaling_lr": 0.01,
    "rotation_lr": 0.003,
    "cooldown": 0.25,
    "lambda_huber": 30.0,
    "structure_until_iter": 500,
    "growth_power": 1.0,
    "split_threshold": 0.0001,
    "opacity_fade": 0.0015,
    # Each of these acts only where the capture shows the need.
    "adapt_budget": True,
    "clear_fog": True,
    "sky": True,
    "passers_by": True,
    "appearance": True,
    "refine_poses": True,
}
_THOROUGH = {
    **_BRISK,
    "densify_from_iter": 300,
    "budget_factor": 100.0,
    "scale_fade": 0.0001,
    "lambda_huber": 75.0,
    "dropout": 0.1,
    "higher_sh_lr_share": 0.1,
    "position_lr_final": 0.000003,
}

PRESETS = {
    "auto": Preset(
        "the best model of an ordinary capture, flaws and all",
        {
            **_THOROUGH,
            "densify_until_iter": 24_000,
            "densification_interval": 300,
            "growth_power": 1.4,
            "coarse_until_iter": 16_000,
        },
        # Their threshold bounds the growth, not the budget, so they need early and frequent rounds.
        few_views={"densification_interval": 130, "growth_power": 0.7},
    ),
    "fast": Preset(
        "nearly that, in the least time",
        {
            **_BRISK,
            "iterations": 6_000,
            # Splits and view-dependent colour wait for the search for passers-by, or they would
            # learn those who linger.
            "densify_from_iter": 720,
            "sh_degree_interval": 600,
            "densify_until_iter": 4_500,
            "densification_interval": 90,
            "budget_factor": 60.0,
            "scale_fade": 0.0002,
            "position_lr_final": 0.000005,
            "position_lr_max_steps": 6_000,
            "higher_sh_lr_share": 0.2,
            "coarse_until_iter": 3_240,
        },
        few_views_sh_share=0.05,
    ),
    "quality": Preset(
        "three models like those of auto, joined into one, with time and memory to spare",
        {
            **_THOROUGH,
            "iterations": 90_000,
            "densify_from_iter": 450,
            "densify_until_iter": 72_000,
            "densification_interval": 600,
            "ensemble": 3,
            "ensemble_from_iter": 18_000,  # earlier copies made a sky worse
            "position_lr_max_steps": 90_000,
            "sh_degree_interval": 3_000,
            "coarse_until_iter": 48_000,
        },
    ),
    PUBLISHED_PRESET: Preset("the published recipe", {}),
}

# What a strategy needs in order to work as published. Presets and flags override it.
STRATEGY_VALUES: Mapping[str, Mapping[str, Any]] = {
    "original": {},
    "mcmc": {
        "densify_until_iter": 25_000,
        "opacity_lr": 0.05,
        "opacity_reset_value": 1.0,
        "opacity_reg": 0.01,
        "scale_reg": 0.01,
        "noise_lr": 500_000.0,
    },
    "long_axis": {"opacity_reset_value": 1.0},
}
