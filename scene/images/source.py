"""What an image store needs to know of one view's files."""

from pathlib import Path
from typing import Protocol

import numpy as np

from diff_gaussian_rasterization.targets import TargetLayout


class ImageSource(Protocol):
    """One view's photo with its mask and depth map, at the size used for training."""

    @property
    def path(self) -> Path:
        """The photo, for messages."""

    @property
    def layout(self) -> TargetLayout:
        """Known from file headers, without decoding."""

    def fingerprint(self) -> str:
        """Changes whenever `decode_into` could give other bytes."""

    def decode_into(self, record: np.ndarray) -> None:
        """Fill all `layout.nbytes` bytes of `record`. Thread-safe; raises `UserError`."""
