"""A model's optimizers: making them, checkpoints, and keeping their state in step with its rows."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from diff_gaussian_rasterization import SparseGaussianAdam
from diff_gaussian_rasterization.fused.adam import AdamSettings
from diff_gaussian_rasterization.fused.raw import RawGaussians
from scene.gaussian_model.parameters import ATTRIBUTES, GaussianParameters
from scene.schedules import HIGHER_SH_SLOWDOWN, get_expon_lr_func

_OPTIMIZERS = {"default": torch.optim.Adam, "sparse_adam": SparseGaussianAdam}


class OptimizedGaussians(GaussianParameters):
    def __init__(
        self,
        sh_degree: int,
        optimizer_type: str = "default",
        device: str | torch.device | None = None,
    ) -> None:
        """`device` defaults to the GPU, if there is one."""
        if optimizer_type not in _OPTIMIZERS:
            allowed = " or ".join(_OPTIMIZERS)
            raise ValueError(f"optimizer_type must be {allowed}, not {optimizer_type!r}")
        super().__init__(sh_degree, device)
        self.optimizer_type = optimizer_type
        self.optimizer: Any = None
        self.exposure_optimizer: Any = None
        self.tmp_radii: Tensor | None = None
        self.percent_dense = 0.0
        self.spatial_lr_scale = 0.0

    def training_setup(self, training_args: Any) -> None:
        """`training_args` holds the values of `OptimizationParams`."""
        args, extent = training_args, float(self.spatial_lr_scale)
        self.percent_dense = args.percent_dense
        self._clear_statistics()
        rates = [
            args.position_lr_init * extent,
            args.feature_lr,
            args.feature_lr / HIGHER_SH_SLOWDOWN,
            args.opacity_lr,
            args.scaling_lr,
            args.rotation_lr,
        ]
        groups = [
            {"params": [getattr(self, attribute)], "lr": rate, "name": name}
            for (name, attribute), rate in zip(ATTRIBUTES.items(), rates, strict=True)
        ]
        self.optimizer = _OPTIMIZERS[self.optimizer_type](groups, lr=0.0, eps=AdamSettings.epsilon)
        self.exposure_optimizer = torch.optim.Adam([self._exposure])
        self.xyz_scheduler_args = get_expon_lr_func(
            rates[0], args.position_lr_final * extent, max_steps=args.position_lr_max_steps
        )
        # Programs written for the 2023 trainer bring options that know nothing of exposure.
        self.exposure_scheduler_args = get_expon_lr_func(
            getattr(args, "exposure_lr_init", 0.0),
            getattr(args, "exposure_lr_final", 0.0),
            getattr(args, "exposure_lr_delay_steps", 0),
            getattr(args, "exposure_lr_delay_mult", 0.0),
            args.iterations,
        )

    def update_learning_rate(self, iteration: int) -> float:
        """Set the scheduled rates, and return that of the positions."""
        for group in self.exposure_optimizer.param_groups:
            group["lr"] = self.exposure_scheduler_args(iteration)
        rate = self.xyz_scheduler_args(iteration)
        for group in self.optimizer.param_groups:
            if group.get("name") == "xyz":
                group["lr"] = rate
        return rate

    def capture(self) -> tuple[Any, ...]:
        """The original's checkpoint tuple."""
        tensors = [self._xyz, self._features_dc, self._features_rest]
        tensors += [self._scaling, self._rotation, self._opacity]
        statistics = (self.max_radii2D, self.xyz_gradient_accum, self.denom)
        adam = self.optimizer.state_dict()
        return (self.active_sh_degree, *tensors, *statistics, adam, float(self.spatial_lr_scale))

    def restore(self, model_args: tuple[Any, ...], training_args: Any) -> None:
        """Continue from `capture`'s tuple, whichever device its tensors are on."""
        degree, xyz, base, rest, scaling, rotation, opacity, *statistics, adam, extent = model_args
        self._adopt(RawGaussians(xyz, base, rest, opacity, scaling, rotation))
        self.active_sh_degree, self.spatial_lr_scale = degree, float(extent)
        self.training_setup(training_args)
        self.max_radii2D, self.xyz_gradient_accum, self.denom = (
            values.to(self.device) for values in statistics
        )
        self.optimizer.load_state_dict(adam)

    def replace_tensor_to_optimizer(self, tensor: Tensor, name: str) -> dict[str, Tensor]:
        """A Parameter of these values, with zero moments. The caller stores it in the model."""
        return self._rebuild({name: tensor}, lambda _, moment: torch.zeros_like(tensor))

    def cat_tensors_to_optimizer(self, tensors_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Parameters with these rows appended, whose moments are zero. The caller stores them."""
        old = self._optimized_tensors()
        return self._rebuild(
            {name: torch.cat([old[name], rows]) for name, rows in tensors_dict.items()},
            lambda name, moment: torch.cat([moment, torch.zeros_like(tensors_dict[name])]),
        )

    def _prune_optimizer(self, mask: Tensor) -> dict[str, Tensor]:
        """Parameters with just the rows where `mask` is set."""
        kept = {name: values[mask] for name, values in self._optimized_tensors().items()}
        return self._rebuild(kept, lambda _, moment: moment[mask])

    def _store(self, parameters: Mapping[str, Tensor]) -> None:
        for name, attribute in ATTRIBUTES.items():
            if name in parameters:
                setattr(self, attribute, parameters[name])

    def _optimized_tensors(self) -> dict[str, Tensor]:
        if self.optimizer is None:
            return dict(zip(ATTRIBUTES, self.raw(), strict=True))
        return {group["name"]: group["params"][0].detach() for group in self.optimizer.param_groups}

    def _rebuild(
        self, values: Mapping[str, Tensor], new_moment: Callable[[str, Tensor], Tensor]
    ) -> dict[str, Tensor]:
        """Put new Parameters in the named groups. Step counts are kept."""
        parameters: dict[str, Tensor] = {k: nn.Parameter(v.detach()) for k, v in values.items()}
        for group in self.optimizer.param_groups if self.optimizer is not None else ():
            if (name := group["name"]) not in parameters:
                continue
            state = self.optimizer.state.pop(group["params"][0], None)
            group["params"][0] = parameters[name]
            if state:
                for key in ("exp_avg", "exp_avg_sq"):
                    state[key] = new_moment(name, state[key])
                self.optimizer.state[parameters[name]] = state
        return parameters
