"""Loading the GPU's kernels while the host reads the scene."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from diff_gaussian_rasterization.backends import Choice
from diff_gaussian_rasterization.morton import morton_order
from diff_gaussian_rasterization.native.stages import load_stages

_LOADER = ThreadPoolExecutor(1, "kernel loader")


def warm_up(choice: Choice) -> Future[None] | None:
    """Start to load our kernels, and those of torch that a run needs. This changes no result."""
    return _LOADER.submit(_load, choice) if choice.backend == "cuda" else None


def _load(choice: Choice) -> None:
    # Torch loads each family of kernels at its first use, in 10 to 60 ms. cuBLAS also takes 32 MiB,
    # so density control does without it.
    load_stages(choice.backend, choice.device)
    x = torch.arange(3 << 13, device=choice.device).float().view(-1, 3)
    rows = morton_order(x)
    x[rows] = (x[rows] ** 2).log().exp().exp2().sqrt().sigmoid().logit().abs().log10()
    x = x.where((x >= 0) & ~(x == 1), -x / 2)
    x.norm(dim=1), x.mean(), x.sum(), x.argmax(1), x.max(), x.softmax(0), x.cross(x, dim=1)
    x.addcmul(x, x).isfinite().sum(1), x.topk(2, 0), x.nan_to_num().maximum(x), (x < 1).any(1)
    x.any(), x.nonzero(), x[:, 0].topk(2).indices.sort(), x.index_copy(0, rows, x)
