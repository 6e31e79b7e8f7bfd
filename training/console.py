"""The run's lines of text, kept clear of the progress bar."""

import sys
import time
from dataclasses import dataclass

from tqdm import tqdm


@dataclass(frozen=True)
class Console:
    quiet: bool = False

    def say(self, *lines: str) -> None:
        """To stdout, with the original's time stamp. A line that is a warning goes to `warn`."""
        for line in lines:
            if line.startswith("Warning: "):
                self.warn(line)
            else:
                self.plain(f"{line} [{time.strftime('%d/%m %H:%M:%S')}]")

    def plain(self, *lines: str) -> None:
        """Without the time stamp: for tables, and for commands to copy."""
        if not self.quiet:
            tqdm.write("\n".join(lines), file=sys.stdout)
            sys.stdout.flush()

    def warn(self, *warnings: str) -> None:
        for warning in warnings:
            self.alert(f"Warning: {warning.removeprefix('Warning: ')}")

    def alert(self, text: str) -> None:
        """To stderr, even when quiet."""
        tqdm.write(text, file=sys.stderr)
