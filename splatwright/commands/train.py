"""Train 3D Gaussian splats on a scene of posed photos.

--no_NAME turns off a switch that a preset or a resumed run has on.
"""

from arguments.parser import parse_flags
from arguments.training import GROUPS, resolve
from splatwright.commands import running
from splatwright.commands.startup import gpu_index
from splatwright.training.head_start import head_start

COMMON = """source_path model_path preset iterations resolution eval white_background appearance
    cap_max resume viewer device"""


def main(argv: list[str] | None = None) -> None:
    usage = "-s SCENE [-m MODEL]"
    flags = parse_flags(argv, GROUPS, about=__doc__, usage=usage, common=COMMON, negatable=True)
    # This refuses flags that do not go together, before the wait for torch.
    options = None if flags.get("resume") else resolve(flags)

    def load_kernels() -> None:
        if flags.get("source_path") and not flags.get("dry_run") and gpu_index(flags) is not None:
            from diff_gaussian_rasterization.backends import choose
            from splatwright.training.warm_up import warm_up

            warm_up(choose(flags.get("backend", "auto"), flags.get("device")))

    with head_start(options) as helper, running(flags=flags, begin=load_kernels):
        from splatwright.training.own_code import OwnCode
        from splatwright.training.run import run

        run(flags, OwnCode(), helper)
