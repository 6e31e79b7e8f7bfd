"""Recipes by name. A preset is a set of option values, and any flag overrides it.

Its values suit its own `iterations`. When the user gives another number, the options that count
iterations are stretched alike, except under `original`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

DEFAULT_PRESET = "original"


@dataclass(frozen=True)
class Preset:
    promise: str
    values: Mapping[str, Any]  # by option name


PRESETS = {
    "original": Preset("the published recipe", {}),
}
