"""Other trainers on the same scenes and an H100. docs/performance.md says how they were run."""

from typing import NamedTuple


class Figures(NamedTuple):
    trainer: str
    steps: int
    seconds: float  # of the training loop
    psnr: float
    ssim: float
    gaussians: float
    mebibytes: float | None = None  # torch's peak allocation
    frames_a_second: float | None = None


PEERS = {
    "bonsai": [
        Figures("original 3DGS", 30_000, 384.0, 31.09, 0.9326, 1.02e6, 3640, 463),
        Figures("Faster-GS", 30_000, 98.4, 31.11, 0.9327, 1.05e6, 2757, 1186),
        Figures("LiteGS", 10_000, 45.2, 30.84, 0.9325, 0.97e6, 1714),
    ],
    "fox": [
        Figures("Faster-GS", 30_000, 85.7, 30.55, 0.8706, 0.24e6, 1364, 1311),
        Figures("LiteGS", 10_000, 65.8, 30.95, 0.8602, 0.99e6, 1805),
    ],
}
