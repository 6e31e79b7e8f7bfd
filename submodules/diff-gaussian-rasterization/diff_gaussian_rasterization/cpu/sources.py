"""Digests that tie a built library to its sources. The build reads this file without torch."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

CSRC = Path(__file__).resolve().parent.parent / "csrc"


def layout_digest() -> int:
    """Of the structs that Python hands over. A library with other ones would corrupt memory."""
    return _digest([CSRC / "common" / "structs.h"])


def source_digest() -> int:
    patterns = ("common/*.h", "cpu/*.h", "cpu/*.cpp")
    return _digest([path for pattern in patterns for path in sorted(CSRC.glob(pattern), key=str)])


def _digest(paths: list[Path]) -> int:
    """Comments, spacing and line ends do not count."""
    text = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    code = re.sub(r"//.*|\s+", "", text)
    return int(hashlib.sha256(code.encode()).hexdigest()[:15], 16)
