"""Fuzz one of the scene parsers. Needs `pip install atheris`.

python -m tests.scenes.fuzz cameras.txt -max_total_time=60

Each input is loaded and decoded as a scene; with --parse_only it is just parsed, which is faster.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["scene"]):
    from tests.support.parsers import TARGETS, Target

WORDS = ["nan", "1e308", "1e15", "1e-320", "-0", "null", "true", "[]", "{}", "\\\\ud800", "../"]


def main():
    names = {Path(name).name: name for name in TARGETS}
    if len(sys.argv) < 2 or sys.argv[1] not in names:
        sys.exit(f"Name one of {', '.join(names)}, then any flags of libFuzzer.")
    with tempfile.TemporaryDirectory() as scratch:
        target = Target(Path(scratch, "scene"), names[sys.argv[1]])
        (corpus := Path(scratch, "corpus")).mkdir()
        (corpus / "sample").write_bytes(target.sample)
        (words := Path(scratch, "words")).write_text("".join(f'"{word}"\n' for word in WORDS))
        flags = [str(corpus), f"-dict={words}", "-timeout=10", *sys.argv[2:]]
        whole = "--parse_only" not in flags  # libFuzzer passes over flags with two dashes
        atheris.Setup([sys.argv[0], *flags], lambda data: target.feed(data, whole))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
