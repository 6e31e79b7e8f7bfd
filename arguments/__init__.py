"""Command-line options, each declared once, with the original's API on top."""

from .groups import (
    DeviceParams,
    GroupParams,
    ModelParams,
    OptimizationParams,
    ParamGroup,
    PipelineParams,
    get_combined_args,
)

__all__ = [
    "DeviceParams",
    "GroupParams",
    "ModelParams",
    "OptimizationParams",
    "ParamGroup",
    "PipelineParams",
    "get_combined_args",
]
