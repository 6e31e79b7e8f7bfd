"""How far a CPU shortens a preset: for all of `make`'s runs, and for train.py's under `fast`.

The rule does not ask how many cores there are, so that a seed gives one model on any number.
"""

QUICK_PRESET = "fast"
COARSE_PIXELS = 10_000  # a CPU's step gets cheaper with its pixels for longer than a GPU's

_AFFORDABLE_PIXELS = 150_000_000  # of all steps together
_QUICK, _THOROUGH = (8, 1500), (25, 3000)  # the fewest visits of a view, and the fewest steps


def cpu_iterations(preset: str, views: int, pixels: float) -> int:
    """Return the most iterations to take on views of that many pixels each."""
    visits, fewest = _QUICK if preset == QUICK_PRESET else _THOROUGH
    return int(round(max(visits * views, fewest, _AFFORDABLE_PIXELS / pixels), -2))
