"""Running one test on every back end."""

import pytest

from diff_gaussian_rasterization import BackendError
from diff_gaussian_rasterization.backends import choose

every_backend = pytest.mark.parametrize(
    "backend", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def device_for(backend):
    """Skips the test where the back end is not to be had."""
    try:
        return choose(backend, "cuda" if backend == "cuda" else "cpu").device
    except BackendError as error:
        pytest.skip(str(error))
