"""Scores of the model in training: its reports, and the check that it has not got worse."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from diff_gaussian_rasterization.fused.frames import Renderer
from diff_gaussian_rasterization.fused.raw import OPACITY
from scene.view import View
from splatwright.evaluation.further_scores import FURTHER_SCORES, further_scores
from splatwright.evaluation.scores import l1, psnr, ssim, to_levels
from splatwright.evaluation.views import Comparison, compare_frame
from splatwright.training.density.strategy import RESET_RECOVERY
from splatwright.training.distributed.shards import whole_model
from splatwright.training.folder import note_passed
from splatwright.training.progress import EventLog
from splatwright.training.trainer import Trainer, TrainingFailed, with_pixels

log = logging.getLogger(__name__)

PICTURED_VIEWS = 5
SAMPLED_TRAINING_VIEWS = (5, 10, 15, 20, 25)  # places in the first epoch

# In dB. A trained model, or a very short run, dips while Adam and density control settle.
_ALLOWED_LOSS, _ALLOWED_DIP = 0.5, 3.0
_VERY_SHORT = 25  # iterations
_FEW_PIXELS = 600_000


class Reporter:
    def __init__(self, trainer: Trainer, events: EventLog) -> None:
        self._trainer, self._events = trainer, events
        self._has_logged_photos = False
        # Of the last iteration, as metrics.py finds them: on 8-bit images, all channels at once.
        self.test_psnr: float | None = None
        self.test_ssim: float | None = None
        self.further_scores: dict[str, float | None] = dict.fromkeys(FURTHER_SCORES)

    def evaluate(self, report_as: int | None) -> None:
        """Make the report of that iteration, if any. At the run's end, score the test views."""
        trainer, views = self._trainer, self._trainer.scene.train_views
        trainer.stepper.release_scratch()
        if report_as is not None:
            opacity = trainer.team.collect(trainer.state.current_geometry(OPACITY).sigmoid().cpu())
            self._events.histogram(report_as, "scene/opacity_histogram", opacity.numpy().ravel())
            self._events.scalars(report_as, {"total_points": trainer.gaussians})
        with whole_model(trainer.renderer(), trainer.team) as renderer:
            if renderer:
                self._score("test", trainer.test_photos(), renderer, report_as)
            if renderer and report_as is not None:
                epoch = trainer.order.views(0, len(views))
                sample = [views[epoch[place % len(epoch)]] for place in SAMPLED_TRAINING_VIEWS]
                self._score("train", with_pixels(sample), renderer, report_as)
                self._has_logged_photos = True

    def _score(
        self,
        split: str,
        photos: Iterable[tuple[View, np.ndarray]],
        renderer: Renderer,
        report_as: int | None,
    ) -> None:
        trainer, rows, further = self._trainer, [], []
        is_final = split == "test" and trainer.iteration == trainer.schedule.iterations
        right_half = trainer.options.model.train_test_exp
        # The further scores need depth, and a renderer records its stages anew at each switch.
        comparisons = _compare(trainer, renderer, photos, right_half, is_final)
        for index, comparison in enumerate(comparisons):
            view, (image, *_), truth, visible, _ = comparison
            if is_final:
                background = trainer.schedule.background
                further += [further_scores(comparison, renderer, background, trainer.scored_image)]
            row = [l1(image, truth, visible), psnr(image, truth, visible).mean()]
            image, truth = to_levels(image), to_levels(truth)
            row += _final_scores(image / 255, truth / 255, visible) if is_final else []
            rows.append(torch.stack(row))
            if report_as is not None and index < PICTURED_VIEWS:
                tag = f"{split}_view_{view.name}"
                self._events.image(report_as, f"{tag}/render", image)
                if not self._has_logged_photos:
                    self._events.image(report_as, f"{tag}/ground_truth", truth)
        if not rows:
            return
        mean_l1, mean_psnr, *final = torch.stack(rows).cpu().double().mean(dim=0).tolist()
        if is_final:
            self.test_psnr, self.test_ssim = final
            self.further_scores = {name: fmean(v[name] for v in further) for name in FURTHER_SCORES}
        if report_as is not None:
            log.info(f"[ITER {report_as}] Evaluating {split}: L1 {mean_l1} PSNR {mean_psnr}")
            scalars = {"l1_loss": mean_l1, "psnr": mean_psnr}
            tag = f"{split}/loss_viewpoint - "
            self._events.scalars(report_as, {tag + name: x for name, x in scalars.items()})


