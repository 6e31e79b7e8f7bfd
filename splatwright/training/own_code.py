"""What a caller of `train()` brings: a loss, a density rule and a callback. See docs/api.md."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from diff_gaussian_rasterization.fused.frames import Frame
from diff_gaussian_rasterization.fused.own_loss import LossImages, OwnLoss
from diff_gaussian_rasterization.fused.state import GaussianState
from diff_gaussian_rasterization.views import PinholeView
from scene.errors import UserError
from scene.view import View
from splatwright.training.density import STRATEGIES
from splatwright.training.density.strategy import Strategy
from splatwright.training.schedule import Schedule

STORED_KEY = "own_code"  # among a run's stored options


@dataclass
class LossInputs(LossImages):
    """The argument of a loss function."""

    view: View
    iteration: int

    @property
    def pinhole(self) -> PinholeView:
        """The view's camera, at the size of the images."""
        return self.view.pinhole.shrunk(self.shrink)


@dataclass(frozen=True)
class LiveRun:
    """The argument of a callback: a run between two steps."""

    iteration: int
    loss: float  # of the last step
    state: GaussianState  # this rank's Gaussians, which the callback may edit
    render: Callable[[View], Frame]  # draws those, with inverse depth and alpha
    train_views: list[View]
    test_views: list[View]
    rank: int


@dataclass(frozen=True)
class OwnCode:
    loss: Callable[[LossInputs], Tensor] | None = None
    strategy: type[Strategy] | None = None
    callback: Callable[[LiveRun], object] | None = None
    callback_interval: int = 1

    def __post_init__(self) -> None:
        for name, function in (("loss", self.loss), ("callback", self.callback)):
            if function is not None and not callable(function):
                raise UserError(f"{name} must be a function, not {function!r}.")
        kind: Any = self.strategy
        if kind is not None and not (isinstance(kind, type) and issubclass(kind, Strategy)):
            raise UserError(
                f"strategy must be a subclass of Strategy, not {kind!r}. "
                "A built-in rule is chosen by name, with densify."
            )
        if type(interval := self.callback_interval) is not int or interval < 1:
            raise UserError(f"callback_interval must be a whole number above 0, not {interval!r}.")

    def names(self) -> list[str]:
        """Return the arguments that were given, and that a resumed run cannot do without."""
        return [name for name in ("loss", "strategy") if getattr(self, name) is not None]

    def flags(self) -> dict[str, str]:
        """Return the flag that gives a subclass of a built-in rule that rule's options."""
        bases = self.strategy.__mro__ if self.strategy else ()
        names = [name for name, kind in STRATEGIES.items() if kind in bases]
        return {"densify": names[0]} if names else {}

    def require_for(self, stored: Mapping[str, Any], folder: str) -> None:
        """Refuse to resume a run without the loss or the strategy that it had."""
        had = stored.get(STORED_KEY)
        for name in had if isinstance(had, list) else ():
            if name not in self.names():
                raise UserError(
                    f"The run in {folder} has a {name} of its own. Resume it from Python, with "
                    f"train(..., {name}=..., resume=True). To go on with the built-in one, name "
                    "its checkpoint with --start_checkpoint."
                )

    def step_loss(self, views: list[View], schedule: Schedule) -> OwnLoss | None:
        """Return the loss as a stepper calls it."""
        if (loss := self.loss) is None:
            return None
        return lambda images, index, step: loss(
            LossInputs(**vars(images), view=views[index], iteration=schedule.iteration_of(step))
        )

    def next_callback(self, iteration: int) -> list[int]:
        """Return the first iteration after this one at which the callback is due, if any is."""
        if self.callback is None:
            return []
        return [(iteration // self.callback_interval + 1) * self.callback_interval]
