"""What all scripts share: how they fail, and how they spell a command for the user to type."""

import os
import shlex
import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch

from diff_gaussian_rasterization.errors import BackendError
from scene.errors import UserError


class CommandParser(ArgumentParser):
    """Refuses a bad flag with one line, not with the whole usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}. See --help.\n")


def run_command(main: Callable[[], object]) -> None:
    """Run a script's `main`. What the user can mend ends in one message and exit status 2."""
    try:
        main()
    except (UserError, BackendError) as error:
        _leave(f"Error: {error}", 2)
    except torch.cuda.OutOfMemoryError as error:
        cause = ". ".join(str(error).split(". ")[:2])
        _leave(f"Error: {cause}. Close other programs on the GPU, or use a smaller -r.", 2)
    except KeyboardInterrupt:
        _leave("Interrupted.", 130)


def command_line(script: str, *arguments: str | os.PathLike[str]) -> str:
    """The command for `script` ("render"), as this process was started and quoted for a shell."""
    started = Path(sys.argv[0])
    sibling = started.parent / f"{script}.py"
    in_checkout = started.suffix == ".py" and sibling.is_file()
    words = ["python", str(sibling)] if in_checkout else ["splatwright", script]
    words += [os.fspath(argument) for argument in arguments]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _leave(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(status) from None
