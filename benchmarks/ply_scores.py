"""How much of a model's held-out PSNR its bare PLY keeps.

    python -m benchmarks.ply_scores MODEL...

The models must have been trained with --eval.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from diff_gaussian_rasterization.appearance import OF_PHOTO, apply_appearance
from diff_gaussian_rasterization.backends import choose
from diff_gaussian_rasterization.fused.frames import Frame
from scene.storage.model_folder import APPEARANCE_FILE
from scene.view import View
from splatwright.evaluation.appearances import Appearances, vignetting_offset
from splatwright.evaluation.further_scores import recolored
from splatwright.evaluation.saved_model import SavedModel
from splatwright.evaluation.scores import psnr
from splatwright.evaluation.views import compare_views

COLUMNS = ("PSNR", "PSNR_ply", "with vignetting", "with an affine colour map for each view")


def lens_terms(appearances: Appearances, view: View) -> list[float]:
    """Return the view's appearance without the terms of its photo."""
    values = np.array(appearances.values_of(view))
    values[OF_PHOTO] = 0
    values[0] = vignetting_offset(view, values)
    return [*values]


def scores_of(folder: Path) -> np.ndarray:
    """Return the means of the `COLUMNS` over the held-out views."""
    model = SavedModel.in_folder(folder, -1, {})
    appearances = Appearances.read(folder) if (folder / APPEARANCE_FILE).is_file() else None
    renderer, views = model.renderer(choose()), model.scene().test_views
    compare = partial(compare_views, renderer, views, model.background)

    def vignetted(view: View, frame: Frame) -> Tensor:
        if not appearances:
            return frame.color
        alpha = frame.alpha if view.has_alpha else None
        return apply_appearance(frame.color, lens_terms(appearances, view), alpha)

    columns = [[c.psnr() for c in compare(shown=each)] for each in (model.shown, None, vignetted)]
    mapped = [
        float(psnr(recolored(frame.color, truth, visible).clamp(0, 1)[None], truth[None], visible))
        for _, frame, truth, visible, _ in compare()
    ]
    return np.mean([*columns, mapped], axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("models", type=Path, nargs="+")
    for folder in parser.parse_args().models:
        pairs = zip(COLUMNS, scores_of(folder), strict=True)
        print(f"{folder.name}:", ", ".join(f"{name} {score:.2f}" for name, score in pairs))


if __name__ == "__main__":
    main()
