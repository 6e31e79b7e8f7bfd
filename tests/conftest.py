import gc
import os
import re
import signal
from pathlib import Path

import pytest
import torch

NO_GPU = "needs an NVIDIA GPU"
NO_DATA = "SPLATWRIGHT_DATA does not name the folder of test data"
# What a machine may lack and no installation can supply.
ALLOWED_SKIPS = re.compile(rf"{NO_GPU}|needs two NVIDIA GPUs|this processor has no \w+|{NO_DATA}")


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips",
        action="store_true",
        help="fail if a test skips, unless it lacks a GPU, a CPU feature or SPLATWRIGHT_DATA",
    )


def pytest_configure(config):
    # A shell starts background jobs with Ctrl-C ignored, and tests that send it would hang.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    node_programs = Path(__file__).parent / "node_modules" / ".bin"
    os.environ["PATH"] = f"{node_programs}{os.pathsep}{os.environ.get('PATH', '')}"
    if config.getoption("--strict-skips"):
        config.pluginmanager.register(SkipGate())


class SkipGate:
    """Fails the session if a test or a whole file skipped for a reason that is not allowed."""

    def __init__(self):
        self.forbidden = {}

    def pytest_runtest_logreport(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            if not ALLOWED_SKIPS.fullmatch(reason):
                self.forbidden[report.nodeid] = reason

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self, session):
        if self.forbidden and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for test, reason in self.forbidden.items():
            terminalreporter.line(f"FORBIDDEN SKIP {test}: {reason}", red=True)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=NO_GPU))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of torch and of the suite


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real scenes, other programs' files and the original's output."""
    folder = os.environ.get("SPLATWRIGHT_DATA")
    if not folder:
        pytest.skip(NO_DATA)
    if not Path(folder).is_dir():
        pytest.fail(f"SPLATWRIGHT_DATA names {folder}, which is not a folder")
    return Path(folder).resolve()
