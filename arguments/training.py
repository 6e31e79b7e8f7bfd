"""train.py's options: from flags, a preset and a stored run to one set of values."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from arguments.cpu_length import COARSE_PIXELS, QUICK_PRESET, cpu_iterations
from arguments.optimization import MAX_ITERATIONS, OptimizationOptions
from arguments.option import Option, build, checked_values, options_of
from arguments.options import (
    DeviceOptions,
    MemoryOptions,
    ModelOptions,
    PipelineOptions,
    RunOptions,
    ViewerOptions,
)
from arguments.presets import (
    DEFAULT_PRESET,
    ENSEMBLE_EPOCHS,
    ENSEMBLE_ITERATIONS,
    FEW_VIEWS,
    FEW_VIEWS_DROPOUT,
    FEW_VIEWS_VALUES,
    MANY_EPOCHS,
    MOST_VIEWS,
    PRESETS,
    PUBLISHED_PRESET,
    STRATEGY_VALUES,
)
from scene.errors import UserError

GROUPS = {
    "Scene and model": ModelOptions,
    "Run": RunOptions,
    "Devices": DeviceOptions,
    "Memory": MemoryOptions,
    "Recipe (the defaults are those of --preset original)": OptimizationOptions,
    "Rendering": PipelineOptions,
    "Viewers": ViewerOptions,
}
OPTIONS = options_of(*GROUPS.values())

_WITHOUT_EFFECT = {
    "position_lr_delay_mult": "the original ignores it too",
    **dict.fromkeys(
        ("convert_SHs_python", "compute_cov3D_python", "debug", "debug_from", "detect_anomaly"),
        "it acts on render() and autograd, which the fused step does not use",
    ),
}
# Splits that come faster than training repairs them ruin a short run.
_SHORTEST_DENSIFICATION_INTERVAL = 25
# Each command says anew what listens, and where.
_NOT_STORED = ("model_path", "resume", "dry_run", "profile", "ip", "port", "disable_viewer")


@dataclass(frozen=True)
class TrainOptions:
    model: ModelOptions
    run: RunOptions
    devices: DeviceOptions
    memory: MemoryOptions
    optimization: OptimizationOptions
    pipeline: PipelineOptions
    viewers: ViewerOptions
    typed: frozenset[str]  # the options that this command gave
    typed_before: frozenset[str]  # and those that the resumed run's commands gave
    given: tuple[tuple[str, Any], ...]  # the typed values before any scaling
    is_resumed: bool
    preset_chosen_by: str | None  # the flag that selected another preset than the default

    @property
    def sibr_port(self) -> int | None:
        """The port for the SIBR viewer: None unless this command asks, as it lets anyone in."""
        asked = "port" in self.typed or ("ip" in self.typed and not self.viewers.viewer)
        return self.viewers.port if asked and not self.viewers.disable_viewer else None

    def values(self) -> dict[str, Any]:
        groups = [group for group in asdict(self).values() if isinstance(group, dict)]
        return {name: value for group in groups for name, value in group.items()}

    def stored_values(self) -> dict[str, Any]:
        """Return the values from which `resolve` makes these options again."""
        values = {name: value for name, value in self.values().items() if name not in _NOT_STORED}
        return values | {"typed": sorted(values.keys() & (self.typed | self.typed_before))}

    def adapted(
        self, views: int, has_alpha: bool, cpu_pixels: float | None = None, has_points: bool = True
    ) -> tuple["TrainOptions", list[str]]:
        """Return the options for these training views, and a line on each change to the preset.

        Typed values stay, and so do the steps that are saved and tested, if the run reaches them.
        `cpu_pixels` is the mean size of the views, for a run that is to suit a CPU.
        """
        if self.is_resumed or self.run.preset == PUBLISHED_PRESET:
            return self, []
        given, run, lines = self._with_length(views, cpu_pixels)
        length = _recipe(given)["iterations"]
        if has_alpha and not ("random_background" in given or self.optimization.random_background):
            # Fog in the background's own colour costs nothing, until a new view looks through it.
            given = {"random_background": True, "random_background_share": 0.5} | given
            lines.append("Background: random at first, to empty what the photos leave transparent")
        if has_alpha or not has_points:  # L1 must clear their haze, or it passes for a crowd
            given = {"structure_until_iter": 0} | given
        if not (overfits := length >= MANY_EPOCHS * views):
            given = {"dropout": 0.0} | given
        if not overfits or length < ENSEMBLE_ITERATIONS:
            given = {"ensemble": 1} | given
        are_few = self.optimization.densify == "long_axis" and views < FEW_VIEWS
        if are_few and overfits:
            slower = PRESETS[run.preset].few_views_sh_share
            given = {"dropout": FEW_VIEWS_DROPOUT, "higher_sh_lr_share": slower} | given
            share = f"{given['dropout']:.0%} of the Gaussians"
            lines.append(f"Few views: each step leaves out {share} (--dropout)")
        recipe = build(OptimizationOptions, _recipe(given, are_few))
        return replace(self, optimization=recipe, run=run), lines

    def _with_length(
        self, views: int, cpu_pixels: float | None
    ) -> tuple[dict[str, Any], RunOptions, list[str]]:
        """Return the typed values with the run's length, its tests and saves, and what to say."""
        run, given, preset = self.run, dict(self.given), PRESETS[self.run.preset]
        if self.typed & {"iterations", "steps_scaler"}:
            return {"iterations": preset.iterations} | given, run, []
        length, lines = preset.iterations, []
        if views > MOST_VIEWS:
            length = min(round(length * views // MOST_VIEWS, -3), MAX_ITERATIONS)
            if "test_iterations" not in given:
                run = replace(run, test_iterations=(*run.test_iterations, length))
            lines = [f"Length: {length:,} iterations, in proportion to the {views:,} views"]
        short, why, values = length, "", {}
        if "ensemble" in preset.values:
            short = max(round(ENSEMBLE_EPOCHS * views, -3), ENSEMBLE_ITERATIONS)
            why = f"as more would overfit {views:,} views"
        if cpu_pixels and run.preset == QUICK_PRESET:
            short, why = cpu_iterations(run.preset, views, cpu_pixels), "to be quick on a CPU"
            factor = preset.values["budget_factor"] * math.sqrt(short / length)
            values = {"budget_factor": factor, "coarse_pixels": COARSE_PIXELS}
        if short >= length or any(short < step <= length for step in _named_steps(given)):
            return given | {"iterations": length}, run, lines
        given = {"iterations": short} | values | given
        steps = {name: _recipe(given)[name] for name in ("test_iterations", "save_iterations")}
        line = f"Length: {short:,} iterations, {why}. --iterations {length} runs all"
        return given, replace(run, **steps), [line]

    def preset_notice(self) -> str | None:
        """Return a line that says which flag selected the preset, and what that turns off."""
        if not self.preset_chosen_by:
            return None
        usual, values = PRESETS[DEFAULT_PRESET].values, self.values()
        off = ", ".join(f"--{name}" for name in usual if usual[name] is True and not values[name])
        lost = f", which turns off {off}" if off else ""
        return f"--{self.preset_chosen_by} selects --preset {self.run.preset}{lost}."

    def without_effect(self) -> list[str]:
        """Return a warning for each option that is set, but that this run does not read."""
        values = self.values()
        idle = {n: why for n, why in _WITHOUT_EFFECT.items() if values[n] != OPTIONS[n].default}
        learns_exposure = self.model.exposure or self.model.train_test_exp
        resets = values["densify"] == "original" or values["opacity_reset_value"] < 1
        for prefix, is_read, why in (
            ("budget_factor", not values["cap_max"], "--cap_max sets the budget"),
            ("coarse_factor", values["coarse_until_iter"], "it needs --coarse_until_iter"),
            ("ensemble_from_iter", values["ensemble"] > 1, "it needs --ensemble"),
            ("exposure_lr", learns_exposure, "it needs --exposure"),
            ("opacity_reset_interval", resets, "it needs --opacity_reset_value below 1"),
            ("viewer_port", values["viewer"], "it needs --viewer"),
        ):
            idle |= {n: why for n in sorted(self.typed) if n.startswith(prefix) and not is_read}
        return [f"--{name} has no effect on training: {why}." for name, why in idle.items()]


def resolve(
    given: Mapping[str, Any],
    stored: Mapping[str, Any] | None = None,
    checkpoint_preset: str = DEFAULT_PRESET,
) -> TrainOptions:
    """Combine a run's options. `given` wins over a resumed run's `stored`, then the preset.

    `checkpoint_preset` is that of the run which wrote the checkpoint to start from.
    """
    if unknown := set(given) - set(OPTIONS):
        raise UserError(f"Unknown options: {', '.join(sorted(unknown))}.")
    listed = (stored or {}).get("typed")
    typed_before = {name for name in OPTIONS if isinstance(listed, list) and name in listed}
    typed, given = frozenset(given), checked_values(OPTIONS.values(), given)
    stored = checked_values(
        [m for m in OPTIONS.values() if m.name not in _NOT_STORED], stored or {}
    )
    chosen_by = None
    if stored:  # an option that came after the run began gets its default, not its preset's value
        stored = {n: m.default for n, m in OPTIONS.items() if n not in _NOT_STORED} | stored
    elif "preset" not in given:
        if chosen_by := _published_recipes_flag(given):
            given["preset"] = PUBLISHED_PRESET
        elif checkpoint_preset != DEFAULT_PRESET:
            chosen_by = "start_checkpoint" if given.get("start_checkpoint") else "resume"
            given["preset"] = checkpoint_preset
    for name in ("preset", "steps_scaler"):
        if name in stored and given.setdefault(name, stored[name]) != stored[name]:
            raise UserError(
                f"The run began with --{name} {stored[name]} and cannot resume with {given[name]}."
            )
    for name in ("start_checkpoint", "init_ply"):
        start, first = (
            Path(str(run.get(name) or "")).name for run in (given, stored)
        )  # it may move
        if stored and start and start != first:
            raise UserError(f"--resume and --{name} both name a start. Give one of them.")
    values = _recipe(given)
    values |= {name: value for name, value in stored.items() if name not in given}
    if stored.get("densify", values["densify"]) != values["densify"]:
        basis = {name: stored[name] for name in ("preset", "steps_scaler") if name in stored}
        old, new = (_recipe(basis | {"densify": run["densify"]}) for run in (stored, values))
        for name in old.keys() - typed - typed_before:
            # Without a list of typed options, they are those that the recipe does not explain.
            if old[name] != new[name] and values[name] == old[name]:
                values[name] = new[name]
    for name in ("source_path", "start_checkpoint", "init_ply", "cache_dir"):
        if values[name]:
            values[name] = os.path.abspath(os.path.expanduser(values[name]))
    for name in ("exposure", "train_test_exp"):
        if values[name] and values["appearance"]:
            if "appearance" in typed | typed_before:
                raise UserError(f"--{name} and --appearance both learn exposure. Give one of them.")
            values["appearance"] = False
    for name in sorted(typed):
        if (readers := OPTIONS[name].strategies) and values["densify"] not in readers:
            raise UserError(
                f"--{name} is read only by --densify {' or '.join(readers)}, and this run uses "
                f"{values['densify']}. Leave it out, or add --densify {readers[0]}."
            )
    groups: list[Any] = [build(group, values) for group in GROUPS.values()]
    groups += [typed, frozenset(typed_before), tuple(given.items()), bool(stored), chosen_by]
    return TrainOptions(*groups)


def _named_steps(given: Mapping[str, Any]) -> list[int]:
    values = [value for name, value in given.items() if OPTIONS[name].counts_iterations]
    return [step for each in values for step in (each if isinstance(each, tuple) else [each])]


def _published_recipes_flag(given: Mapping[str, Any]) -> str | None:
    """Return a flag that asks for density control that the default preset does not have."""
    if "densify" in given:
        return "densify" if given["densify"] != PRESETS[DEFAULT_PRESET].values["densify"] else None
    if "opacity_reset_interval" in given and "opacity_reset_value" not in given:
        return "opacity_reset_interval"
    return next((name for name in given if OPTIONS[name].strategies == ("original",)), None)


def _recipe(given: Mapping[str, Any], for_few_views: bool = False) -> dict[str, Any]:
    """Return every option's value for a new run, with the schedules stretched to its length."""
    name = given.get("preset", DEFAULT_PRESET)
    values = {key: member.default for key, member in OPTIONS.items()}
    strategy = given.get("densify", PRESETS[name].values.get("densify", values["densify"]))
    values |= STRATEGY_VALUES[strategy]
    counting = [member for member in OPTIONS.values() if member.counts_iterations]

    def stretch(members: list[Option], factor: float) -> None:
        values.update({m.name: _stretched(m, values[m.name], factor) for m in members})

    if name != PUBLISHED_PRESET:
        preset = PRESETS[name].values
        length = PRESETS[name].iterations
        stretch([member for member in counting if member.is_list], length / values["iterations"])
        values |= preset
        if for_few_views:
            values |= {**FEW_VIEWS_VALUES, **PRESETS[name].few_views}
        # The default's saves stay where the original's scripts look for them.
        moving = [member for member in counting if not (member.is_list and name == DEFAULT_PRESET)]
        stretch(moving, given.get("iterations", length) / length)
    if given.get("mask_mode") == "isolate":
        values["random_background"] = True  # or a haze of the background's colour would be free
    values |= given
    # Steps to test or save at, once typed, name files that the user will look for.
    stretch([m for m in counting if not (m.is_list and m.name in given)], values["steps_scaler"])
    if "test_iterations" not in given:
        values["test_iterations"] = tuple(
            sorted({*values["test_iterations"], values["iterations"]})
        )
    return values


def _stretched(member: Option, value: Any, factor: float) -> Any:
    least = _SHORTEST_DENSIFICATION_INTERVAL if member.name == "densification_interval" else 1

    def stretch(count: int | None) -> int | None:
        if factor == 1 or count is None or count <= 0:
            return count
        return max(min(least, count), round(count * factor))

    return tuple(map(stretch, value)) if member.is_list else stretch(value)
