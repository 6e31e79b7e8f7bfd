"""The user's say in where images wait, and the sizes in which it is given."""

import re
from dataclasses import dataclass
from pathlib import Path

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_UNITS = {"K": KIB, "M": MIB, "G": GIB, "T": TIB}


@dataclass(frozen=True)
class ImageOptions:
    """The flags of the same names. Sizes are bytes; None is the flag's default."""

    data_device: str = "auto"
    ram_budget: int | None = None
    cache_dir: Path | str | None = None
    cache_budget: int | None = None


def parse_data_device(text: str) -> str:
    name = text.strip().lower()
    if not re.fullmatch(r"auto|cpu|disk|cuda(:(0|[1-9][0-9]*))?", name):
        raise ValueError(f"{text!r} is not one of auto, cuda, cuda:N, cpu, disk")
    return name


def parse_size(text: str) -> int:
    """Bytes from a text like 6G, 6GB, 6GiB or 1.5T. All units are powers of 1024."""
    if text.strip() == "0":
        return 0
    match = re.fullmatch(
        r"([0-9]{1,15}(?:\.[0-9]*)?|\.[0-9]+) *([KMGT])(I?B)?", text.strip().upper()
    )
    if not match:
        raise ValueError(f"{text!r} is not a size with a unit, like 512M or 6G")
    return int(float(match[1]) * _UNITS[match[2]])


def format_size(size: int) -> str:
    for letter, unit in reversed(_UNITS.items()):
        if size >= unit:
            return f"{size / unit:.1f} {letter}iB"
    return f"{size} bytes"