class PsnrFloor:
    """Fails a run that ends worse than it began, on a few training views.

    An opacity reset dims any model for a while. A run that ends soon after one is therefore judged
    just before it, and at its end only against what the reset left. All ranks call each method.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._problem = trainer, ""
        end = trainer.schedule.iterations
        self._late_resets: list[int] = []  # from which the model has no time to recover
        for reset in reversed(trainer.strategy.resets):
            if 0 < min(self._late_resets, default=end) - reset <= RESET_RECOVERY:
                self._late_resets.append(reset)
        allowed = _ALLOWED_DIP if trainer.is_pretrained or end < _VERY_SHORT else _ALLOWED_LOSS
        first = self._measure()
        self.least_psnr = self._floor = None if first is None else first - allowed

    def raise_to(self, least_psnr: float, passed_at: int) -> None:
        """Hold a resumed run to its first floor too, unless it passed that before a late reset."""
        self.least_psnr = max(least_psnr, self.least_psnr or least_psnr)
        past = [reset for reset in self._late_resets if reset <= self._trainer.iteration]
        if not past or passed_at < min(past):
            self._floor = self.least_psnr

    def is_late_reset(self, after: int) -> bool:
        """Whether a reset that `around_reset` must enclose has come due since that iteration."""
        iteration, end = self._trainer.iteration, self._trainer.schedule.iterations
        return any(after < reset <= iteration < end for reset in self._late_resets)

    @contextmanager
    def around_reset(self) -> Iterator[None]:
        is_early = self._trainer.iteration < _VERY_SHORT <= self._trainer.schedule.iterations
        self._judge(slack=(_ALLOWED_DIP - _ALLOWED_LOSS) * is_early)
        self.require_passed()
        if self._trainer.team.leads:
            note_passed(Path(self._trainer.options.model.model_path), self._trainer.iteration)
        yield
        if (dimmed := self._measure()) is not None and self._floor is not None:
            self._floor = min(self._floor, dimmed - _ALLOWED_DIP)

    def judge_end(self) -> None:
        """Judge the model that was saved last. `require_passed` raises the failure."""
        score = self._judge()
        if score and self.least_psnr and score < self.least_psnr and not self._problem:
            log.warning(
                f"{_worse(score, self.least_psnr)} The recipe reset all opacities at iteration "
                f"{self._late_resets[0]}, and they have not recovered: raise --iterations, or end "
                "at that one."
            )

    def require_passed(self) -> None:
        problem = self._trainer.team.announce(self._problem)
        if problem and self._trainer.own.loss is not None:  # which need not aim at the photos
            log.warning(f"{problem} Unless your loss is meant to do that, check it.")
            self._problem = ""
        elif problem:
            is_dimmed = any(reset < self._trainer.iteration for reset in self._late_resets)
            reset = "a recent opacity reset (raise --iterations), " * is_dimmed
            raise TrainingFailed(
                f"{problem} The usual cause is {reset}a learning rate that is too high, or poses "
                "that do not fit the photos. Its saves are kept, but it does not count as finished."
            )

    def _judge(self, slack: float = 0.0) -> float | None:
        score = self._measure()
        if score is not None and self._floor is not None and not score >= self._floor - slack:
            self._problem = _worse(score, self._floor)
        return score

    def _measure(self) -> float | None:
        """Return the mean PSNR to the leader, unless masks hide all the views."""
        trainer = self._trainer
        trainer.stepper.release_scratch()
        with trainer.team.busy(), whole_model(trainer.renderer(), trainer.team) as renderer:
            views = _compare(trainer, renderer, trainer.checked_photos) if renderer else []
            with np.errstate(over="ignore"):  # the loop reports what an absurd rate does
                scores = [view.psnr() for view in views]
        return fmean(scores) if scores else None


def mean_scores(trainer: Trainer, photos: list[tuple[View, np.ndarray]]) -> dict[str, float]:
    """Return the PSNR and SSIM of these test views to the leader, unless masks hide them all."""
    trainer.stepper.release_scratch()
    right_half = trainer.options.model.train_test_exp
    with whole_model(trainer.renderer(), trainer.team) as renderer:
        views = _compare(trainer, renderer, photos, right_half) if renderer else []
        rows = [torch.stack(_final_scores(v.frame.color, v.truth, v.visible)) for v in views]
    return dict(zip(("psnr", "ssim"), torch.stack(rows).mean(dim=0).tolist())) if rows else {}


def _worse(score: float, least: float) -> str:
    return (
        f"The run ended worse than it began: {score:.1f} dB on training views, where it needed "
        f"{least:.1f}."
    )


def _compare(
    trainer: Trainer,
    renderer: Renderer,
    photos: Iterable[tuple[View, np.ndarray]],
    right_half: bool = False,
    with_depth: bool = False,
) -> Iterator[Comparison]:
    """Yield each view's render, under the extras, beside its photo. Skips views that are hidden."""
    background = trainer.schedule.background
    for view, pixels in photos:
        refined = trainer.refined(view)
        in_full = with_depth or view.has_alpha
        frame = renderer.render(refined.pinhole, background, depth_and_alpha=in_full)
        drawn = frame if with_depth else None
        frame = frame._replace(color=trainer.scored_image(refined, frame))
        comparison = compare_frame(refined, frame, pixels, background, right_half)
        if not comparison.is_hidden:
            yield comparison._replace(drawn=drawn)


def _final_scores(image: Tensor, truth: Tensor, visible: Tensor | None) -> list[Tensor]:
    # Channel by channel, if SSIM's temporaries would otherwise be the run's peak of memory.
    count = 1 if image[0].numel() > _FEW_PIXELS else 3
    pairs = zip(image.split(count), truth.split(count), strict=True)
    similarity = torch.stack([ssim(*pair, visible=visible) for pair in pairs]).mean()
    return [psnr(image[None], truth[None], visible).mean(), similarity]
