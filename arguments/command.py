"""What all scripts share: how they fail, and how they spell a command for the user to type."""

import io
import os
import shlex
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NoReturn

from scene.errors import UserError


def run_command(main: Callable[[], object]) -> None:
    """Run a script's `main`. What the user can mend ends in one message and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # as stderr does, for names that it cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _exit_on_signals():
            main()
    except Exception as error:
        if not (cause := explained(error)):
            raise
        _say(f"Error: {cause}")
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        _say("Interrupted.")
        _end_by_ctrl_c()
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:  # it has stopped in good order
            _end_by_ctrl_c()
        raise


def explained(error: Exception) -> str | None:
    """Return the message for an error that the user can mend, and None for a fault of ours."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.filename is not None:  # even `exists` can fail
        return f"Cannot use {error.filename}: {error.strerror}."
    if isinstance(error, MemoryError | RuntimeError):
        from diff_gaussian_rasterization.errors import BackendError  # late: it may be missing

        if isinstance(error, BackendError):
            return str(error)
        if shortage := _memory_shortage(error):
            return f"{shortage}, or use a smaller -r or, to train, a lower --cap_max."
    return None


def command_line(script: str, *arguments: str | os.PathLike[str]) -> str:
    """Spell a command, such as "render", the way this process was started, quoted for a shell."""
    started = Path(sys.argv[0])
    sibling = started.parent / f"{script}.py"
    in_checkout = started.suffix == ".py" and sibling.is_file()
    words = ["python", str(sibling)] if in_checkout else ["splatwright", script]
    words += [os.fspath(argument) for argument in arguments]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


@contextmanager
def killed_by_ctrl_c() -> Iterator[None]:
    """Let Ctrl-C end the process at once: in torch's import, a KeyboardInterrupt can crash."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind as Ctrl-C does, so that no partial file is left."""

    def leave(number: int, _: object) -> None:
        if not isinstance(sys.exception(), SystemExit):  # a second one must not stop the tidying
            raise SystemExit(128 + number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signal.Signals:
                is_fatal = signal.getsignal(number) == signal.SIG_DFL  # not so under nohup
                if number.name in ("SIGTERM", "SIGHUP") and is_fatal:
                    stack.callback(signal.signal, number, signal.signal(number, leave))
        yield


def _memory_shortage(error: Exception) -> str | None:
    """Return the message for an error that means a lack of memory, and None for any other."""
    text = str(error)  # only torch's GPU allocator has an error class for it
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in text:
        return "Out of RAM. Close other programs"
    if "out of memory" in text:
        return f"{'. '.join(text.splitlines()[0].split('. ')[:2])}. Close other programs on the GPU"
    return None


def _say(message: str) -> None:
    traceback.clear_frames(sys.exc_info()[2])  # which ends the progress bars that they hold
    print(message, file=sys.stderr)


def _end_by_ctrl_c() -> NoReturn:
    """End by the signal itself: a shell's loop goes on after any exit status, even 130.

    Python tidies up and raises it again if a KeyboardInterrupt is not caught.
    """
    show = sys.excepthook
    sys.excepthook = lambda kind, *rest: None if kind is KeyboardInterrupt else show(kind, *rest)
    raise KeyboardInterrupt from None
