"""The `splatwright` command. Each file here is a subcommand: its options and its `main`.

A `main` parses its flags first, and imports the rest inside `running`. So --help and a bad flag
never wait for torch.
"""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from arguments.command import run_command
from arguments.parser import refuse
from scene.errors import UserError
from splatwright.commands.startup import import_torch

if TYPE_CHECKING:
    from diff_gaussian_rasterization.backends import Choice

log = logging.getLogger(__name__)

COMMANDS = {
    "make": "from photos, a video or a scene to a file to send, in one command",
    "demo": "generate a small scene, train and score it, and make a web page of it",
    "convert": "turn photos or a video into a scene",
    "train": "train Gaussians on a scene",
    "render": "render a model's views, or a video",
    "metrics": "score the renders of held-out views",
    "view": "look at a model in the browser",
    "export": "write a model as a web page or another splat file",
    "full_eval": "train, render and score the standard benchmark scenes",
    "check": "test this machine's kernels against the reference, and time a step",
    "check_gpus": "check that several GPUs train correctly, and measure their speed-up",
    "make_depth_scale": "write the depth_params.json that depth supervision needs",
}


def main(argv: list[str] | None = None) -> None:
    command, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in COMMANDS:
        # Usage lines, and the commands that a script suggests, follow how it was started.
        sys.argv = [f"splatwright {command}", *words]
        return launch(command)
    run_command(_check_install)
    if command == "--version":
        from importlib import metadata

        found = metadata.distributions(name="splatwright")
        print("splatwright", next((package.version for package in found), "(not installed)"))
    elif command in ("-h", "--help", "--help_all"):
        print("usage: splatwright COMMAND [options]\n\nTrain 3D Gaussian splats from photos.\n")
        print(*(f"  {name:18}{summary}" for name, summary in COMMANDS.items()), sep="\n")
        print("\n`splatwright COMMAND --help` lists its flags. --version prints the version.")
    else:
        refuse(f"the command must be one of {', '.join(COMMANDS)}, not {command!r}")


def launch(command: str) -> None:
    """Run a command on this process's arguments."""
    run_command(_check_install)
    run_command(import_module(f"{__name__}.{command}").main)


@contextmanager
def running(
    quiet: bool = False,
    flags: Mapping[str, Any] | None = None,
    begin: Callable[[], object] | None = None,
) -> Iterator[None]:
    """Import torch, as `import_torch` does, and show the log while a command works."""
    import_torch(flags, begin)
    from splatwright.console import showing_log

    with showing_log(logging.WARNING if quiet else logging.INFO):
        yield


def choose_device(flags: Mapping[str, Any]) -> "Choice":
    """Apply --threads, and return the back end and device that the flags ask for."""
    import torch

    from diff_gaussian_rasterization.backends import choose

    if "threads" in flags:
        torch.set_num_threads(flags["threads"])
    choice = choose(flags.get("backend", "auto"), flags.get("device"))
    for warning in choice.warnings:
        log.warning(f"{warning}.")
    return choice


def _check_install() -> None:
    """The submodules also install alone, to the same files, which `pip uninstall` then deletes."""
    for name in ("diff_gaussian_rasterization", "simple_knn"):
        spec = find_spec(name)
        if spec is None or spec.origin is None:  # an emptied folder still imports
            raise UserError(
                f"Splatwright's package {name} is missing, as after `pip uninstall "
                f"{name.replace('_', '-')}`. To restore it, run this in Splatwright's clone: "
                "pip install --force-reinstall --no-deps ."
            )
