import os
from pathlib import Path

import pytest
import torch


def pytest_configure():
    node_programs = Path(__file__).parent / "node_modules" / ".bin"
    os.environ["PATH"] = f"{node_programs}{os.pathsep}{os.environ.get('PATH', '')}"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real scenes, other programs' files and the original's output."""
    folder = os.environ.get("SPLATWRIGHT_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SPLATWRIGHT_DATA does not name the folder of test data")
    return Path(folder).resolve()
