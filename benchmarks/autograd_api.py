"""Time a forward and a backward pass through autograd, on a model's own views.

    python -m benchmarks.autograd_api output/bonsai

The clock runs on the host, over whole rounds of views, so it includes every launch and wait.
Activations and the loss are the caller's, and are left out. Autograd hands a GPU's backward pass to
another thread, which some hosts are slow to wake: the last column has that switched off.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from diff_gaussian_rasterization import (
    GaussianRasterizer,
    RasterCamera,
    rasterization,
    render_gaussians,
)
from diff_gaussian_rasterization.backends import BACKENDS, choose
from scene import GaussianModel
from scene.geometry import evenly_chosen
from scene.readers.cameras_json import read_views
from scene.storage.model_folder import find_iteration, ply_path

Draw = Callable[[RasterCamera], Sequence[Tensor]]


def milliseconds(
    draw: Draw, leaves: list[Tensor], cameras: list[RasterCamera], rounds: int, backward: bool
) -> float:
    """For one view: the median over the rounds, after one round to warm up."""
    device, upstream = leaves[0].device, {}

    def clock() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    times = []
    for _ in range(1 + rounds):
        start = clock()
        for camera in cameras:
            with torch.set_grad_enabled(backward):
                images = draw(camera)
            if backward:
                for image in images:
                    if image.shape not in upstream:
                        upstream[image.shape] = torch.randn_like(image)
                torch.autograd.backward(images, [upstream[image.shape] for image in images])
                for leaf in leaves:
                    leaf.grad = None
        times.append(clock() - start)
    return 1000 * median(times[1:]) / len(cameras)


def calls(model: GaussianModel, backend: str) -> tuple[dict[str, Draw], list[Tensor]]:
    """Each call by its title, and all the tensors that get gradients."""
    stored = (model.get_xyz, model.get_opacity, model.get_scaling, model.get_rotation)
    colors = (model.get_features, model.get_features_dc, model.get_features_rest)
    widths = (3, 13, 16, 128)
    others = [torch.randn(len(model.get_xyz), width, device=model.device) for width in widths]
    leaves = [x.detach().requires_grad_() for x in (*stored, *colors, *others)]
    means, opacities, scales, rotations, sh, dc, rest, centres, fewer, few, many = leaves
    shape: dict[str, Any] = {"opacities": opacities, "scales": scales, "rotations": rotations}
    black, degree = means.new_zeros(3), model.max_sh_degree

    def original(camera: RasterCamera, **colors: Tensor) -> Sequence[Tensor]:
        settings = camera.settings(black, sh_degree=degree, antialiasing=False, backend=backend)
        return GaussianRasterizer(settings)(means3D=means, means2D=centres, **shape, **colors)[:1]

    def own(camera: RasterCamera, also: Sequence[str] = (), **more: Any) -> Sequence[Tensor]:
        drawn = render_gaussians(camera, means=means, sh=sh, backend=backend, **shape, **more)
        return [getattr(drawn, name) for name in ("color", *also)]

    def gsplat(camera: RasterCamera) -> Sequence[Tensor]:
        given = (means, rotations, scales, opacities, sh, camera.viewmatrix.T[None])
        size = (camera.width, camera.height)
        fx, fy = size[0] / camera.tanfovx / 2, size[1] / camera.tanfovy / 2
        Ks = means.new_tensor([[[fx, 0, size[0] / 2], [0, fy, size[1] / 2], [0, 0, 1]]])
        options: dict[str, Any] = {"packed": False, "absgrad": True, "backend": backend}
        return rasterization(*given, Ks, *size, sh_degree=degree, **options)[:2]

    return {
        "Autograd alone, on one product": lambda camera: [opacities * 2],
        "GaussianRasterizer, shs": partial(original, shs=sh),
        "GaussianRasterizer, dc and shs": partial(original, dc=dc, shs=rest),
        "RGB": own,
        "RGB and 13 features": partial(own, also=["features"], features=fewer),
        "RGB and 16 features": partial(own, also=["features"], features=few),
        "RGB and 128 features": partial(own, also=["features"], features=many),
        "RGB, depth and alpha": partial(own, also=["depth", "alpha"], outputs=["depth"]),
        "RGB and the absolute gradient": partial(own, outputs=["absolute_gradient"]),
        "rasterization, as in splatfacto": gsplat,
    }, leaves


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Time the autograd API on a trained model.")
    parser.add_argument("model", type=Path, help="a model folder")
    parser.add_argument("--views", type=int, default=32, help="from its cameras.json (default: 32)")
    parser.add_argument("--shrink", type=int, default=1, help="divide their size by this")
    parser.add_argument("--rounds", type=int, default=5, help="over all of them (default: 5)")
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    parser.add_argument("--device")
    args = parser.parse_args(argv)

    choice = choose(args.backend, args.device)
    model = GaussianModel(0, device=choice.device)
    model.load_ply(ply_path(args.model, find_iteration(args.model)))
    views = [view.pinhole.shrunk(args.shrink) for view in read_views(args.model / "cameras.json")]
    cameras = []
    for view in (views[i] for i in evenly_chosen(len(views), args.views)):
        pose = model.get_xyz.new_tensor(view.world_to_camera)
        lens = (view.fx, view.fy, view.cx, view.cy, view.near)
        cameras.append(RasterCamera.pinhole(pose, view.width, view.height, *lens))
    print(*choice.describe(), sep="\n")
    size = f"{cameras[0].width}x{cameras[0].height}"
    print(f"{len(model.get_xyz):,} Gaussians, {len(cameras)} views, the first of {size} pixels")
    draws, leaves = calls(model, choice.backend)
    print(f"{'Milliseconds':<32}{'forward':>10}{'+ backward':>12}{'on one thread':>15}")
    for title, draw in draws.items():
        timed = partial(milliseconds, draw, leaves, cameras, args.rounds)
        forward, both = timed(backward=False), timed(backward=True)
        with torch.autograd.set_multithreading_enabled(False):
            print(f"{title:<32}{forward:10.3f}{both:12.3f}{timed(backward=True):15.3f}")


if __name__ == "__main__":
    main()
