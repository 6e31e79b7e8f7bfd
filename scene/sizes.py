"""Sizes in bytes, as people write and read them."""

import re

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_UNITS = {"K": KIB, "M": MIB, "G": GIB, "T": TIB}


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
