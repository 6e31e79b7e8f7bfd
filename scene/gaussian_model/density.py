"""The original's density control: clone, split, prune, and the reset of opacities."""

import torch
from torch import Tensor

from diff_gaussian_rasterization.fused.raw import RawGaussians
from diff_gaussian_rasterization.geometry import build_rotation
from scene.gaussian_model.optimization import OptimizedGaussians
from scene.gaussian_model.parameters import ATTRIBUTES

RESET_OPACITY = 0.01
SPLIT_SHRINK_PER_CHILD = 0.8  # two children have the parent's scale over 1.6
LARGEST_SHARE_OF_EXTENT = 0.1


class DensifiedGaussians(OptimizedGaussians):
    @torch.no_grad()
    def add_densification_stats(
        self, viewspace_point_tensor: Tensor, update_filter: Tensor
    ) -> None:
        """`update_filter` is a mask [N] or the indices of the visible Gaussians."""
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
        """`max_screen_size` only switches on the pruning of Gaussians that are large in the world.

        The original compares it with `max_radii2D` as well, but has cleared that by then.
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
        """Append Gaussians, and clear the statistics of all."""
        colors = (new_features_dc, new_features_rest)
        rows = (new_xyz, *colors, new_opacities, new_scaling, new_rotation)
        self._store(self.cat_tensors_to_optimizer(dict(zip(ATTRIBUTES, rows, strict=True))))
        if self.tmp_radii is not None:
            if new_tmp_radii is None:
                new_tmp_radii = self.tmp_radii.new_zeros(len(new_xyz))
            self.tmp_radii = torch.cat([self.tmp_radii, new_tmp_radii])
        self._clear_statistics()

    def _sizes(self) -> Tensor:
        return self.get_scaling.amax(1)

    def _is_candidate(self, gradients: Tensor, threshold: float) -> Tensor:
        """Rows appended since the gradients were gathered count as having none."""
        lengths = gradients.abs() if gradients.dim() == 1 else gradients.norm(dim=1)
        return torch.nn.functional.pad(lengths, (0, len(self._xyz) - len(lengths))) >= threshold

    def _append(self, new: RawGaussians, sources: Tensor) -> None:
        radii = None if self.tmp_radii is None else self.tmp_radii[sources]
        self.densification_postfix(*new, radii)
