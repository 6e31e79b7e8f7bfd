"""A model's tensors, and their activated values."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from diff_gaussian_rasterization.backends import choose
from diff_gaussian_rasterization.fused.raw import RawGaussians
from diff_gaussian_rasterization.geometry import covariance_matrices, strip_symmetric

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


def _covariance(scaling: Tensor, scaling_modifier: float, rotation: Tensor) -> Tensor:
    unit = nn.functional.normalize(rotation)
    return strip_symmetric(covariance_matrices(scaling_modifier * scaling, unit))


class GaussianParameters:
    _xyz: Tensor
    _features_dc: Tensor
    _features_rest: Tensor
    _opacity: Tensor
    _scaling: Tensor
    _rotation: Tensor

    def __init__(self, sh_degree: int, device: str | torch.device | None) -> None:
        self.active_sh_degree = 0
        self.max_sh_degree = sh_degree
        choice = choose("reference", device)  # the one back end that rules out no device
        for warning in choice.warnings:
            warnings.warn(warning, RuntimeWarning, stacklevel=1)
        empty = torch.empty(0, device=choice.device)
        shapes = [(3,), (1, 3), ((sh_degree + 1) ** 2 - 1, 3), (1,), (3,), (4,)]
        for attribute, shape in zip(ATTRIBUTES.values(), shapes, strict=True):
            setattr(self, attribute, empty.new_empty(0, *shape))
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
        """[N, 6] as (xx, xy, xz, yy, yz, zz)."""
        return self.covariance_activation(self.get_scaling, scaling_modifier, self._rotation)

    def get_exposure_from_name(self, image_name: str | None) -> Tensor:
        """[3, 4]; the identity for an image that was not trained on."""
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

    def _clear_statistics(self) -> None:
        count = len(self._xyz)
        self.max_radii2D = self._xyz.new_zeros(count)
        self.xyz_gradient_accum = self._xyz.new_zeros(count, 1)
        self.denom = self._xyz.new_zeros(count, 1)

    def _start_exposures(self, image_names: list[str]) -> None:
        self.exposure_mapping = {name: row for row, name in enumerate(image_names)}
        identity = torch.eye(3, 4, device=self.device)
        self._exposure: Tensor = nn.Parameter(identity.repeat(len(image_names), 1, 1))
