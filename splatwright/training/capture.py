"""A run's scene, and what a look at it shows. Nothing here waits for torch."""

from functools import cached_property
from pathlib import Path

from arguments.training import TrainOptions
from scene import backdrop
from scene.loading import load_scene
from scene.loading.record import Record, Use
from scene.loading.sky import SkyPixels, find_sky
from scene.loading.survey import sightings, usual_distance

_USUAL_SHARE_IN_VIEW = 1 / 6  # of the starting points; captures of one place show more


class Capture:
    def __init__(
        self,
        options: TrainOptions,
        start_ply: str | None = None,
        earlier_run: tuple[Path, Use] | None = None,
    ) -> None:
        cache_dir = options.memory.cache_dir
        self.scene = load_scene(
            options.model, start_ply=start_ply, earlier_run=earlier_run, cache_dir=cache_dir
        )
        self._is_sky_forced = "sky" in options.typed | options.typed_before

    @cached_property
    def record(self) -> Record:
        return self.scene.record()

    @cached_property
    def distance(self) -> float:
        """That from which the scene is usually seen."""
        return usual_distance(self.scene.train_views, self.scene.points)

    @cached_property
    def spread(self) -> float:
        """How many times over the scene holds a room or an object, by what its views see."""
        sample = self.scene.points[:: len(self.scene.points) // 4096 + 1]
        seen = [len(depths) for depths in sightings(self.scene.train_views, sample)]
        return max(_USUAL_SHARE_IN_VIEW * len(sample) * len(seen) / max(sum(seen), len(seen)), 1.0)

    @cached_property
    def may_have_sky(self) -> bool:
        """A trained model gets a sky only if it had one."""
        trained = self.scene.start_gaussians
        return not trained or 0 < backdrop.find(trained)[1].sum() < len(trained.xyz)

    @cached_property
    def sky(self) -> SkyPixels | None:
        scene, trained = self.scene, self.scene.start_gaussians
        points = scene.points[~backdrop.find(trained)[1]] if trained else scene.points
        return find_sky(scene.train_views, points, not scene.points_path, self._is_sky_forced)
