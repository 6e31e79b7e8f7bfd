"""Loading the GPU's kernels while the host imports the rest and prepares the run."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from diff_gaussian_rasterization.backends import Choice

_OURS, _TORCHS = (ThreadPoolExecutor(1, "kernel loader") for _ in range(2))


def warm_up(choice: Choice) -> list[Future[None]]:
    """Start to load our kernels, and those of torch that a run needs. This changes no result."""
    if choice.backend != "cuda":
        return []
    return [_TORCHS.submit(_load_torchs, choice.device), _OURS.submit(_load_ours, choice.device)]


def _load_ours(device: torch.device) -> None:
    from diff_gaussian_rasterization.native.stages import load_stages

    load_stages("cuda", device)


def _load_torchs(device: torch.device) -> None:
    # Torch loads each family of kernels at its first use, in 10 to 50 ms, and one at a time. So a
    # usual run does without powers, norms and softmax, and without cuBLAS, which also takes 32 MiB.
    x = torch.arange(3 << 13, device=device).float().view(-1, 3)
    x = (x.nan_to_num() - x.amin(0)) / x.amax().clamp_min(1) * 2
    rows = torch.cat([x[:, 0].long() << 1 | 1] * 2)[: len(x)].argsort(stable=True)
    x[rows] = x[rows].log().exp().exp2().sqrt().sigmoid().abs().reciprocal()
    x = x.where((x >= 0) & (x == 1), -x)
    x.mean(), x.sum(), x.argmax(1), x.cross(x, dim=1), x.addcmul(x, x), x.maximum(x)
    x.topk(2, 0), x.any(), x.nonzero(), x.masked_fill(x > 0, 0), x.nanmedian(0)
