"""The original's GaussianModel: six Parameters, a torch optimizer and density control.

It is for other people's loops. Our own trainer keeps its Gaussians in a `GaussianState`.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from diff_gaussian_rasterization.backends import choose
from diff_gaussian_rasterization.fused.adam import AdamSettings
from diff_gaussian_rasterization.fused.raw import RawGaussians
from diff_gaussian_rasterization.geometry import (
    build_rotation,
    covariance_matrices,
    strip_symmetric,
)
from diff_gaussian_rasterization.sparse_adam import SparseGaussianAdam
from scene.errors import UserError
from scene.formats.ply import gaussian_fields, read_attributes, read_gaussians, write_gaussians
from scene.loading.gaussians import initial_gaussians
from scene.loading.start import distinct_rows
from scene.schedules import HIGHER_SH_SLOWDOWN, get_expon_lr_func
from scene.storage.model_folder import EXPOSURE_FILE, read_exposures

RESET_OPACITY = 0.01
SPLIT_SHRINK_PER_CHILD = 0.8  # two children have the parent's scale over 1.6
LARGEST_SHARE_OF_EXTENT = 0.1
_OPTIMIZERS = {"default": torch.optim.Adam, "sparse_adam": SparseGaussianAdam}
Activation = Callable[[Tensor], Tensor]

# The optimizer's name for each tensor, and its attribute, in the order of `RawGaussians`.
ATTRIBUTES = {
    "xyz": "_xyz",
    "f_dc": "_features_dc",
    "f_rest": "_features_rest",
    "opacity": "_opacity",
    "scaling": "_scaling",
    "rotation": "_rotation",
}
# The model's other members that may be tensors or None, and so look like extra attributes.
_OWN_TENSORS = {*ATTRIBUTES.values(), "_exposure", "max_radii2D", "xyz_gradient_accum", "denom"}
_OWN_TENSORS |= {"tmp_radii", "optimizer", "exposure_optimizer", "pretrained_exposures"}
_EXTRAS_KEY = "extra_attributes"  # of the optimizer's dictionary in `capture`


def _covariance(scaling: Tensor, scaling_modifier: float, rotation: Tensor) -> Tensor:
    unit = nn.functional.normalize(rotation)
    return strip_symmetric(covariance_matrices(scaling_modifier * scaling, unit))


class BasicPointCloud(NamedTuple):
    points: np.ndarray  # [N, 3]
    colors: np.ndarray  # [N, 3], from 0 to 1
    normals: np.ndarray | None = None  # unused


class GaussianModel:
    """Starts empty, and is filled by `create_from_pcd`, `load_ply`, `restore` or `from_raw`."""

    _xyz: Tensor
    _features_dc: Tensor
    _features_rest: Tensor
    _opacity: Tensor
    _scaling: Tensor
    _rotation: Tensor

    def __init__(
        self,
        sh_degree: int,
        optimizer_type: str = "default",
        device: str | torch.device | None = None,
    ) -> None:
        """Make an empty model. `device` defaults to the GPU, if there is one."""
        if optimizer_type not in _OPTIMIZERS:
            allowed = " or ".join(_OPTIMIZERS)
            raise ValueError(f"optimizer_type must be {allowed}, not {optimizer_type!r}")
        self.optimizer_type = optimizer_type
        self.optimizer: Any = None
        self.exposure_optimizer: Any = None
        self.tmp_radii: Tensor | None = None
        # The extra attributes, each with the learning rate that `training_setup` gives it.
        self._extra_rates: dict[str, float | None] = {}
        self._padded: dict[str, int] = {}  # rows of zeros that `densification_postfix` gave them
        self.percent_dense = self.spatial_lr_scale = 0.0
        self.active_sh_degree = 0
        self.max_sh_degree = sh_degree
        choice = choose("reference", device)  # the one back end that rules out no device
        for warning in choice.warnings:
            warnings.warn(warning, RuntimeWarning, stacklevel=1)
        shapes = [(3,), (1, 3), ((sh_degree + 1) ** 2 - 1, 3), (1,), (3,), (4,)]
        for attribute, shape in zip(ATTRIBUTES.values(), shapes, strict=True):
            setattr(self, attribute, torch.empty(0, *shape, device=choice.device))
        self._clear_statistics()
        self._start_exposures([])
        self.pretrained_exposures: dict[str, Tensor] | None = None
        self.setup_functions()

    def setup_functions(self) -> None:
        self.scaling_activation: Activation = torch.exp
        self.scaling_inverse_activation: Activation = torch.log
        self.opacity_activation: Activation = torch.sigmoid
        self.inverse_opacity_activation: Activation = torch.logit
        self.rotation_activation: Activation = nn.functional.normalize
        self.covariance_activation: Callable[[Tensor, float, Tensor], Tensor] = _covariance

    @property
    def device(self) -> torch.device:
        return self._xyz.device

    def raw(self) -> RawGaussians:
        """The six tensors, detached but not copied."""
        return RawGaussians(*(getattr(self, name).detach() for name in ATTRIBUTES.values()))

    @property
    def get_xyz(self) -> Tensor:
        return self._xyz

    @property
    def get_scaling(self) -> Tensor:
        return self.scaling_activation(self._scaling)

    @property
    def get_rotation(self) -> Tensor:
        return self.rotation_activation(self._rotation)

    @property
    def get_opacity(self) -> Tensor:
        return self.opacity_activation(self._opacity)

    @property
    def get_features(self) -> Tensor:
        return torch.cat([self._features_dc, self._features_rest], dim=1)

    @property
    def get_features_dc(self) -> Tensor:
        return self._features_dc

    @property
    def get_features_rest(self) -> Tensor:
        return self._features_rest

    @property
    def get_exposure(self) -> Tensor:
        return self._exposure

    def get_covariance(self, scaling_modifier: float = 1) -> Tensor:
        """The covariances [N, 6], as (xx, xy, xz, yy, yz, zz)."""
        return self.covariance_activation(self.get_scaling, scaling_modifier, self._rotation)

    def get_exposure_from_name(self, image_name: str | None) -> Tensor:
        """The exposure [3, 4], which is the identity for an image that was not trained on."""
        if self.pretrained_exposures is not None:
            if image_name in self.pretrained_exposures:
                return self.pretrained_exposures[image_name]
        elif image_name in self.exposure_mapping:
            return self._exposure[self.exposure_mapping[image_name]]
        return torch.eye(3, 4, device=self.device)

    def oneupSHdegree(self) -> None:
        self.active_sh_degree = min(self.active_sh_degree + 1, self.max_sh_degree)

    def _adopt(self, raw: RawGaussians) -> None:
        device = self.device
        for attribute, values in zip(ATTRIBUTES.values(), raw, strict=True):
            values = values.detach().to(device, torch.float32).contiguous()
            setattr(self, attribute, nn.Parameter(values))
        self.max_sh_degree = raw.sh_degree
        self._clear_statistics()
        self._padded = {}
        for name in self._extra_rates:
            old = getattr(self, name)
            self._set_extra(name, old.new_zeros(len(raw.xyz), *old.shape[1:]), old.requires_grad)

    def _clear_statistics(self) -> None:
        count = len(self._xyz)
        self.max_radii2D = self._xyz.new_zeros(count)
        self.xyz_gradient_accum = self._xyz.new_zeros(count, 1)
        self.denom = self._xyz.new_zeros(count, 1)

    def _start_exposures(self, image_names: list[str]) -> None:
        self.exposure_mapping = {name: row for row, name in enumerate(image_names)}
        identity = torch.eye(3, 4, device=self.device)
        self._exposure: Tensor = nn.Parameter(identity.repeat(len(image_names), 1, 1))

    # Extra attributes

    def add_attribute(self, name: str, values: Tensor, lr: float | None = None) -> None:
        """Keep `values` [N, ...] as `self.<name>`, in step with the Gaussians, and save them.

        With `lr` they become a Parameter, in a group of the optimizer with that name.
        """
        if not self._is_free(name):
            raise ValueError(f"{name!r} cannot name an attribute: it is taken, or no identifier")
        if values.shape[:1] != self._xyz.shape[:1] or values.is_complex():
            raise ValueError(
                f"{name} needs a row of real numbers for each of the {len(self._xyz)} Gaussians, "
                f"not {values.dtype} {list(values.shape)}"
            )
        if lr is not None and not values.is_floating_point():
            raise ValueError(f"{name} is {values.dtype}, so it cannot have a learning rate")
        if name in self.extra_attributes() and (group := self._group_of(getattr(self, name))):
            self.optimizer.state.pop(old := getattr(self, name), None)
            group["params"] = [each for each in group["params"] if each is not old]
            self.optimizer.param_groups[:] = [g for g in self._groups() if g["params"]]
        self._set_extra(name, values.clone(), lr is not None)
        self._extra_rates[name] = lr
        if lr is not None and self.optimizer is not None:
            self.optimizer.add_param_group({"params": getattr(self, name), "lr": lr, "name": name})

    def extra_attributes(self) -> dict[str, Tensor]:
        """Return those of `add_attribute`, and the optimizer's other per-Gaussian Parameters."""
        for group in self._groups():
            if group.get("name") not in ATTRIBUTES and "per_gaussian" not in group:
                # Decided once, so that a network's layer is not mistaken when the count passes it.
                found = [self._find_extra(group, parameter) for parameter in group["params"]]
                group["per_gaussian"] = any(found)
            elif group.get("per_gaussian"):
                for parameter in group["params"]:
                    self._find_extra(group, parameter)
        return {name: getattr(self, name) for name in self._extra_rates}

    def _find_extra(self, group: dict[str, Any], parameter: Tensor) -> bool:
        """Make a Parameter with a row for each Gaussian an extra attribute, if it is not yet."""
        name = next((name for name, value in vars(self).items() if value is parameter), None)
        if parameter.shape[:1] != self._xyz.shape[:1] or name in ATTRIBUTES.values():
            return False
        if name is None and len(group["params"]) == 1:  # a loop's own variable
            name = re.sub(r"\W|^(?=\d)|^$", "_", str(group.get("name", "extra")), flags=re.ASCII)
            if "per_gaussian" in group and name in self._extra_rates:
                return True  # the model has been loaded anew, and awaits `training_setup`
            while hasattr(self, name):
                name += "_"
            setattr(self, name, parameter)
        if name is None or not self._is_free(name):
            return False
        self._extra_rates.setdefault(name, None)
        return True

    def _is_free(self, name: str) -> bool:
        """Whether an extra attribute may have this name: no other kind of member has it."""
        held = vars(self).get(name)
        is_ours = name in _OWN_TENSORS or name in ATTRIBUTES or hasattr(type(self), name)
        is_name = name.isascii() and name.isidentifier()
        return is_name and not is_ours and (held is None or isinstance(held, Tensor))

    def _set_extra(self, name: str, values: Tensor, is_learned: bool) -> None:
        values = values.detach().to(self.device)
        setattr(self, name, nn.Parameter(values) if is_learned else values)
        self._extra_rates.setdefault(name, None)

    # Loading and saving

    @classmethod
    def from_raw(
        cls,
        raw: RawGaussians,
        optimizer_type: str = "default",
        device: str | torch.device | None = None,
    ) -> Self:
        """A copy with all SH degrees active, on `device` (default: where `raw` is)."""
        model = cls(raw.sh_degree, optimizer_type, raw.xyz.device if device is None else device)
        model._adopt(raw.map(lambda values: values.detach().to(model.device, copy=True)))
        model.active_sh_degree = raw.sh_degree
        return model

    def create_from_pcd(
        self, pcd: BasicPointCloud, cam_infos: Any = (), spatial_lr_scale: float | None = None
    ) -> None:
        """Start a Gaussian at each point, and an exposure for each of `cam_infos`, if given."""
        if spatial_lr_scale is None:
            if isinstance(cam_infos, Iterable):
                raise TypeError("create_from_pcd() needs spatial_lr_scale, the scene's extent")
            cam_infos, spatial_lr_scale = (), cam_infos
        self.spatial_lr_scale = float(spatial_lr_scale)
        points, colors = (
            values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
            for values in (pcd.points, pcd.colors)
        )
        rows = distinct_rows(points)
        self._adopt(initial_gaussians(points[rows], colors[rows], self.max_sh_degree, self.device))
        self._start_exposures([camera.image_name for camera in cam_infos])
        self.pretrained_exposures = None

    def construct_list_of_attributes(self) -> list[str]:
        return gaussian_fields(self.raw().sh_degree)

    def save_ply(self, path: str | Path) -> None:
        write_gaussians(path, self.raw(), attributes=self.extra_attributes())

    def load_ply(self, path: str | Path, use_train_test_exp: bool = False) -> None:
        """Load a PLY at its own SH degree, and on request the exposures of its model folder."""
        raw, extras = read_gaussians(path), read_attributes(path)
        if taken := [name for name in extras if not self._is_free(name)]:
            raise UserError(f"{path} has an attribute {taken[0]}, whose name the model needs.")
        self._adopt(raw)
        for name, values in extras.items():
            is_learned = values.requires_grad or self._extra_rates.get(name) is not None
            self._set_extra(name, values, is_learned)
        self.active_sh_degree = self.max_sh_degree
        if not use_train_test_exp:
            return
        file = Path(path).absolute().parent.parent.parent / EXPOSURE_FILE
        if file.is_file():
            exposures = read_exposures(file).items()
            self.pretrained_exposures = {name: rows.to(self.device) for name, rows in exposures}
        else:
            warnings.warn(f"{file} does not exist, so no exposure is applied", stacklevel=2)
            self.pretrained_exposures = None

    # The optimizer, and keeping its state in step with the rows

    def training_setup(self, training_args: Any) -> None:
        """Make the optimizers and schedules from the values of `OptimizationParams`."""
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
        groups += [
            {"params": [getattr(self, name)], "lr": rate, "name": name}
            for name, rate in self._extra_rates.items()
            if rate is not None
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
        """The original's checkpoint tuple. Extra attributes go in the optimizer's dictionary."""
        tensors = [self._xyz, self._features_dc, self._features_rest]
        tensors += [self._scaling, self._rotation, self._opacity]
        statistics = (self.max_radii2D, self.xyz_gradient_accum, self.denom)
        extras, adam = self.extra_attributes(), self.optimizer.state_dict()
        optimized = [parameter for group in self._groups() for parameter in group["params"]]
        for name, values in extras.items():
            number = next((i for i, each in enumerate(optimized) if each is values), None)
            adam.setdefault(_EXTRAS_KEY, {})[name] = (values, self._extra_rates[name], number)
        return (self.active_sh_degree, *tensors, *statistics, adam, float(self.spatial_lr_scale))

    def restore(self, model_args: tuple[Any, ...], training_args: Any) -> None:
        """Continue from `capture`'s tuple, whichever device its tensors are on."""
        degree, xyz, base, rest, scaling, rotation, opacity, *statistics, adam, extent = model_args
        self._adopt(RawGaussians(xyz, base, rest, opacity, scaling, rotation))
        names = {}  # of the extra attributes, by their numbers in the optimizer's dictionary
        for name, (values, rate, number) in adam.get(_EXTRAS_KEY, {}).items():
            self._set_extra(name, values, values.requires_grad)
            self._extra_rates[name], names[number] = rate, name
        self.active_sh_degree, self.spatial_lr_scale = degree, float(extent)
        self.training_setup(training_args)
        self.max_radii2D, self.xyz_gradient_accum, self.denom = (
            values.to(self.device) for values in statistics
        )
        self._load_optimizer(adam, names)

    def _load_optimizer(self, adam: dict[str, Any], names: Mapping[int, str]) -> None:
        """Load a state into the groups of `training_setup`, and add those of extra attributes."""
        waiting, pairs = list(self._groups()), []
        for saved in adam["param_groups"]:
            group = next((each for each in waiting if each.get("name") == saved.get("name")), None)
            waiting = [each for each in waiting if each is not group]
            if group is None and names.keys() >= set(saved["params"]):
                group = {"params": [getattr(self, names[number]) for number in saved["params"]]}
            if group is None:
                warnings.warn(
                    f"The optimizer's group {saved.get('name')!r} is not restored: its Parameters "
                    "are not per Gaussian, and training_setup does not add it",
                    stacklevel=3,
                )
            else:
                pairs.append((group, saved))
        self.optimizer.param_groups = [group for group, _ in pairs]
        saved_groups = [saved for _, saved in pairs]
        kept = {number for saved in saved_groups for number in saved["params"]}
        state = {number: values for number, values in adam["state"].items() if number in kept}
        self.optimizer.load_state_dict({"state": state, "param_groups": saved_groups})
        self.optimizer.param_groups += waiting  # which start afresh

    def replace_tensor_to_optimizer(self, tensor: Tensor, name: str) -> dict[str, Tensor]:
        """A Parameter of these values, with zero moments. The caller stores it in the model."""
        return self._rebuild({name: tensor}, lambda _, moment: torch.zeros_like(tensor))

    def cat_tensors_to_optimizer(self, tensors_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Parameters with these rows appended, whose moments are zero. The caller stores them."""
        old = self._tensors()
        if "xyz" in tensors_dict:
            self._padded = {}
        # A subclass may bring an extra attribute's rows after `densification_postfix` padded it.
        ends = {name: len(old[name]) - self._padded.pop(name, 0) for name in tensors_dict}

        def extended(name: str, values: Tensor, rows: Tensor) -> Tensor:
            return torch.cat([values[: ends[name]], rows])

        return self._rebuild(
            {name: extended(name, old[name].detach(), rows) for name, rows in tensors_dict.items()},
            lambda name, moment: extended(name, moment, torch.zeros_like(tensors_dict[name])),
        )

    def _prune_optimizer(self, mask: Tensor) -> dict[str, Tensor]:
        """Parameters with just the rows where `mask` is set."""
        self._padded = {}
        kept = {name: values.detach()[mask] for name, values in self._tensors().items()}
        return self._rebuild(kept, lambda _, moment: moment[mask])

    def _store(self, parameters: Mapping[str, Tensor]) -> None:
        for name, attribute in ATTRIBUTES.items():
            if name in parameters:
                setattr(self, attribute, parameters[name])

    def _groups(self) -> list[dict[str, Any]]:
        return [] if self.optimizer is None else self.optimizer.param_groups

    def _group_of(self, parameter: Tensor) -> dict[str, Any] | None:
        return next((g for g in self._groups() if any(p is parameter for p in g["params"])), None)

    def _tensors(self) -> dict[str, Tensor]:
        """Every per-Gaussian tensor, by the name of its own group, or else of its attribute."""
        tensors = {name: getattr(self, attribute) for name, attribute in ATTRIBUTES.items()}
        tensors |= {g["name"]: g["params"][0] for g in self._groups() if g.get("name") in tensors}
        for name, values in self.extra_attributes().items():
            group = self._group_of(values)
            tensors[group.get("name", name) if group and len(group["params"]) == 1 else name] = (
                values
            )
        return tensors

    def _rebuild(
        self, values: Mapping[str, Tensor], new_moment: Callable[[str, Tensor], Tensor]
    ) -> dict[str, Tensor]:
        """Put new Parameters in the groups, and in the extra attributes. Step counts are kept."""
        current = {g["name"]: g["params"][0] for g in self._groups() if "name" in g}
        current |= self._tensors()
        rebuilt = {}
        for name, new in values.items():
            old, new = current[name], new.detach()
            if name in ATTRIBUTES or old.requires_grad or isinstance(old, nn.Parameter):
                new = nn.Parameter(new, name in ATTRIBUTES or old.requires_grad)
            rebuilt[name] = new
            for extra in self._extra_rates:
                if getattr(self, extra) is old:
                    setattr(self, extra, new)
            if group := self._group_of(old):
                group["params"][:] = [new if each is old else each for each in group["params"]]
                if state := self.optimizer.state.pop(old, None):
                    for key in state.keys() - {"step"}:
                        state[key] = new_moment(name, state[key])
                    self.optimizer.state[new] = state
        return rebuilt

    def _pad_extras(self) -> None:
        """Give rows of zeros to the extra attributes that have fewer than there are Gaussians."""
        zeros = {
            name: values.new_zeros(len(self._xyz) - len(values), *values.shape[1:])
            for name, values in self._tensors().items()
            if len(values) < len(self._xyz)
        }
        self.cat_tensors_to_optimizer(zeros)
        self._padded = {name: len(rows) for name, rows in zeros.items()}

    # Density control

    @torch.no_grad()
    def add_densification_stats(
        self, viewspace_point_tensor: Tensor, update_filter: Tensor
    ) -> None:
        """Add up the screen gradients of the Gaussians in `update_filter`, a mask or indices."""
        gradient = viewspace_point_tensor.grad
        if gradient is None:
            raise ValueError("viewspace_point_tensor has no gradient: call backward() first")
        rows = update_filter.flatten()
        self.xyz_gradient_accum[rows] += gradient[rows, :2].norm(dim=1, keepdim=True)
        self.denom[rows] += 1

    @torch.no_grad()
    def reset_opacity(self) -> None:
        ceiling = self.inverse_opacity_activation(self._opacity.new_tensor(RESET_OPACITY))
        self._store(self.replace_tensor_to_optimizer(self._opacity.minimum(ceiling), "opacity"))

    @torch.no_grad()
    def densify_and_prune(
        self,
        max_grad: float,
        min_opacity: float,
        extent: float,
        max_screen_size: float | None,
        radii: Tensor | None = None,
    ) -> None:
        """Clone and split the Gaussians with large gradients, and prune the faint ones.

        `max_screen_size` only switches on the pruning of those that are large in the world. The
        original compares it with `max_radii2D` as well, but has cleared that by then.
        """
        gradients = (self.xyz_gradient_accum / self.denom).nan_to_num(0.0)
        self.tmp_radii = radii
        self.densify_and_clone(gradients, max_grad, extent)
        self.densify_and_split(gradients, max_grad, extent)
        unwanted = self.get_opacity[:, 0] < min_opacity
        if max_screen_size:
            unwanted |= self._sizes() > LARGEST_SHARE_OF_EXTENT * extent
        self.prune_points(unwanted)
        self.tmp_radii = None

    @torch.no_grad()
    def densify_and_clone(self, grads: Tensor, grad_threshold: float, scene_extent: float) -> None:
        small = self._sizes() <= self.percent_dense * scene_extent
        rows = (self._is_candidate(grads, grad_threshold) & small).nonzero()[:, 0]
        self._append(self.raw().map(lambda values: values[rows]), rows)

    @torch.no_grad()
    def densify_and_split(
        self, grads: Tensor, grad_threshold: float, scene_extent: float, N: int = 2
    ) -> None:
        """Replace each large candidate by N smaller samples of it, appended in N runs."""
        large = self._sizes() > self.percent_dense * scene_extent
        parents = self._is_candidate(grads, grad_threshold) & large
        rows = parents.nonzero()[:, 0].repeat(N)
        children = self.raw().map(lambda values: values[rows])
        scales = self.scaling_activation(children.scaling)
        offsets = build_rotation(children.rotation) @ (scales * torch.randn_like(scales))[..., None]
        smaller = self.scaling_inverse_activation(scales / (SPLIT_SHRINK_PER_CHILD * N))
        self._append(children._replace(xyz=children.xyz + offsets[..., 0], scaling=smaller), rows)
        self.prune_points(torch.cat([parents, parents.new_zeros(len(rows))]))

    @torch.no_grad()
    def prune_points(self, mask: Tensor) -> None:
        """Remove the Gaussians where `mask` is set."""
        keep = ~mask
        self._store(self._prune_optimizer(keep))
        self.xyz_gradient_accum = self.xyz_gradient_accum[keep]
        self.denom = self.denom[keep]
        self.max_radii2D = self.max_radii2D[keep]
        if self.tmp_radii is not None:
            self.tmp_radii = self.tmp_radii[keep]

    @torch.no_grad()
    def densification_postfix(
        self,
        new_xyz: Tensor,
        new_features_dc: Tensor,
        new_features_rest: Tensor,
        new_opacities: Tensor,
        new_scaling: Tensor,
        new_rotation: Tensor,
        new_tmp_radii: Tensor | None = None,
    ) -> None:
        """Append Gaussians, whose extra attributes are zero, and clear the statistics of all."""
        colors = (new_features_dc, new_features_rest)
        rows = (new_xyz, *colors, new_opacities, new_scaling, new_rotation)
        self._store(self.cat_tensors_to_optimizer(dict(zip(ATTRIBUTES, rows, strict=True))))
        self._pad_extras()
        if self.tmp_radii is not None:
            if new_tmp_radii is None:
                new_tmp_radii = self.tmp_radii.new_zeros(len(new_xyz))
            self.tmp_radii = torch.cat([self.tmp_radii, new_tmp_radii])
        self._clear_statistics()

    def _sizes(self) -> Tensor:
        return self.get_scaling.amax(1)

    def _is_candidate(self, gradients: Tensor, threshold: float) -> Tensor:
        """Mark the rows whose gradient reaches the threshold. Newly appended rows have none."""
        lengths = gradients.abs() if gradients.dim() == 1 else gradients.norm(dim=1)
        return torch.nn.functional.pad(lengths, (0, len(self._xyz) - len(lengths))) >= threshold

    def _append(self, new: RawGaussians, sources: Tensor) -> None:
        radii = None if self.tmp_radii is None else self.tmp_radii[sources]
        self.densification_postfix(*new, radii)
        tensors = self._tensors()
        lacking = [k for k, v in tensors.items() if k in self._padded or len(v) < len(self._xyz)]
        self.cat_tensors_to_optimizer({name: tensors[name][sources] for name in lacking})
