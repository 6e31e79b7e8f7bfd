import itertools
import re

import pytest

from arguments import parser, presets
from arguments.training import GROUPS, OPTIONS, resolve
from scene.errors import UserError

ORIGINAL_DEFAULTS = {
    "sh_degree": 3, "source_path": "", "model_path": "", "images": "images", "depths": "",
    "resolution": -1, "white_background": False, "train_test_exp": False, "eval": False,
    "convert_SHs_python": False, "compute_cov3D_python": False, "debug": False,
    "antialiasing": False, "iterations": 30000, "position_lr_init": 0.00016,
    "position_lr_final": 0.0000016, "position_lr_delay_mult": 0.01, "position_lr_max_steps": 30000,
    "feature_lr": 0.0025, "opacity_lr": 0.025, "scaling_lr": 0.005, "rotation_lr": 0.001,
    "exposure_lr_init": 0.01, "exposure_lr_final": 0.001, "exposure_lr_delay_steps": 0,
    "exposure_lr_delay_mult": 0.0, "percent_dense": 0.01, "lambda_dssim": 0.2,
    "densification_interval": 100, "opacity_reset_interval": 3000, "densify_from_iter": 500,
    "densify_until_iter": 15000, "densify_grad_threshold": 0.0002, "depth_l1_weight_init": 1.0,
    "depth_l1_weight_final": 0.01, "random_background": False, "optimizer_type": "default",
    "ip": "127.0.0.1", "port": 6009, "disable_viewer": False, "debug_from": -1,
    "detect_anomaly": False, "test_iterations": (7000, 30000), "save_iterations": (7000, 30000),
    "checkpoint_iterations": (), "start_checkpoint": None, "quiet": False,
}  # fmt: skip


def parse_flags(words):
    return parser.parse_flags(words, GROUPS, about="", usage="", negatable=True)


def values(line, stored=None):
    return resolve(parse_flags(line.split()), stored).values()


@pytest.fixture
def short_preset(monkeypatch):
    recipe = {"iterations": 3000, "densify_until_iter": 1000, "antialiasing": True, "opacity_lr": 1}
    monkeypatch.setitem(presets.PRESETS, "short", presets.Preset("for tests", recipe))
    monkeypatch.setitem(vars(OPTIONS["preset"]), "choices", ("original", "short"))


def test_the_originals_flags_and_defaults():
    assert values("--preset original").items() >= ORIGINAL_DEFAULTS.items()
    marked = {name for name, option in OPTIONS.items() if option.in_original}
    assert marked == {*ORIGINAL_DEFAULTS, "data_device"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--iteration 7", {"iterations": 7}),
        ("--res=2 --sh 1", {"resolution": 2, "sh_degree": 1}),  # though --resume is ours
        ("--resu", {"resume": True}),
        ("--densify mcmc", {"densify": "mcmc"}),
        (
            "-r -1 -w -i images_4",
            {"resolution": -1, "white_background": True, "images": "images_4"},
        ),
        ("--test_iterations -1", {"test_iterations": [-1]}),
        (
            "--vram_budget 6G --data_device cuda:1",
            {"vram_budget": 6 << 30, "data_device": "cuda:1"},
        ),
    ],
)
def test_spellings(line, expected):
    assert parse_flags(line.split()) == expected


@pytest.mark.parametrize(
    ("line", "allowed"),
    [
        ("--resolution 0", "1, 2, 4 or 8"),
        ("--sh_degree 9", "from 0 to 3"),
        ("--data_device gpu", "auto, cuda, cuda:N, cpu, disk"),
        ("--iterations 0", "from 1 to"),
        ("--iterations 1.5", "whole number"),
        ("--feature_lr nan", "at least 0"),
        ("--feature_lr inf", "at least 0"),
        ("--lambda_dssim 2", "from 0 to 1"),
        ("--densification_interval 0", "at least 1"),
        ("--optimizer_type sgd", "default, sparse_adam"),
        ("--vram_budget 6", "6G"),
        ("--port 70000", "65535"),
    ],
)
def test_a_bad_value_is_refused_by_name(line, allowed, capsys):
    with pytest.raises(SystemExit) as stop:
        parse_flags(line.split())
    message = capsys.readouterr().err
    assert stop.value.code == 2
    assert line.split()[0] in message and allowed in message and message.count("\n") == 1


@pytest.mark.parametrize("flags", [{"sh_degree": "3"}, {"eval": 1}, {"iteratons": 5}])
def test_a_program_is_checked_like_a_command_line(flags):
    with pytest.raises(UserError, match=next(iter(flags))):
        resolve(flags)


def test_help_shows_each_flag_with_its_default(capsys):
    with pytest.raises(SystemExit):
        parse_flags(["--help_all"])
    entries = re.split(r"\n  --", capsys.readouterr().out)[1:]
    assert {re.match(r"\w+", entry)[0] for entry in entries} == {*OPTIONS, "help", "help_all"}
    assert all("(default:" in entry for entry in entries)


@pytest.mark.parametrize("name", presets.PRESETS)
@pytest.mark.parametrize("length", ["", "--iterations 1", "--iterations 100000"])
def test_each_preset_gives_allowed_values_at_any_length(name, length):
    assert set(presets.PRESETS[name].values) <= set(OPTIONS)
    assert values(f"--preset {name} {length}")["preset"] == name


def test_the_original_recipe_does_not_scale_with_iterations():
    short = values("--preset original --iterations 50")
    assert short["densify_until_iter"] == 15000
    assert short["test_iterations"] == (50, 7000, 30000)


def test_a_preset_scales_with_iterations_and_yields_to_flags(short_preset):
    assert values("--preset short")["save_iterations"] == (700, 3000)
    long = values("--preset short --iterations 6000 --densify_from_iter 30 --no_antialiasing")
    assert (long["densify_until_iter"], long["densification_interval"]) == (2000, 200)
    assert (long["densify_from_iter"], long["opacity_lr"], long["antialiasing"]) == (30, 1, False)
    assert long["save_iterations"] == (1400, 6000)


def test_steps_scaler_stretches_the_recipe_but_not_typed_save_steps():
    half = values("--steps_scaler 0.5 --save_iterations 100")
    assert (half["iterations"], half["sh_degree_interval"]) == (15000, 500)
    assert (half["test_iterations"], half["save_iterations"]) == ((3500, 15000), (100,))
    assert (half["exposure_lr_delay_steps"], half["feature_lr"]) == (0, 0.0025)


@pytest.mark.parametrize(
    ("line", "interval"),
    [
        ("--preset fast --iterations 50", 25),
        ("--steps_scaler 0.01", 25),
        ("--steps_scaler 0.5 --densification_interval 4", 4),
    ],
)
def test_a_short_run_leaves_time_between_densifications(line, interval):
    assert values(line)["densification_interval"] == interval


def test_a_resumed_run_keeps_its_values(short_preset):
    line = "--preset short --iterations 600 --steps_scaler 2 --seed 4"
    stored = resolve(parse_flags(line.split())).stored_values()
    assert values("", stored) == values(line, stored) == values(line)
    assert values("--iterations 900", stored) == values(line) | {"iterations": 1800}
    with pytest.raises(UserError, match=r"--preset short .* original"):
        values("--preset original", stored)


def test_the_default_is_auto_with_the_originals_length_and_saves():
    options = resolve({})
    assert (options.run.preset, options.optimization.iterations) == ("auto", 30_000)
    assert options.run.save_iterations == options.run.test_iterations == (7000, 30_000)
    assert options.preset_notice() is None
    shorter = resolve({"iterations": 15_000})
    assert shorter.run.save_iterations == (7000, 30_000)
    assert 2 * shorter.optimization.densify_until_iter == options.optimization.densify_until_iter


@pytest.mark.parametrize(
    "line",
    [
        "--densify_grad_threshold 0.0001",
        "--percent_dense 0.02",
        "--opacity_reset_interval 500",
        "--densify original",
        "--densify mcmc",
    ],
)
def test_a_flag_of_the_original_recipe_selects_it_and_says_so(line):
    assert values(line) == values(f"--preset original {line}")
    notice = resolve(parse_flags(f"{line} --passers_by".split())).preset_notice()
    assert notice.startswith(f"{line.split()[0]} selects --preset original, which turns off --")
    assert "--clear_fog" in notice and "--passers_by" not in notice


@pytest.mark.parametrize(
    "line",
    [
        "--densify long_axis",
        "--densify_until_iter 9",
        "--opacity_reset_interval 500 --opacity_reset_value 0.1",
    ],
)
def test_a_flag_that_auto_reads_leaves_it_chosen(line):
    assert values(line)["preset"] == "auto"


def test_a_run_from_before_an_option_resumes_without_it():
    stored = resolve({"preset": "quality", "budget_factor": 150}).stored_values()
    del stored["clear_fog"], stored["passers_by"], stored["growth_power"]
    resumed = values("", stored)
    assert (resumed["clear_fog"], resumed["passers_by"]) == (False, False)
    assert resumed["growth_power"] == 0.5 != values("--preset quality")["growth_power"]
    assert resumed["budget_factor"] == 150 and values("--passers_by", stored)["passers_by"]


def adapted(views, has_alpha=False, stored=None, **flags):
    return resolve(flags if stored else {"preset": "auto"} | flags, stored).adapted(
        views, has_alpha
    )[0]


@pytest.mark.parametrize("preset", presets.PRESETS)
def test_an_ordinary_capture_gets_the_preset_as_it_is(preset):
    options = resolve({"preset": preset, "steps_scaler": 2, "densify_from_iter": 50})
    assert options.adapted(150, False) == options.adapted(400, False) == (options, [])


def test_many_views_lengthen_a_run_whose_length_is_open():
    flags = {"preset": "auto", "densify_from_iter": 50, "seed": 3}
    long = adapted(1200, **flags)
    assert long.optimization == resolve(flags | {"iterations": 90_000, "dropout": 0}).optimization
    assert long.run.save_iterations == (7000, 30_000) and long.run.test_iterations[-1] == 90_000
    assert adapted(1200, stored=long.stored_values()).optimization == long.optimization
    for flags in ({"iterations": 30_000}, {"steps_scaler": 1}, {"preset": "original"}):
        assert adapted(1200, **flags).optimization.iterations == 30_000


def on_cpu(views=255, pixels=400 * 266, stored=None, **flags):
    return resolve({"preset": "fast"} | flags, stored).adapted(views, False, pixels)


def test_a_cpu_shortens_fast_by_the_size_and_number_of_its_views():
    options, (line,) = on_cpu()
    assert line == "Length: 2,000 iterations, to be quick on a CPU. --iterations 6000 runs all"
    recipe = options.optimization
    assert recipe.iterations == recipe.position_lr_max_steps == 2000
    assert recipe.budget_factor == pytest.approx(60 / 3**0.5) and recipe.coarse_pixels == 10_000
    assert options.run.save_iterations[-1] == options.run.test_iterations[-1] == 2000
    for pixels in (None, 400 * 266):  # a resumed run keeps that, on a GPU too
        assert on_cpu(pixels=pixels, stored=options.stored_values())[0].optimization == recipe
    for views, pixels, length in (50, 112 * 200, 6000), (50, 50_000, 3000), (50, 1e6, 1500):
        assert on_cpu(views, pixels)[0].optimization.iterations == length
    assert on_cpu(2000)[0].optimization.iterations == 16_000  # of 30,000 on a GPU
    assert on_cpu(save_iterations=[500], budget_factor=9)[0].optimization.budget_factor == 9


@pytest.mark.parametrize(
    "flags",
    [
        {"preset": "auto"},
        {"iterations": 6000},
        {"save_iterations": [100, 3000]},
        {"densify_until_iter": 2500},
    ],
)
def test_a_cpu_keeps_the_steps_that_flags_name(flags):
    assert on_cpu(**flags) == on_cpu(pixels=None, **flags) and not on_cpu(**flags)[1]


def test_few_views_get_dropout_only_in_a_run_that_is_long_for_them():
    assert adapted(30).optimization.dropout == 0.2
    assert adapted(30).optimization.higher_sh_lr_share == 0.02
    assert adapted(30, higher_sh_lr_share=0.1).optimization.higher_sh_lr_share == 0.1
    for flags in (
        {"iterations": 2000},
        {"steps_scaler": 0.05},
        {"dropout": 0},
        {"preset": "original"},
    ):
        assert adapted(30, **flags).optimization.dropout == 0
    assert [adapted(views).optimization.dropout for views in (300, 301)] == [0.1, 0]
    assert adapted(200, preset="quality", iterations=7000).optimization.dropout == 0


def test_few_views_split_less_readily():
    few, many = (adapted(views, preset="quality") for views in (79, 80))
    assert few.optimization.split_threshold > 2 * many.optimization.split_threshold
    assert few.optimization.lambda_huber == 0 < many.optimization.lambda_huber
    assert few.optimization.structure_until_iter == 0 < many.optimization.structure_until_iter
    assert adapted(30, iterations=500).optimization.opacity_fade == few.optimization.opacity_fade


def test_a_start_in_a_haze_keeps_the_usual_loss_unless_typed():
    def until(has_alpha, has_points, **flags):
        options, _ = resolve(flags).adapted(200, has_alpha, has_points=has_points)
        return options.optimization.structure_until_iter

    assert [until(False, True), until(True, True), until(False, False)] == [500, 0, 0]
    assert until(True, False, structure_until_iter=70) == 70


def test_quality_is_shorter_for_fewer_views_unless_its_length_or_a_later_step_is_typed():
    def length(views, **flags):
        options = adapted(views, preset="quality", **flags)
        assert options.optimization.iterations in options.run.test_iterations
        return options.optimization.iterations

    assert [*map(length, (30, 60, 100, 180, 400))] == [30_000, 30_000, 50_000, 90_000, 90_000]
    assert length(30, iterations=45_000) == 45_000
    assert length(30, save_iterations=[40_000]) == 90_000


def test_auto_densifies_few_views_more_often_in_a_run_of_any_length():
    def interval(views, **flags):
        return adapted(views, **flags).optimization.densification_interval

    assert [interval(79), interval(80)] == [130, 300]
    assert interval(79, iterations=15_000) == interval(79, steps_scaler=0.5) == 65
    assert interval(79, densification_interval=500) == 500


def test_quality_trains_an_ensemble_only_in_a_long_run_unless_it_is_typed():
    def turns(views=200, **flags):
        return adapted(views, **{"preset": "quality"} | flags).optimization.turns

    assert turns() == range(18_000, 81_000) and turns(800) == range(36_000, 162_000)
    assert turns(iterations=30_000) == turns(30) == range(6000, 27_000)
    assert turns(preset="auto", ensemble=2) == range(3000, 27_000)
    assert turns(iterations=600, ensemble=3) == range(120, 540)
    assert not turns(iterations=29_000) and not turns(301, iterations=30_000)
    assert not turns(preset="auto") and not turns(ensemble_from_iter=81_000)


def test_transparent_photos_get_a_random_background_unless_refused():
    for flags, share in (
        ({}, 0.5),
        ({"mask_mode": "isolate"}, 1),
        ({"random_background": True}, 1),
    ):
        recipe = adapted(200, True, **flags).optimization
        assert recipe.random_background and recipe.random_background_share == share
    for flags in ({"random_background": False}, {"preset": "original"}):
        assert not adapted(200, True, **flags).optimization.random_background


def test_flags_without_effect_say_so():
    assert resolve({}).without_effect() == []
    (line,) = resolve({"detect_anomaly": True}).without_effect()
    assert line.startswith("--detect_anomaly has no effect")


@pytest.mark.parametrize(
    ("line", "reader"),
    [
        ("--preset fast --densify_grad_threshold 0.0002", "original"),
        ("--densify mcmc --percent_dense 0.1", "original"),
        ("--preset original --budget_factor 10", "mcmc or long_axis"),
        ("--preset original --split_threshold 0.1", "long_axis"),
        ("--densify original --opacity_fade 0", "long_axis"),
        ("--preset quality --densify mcmc --scale_fade 0", "long_axis"),
    ],
)
def test_a_flag_of_another_strategy_is_refused_unless_it_is_stored(line, reader):
    with pytest.raises(UserError, match=f"{line.split()[-2]} is read only by --densify {reader},"):
        values(line)
    stored = resolve(parse_flags(f"{line} --densify {reader.split()[0]}".split())).stored_values()
    for strategy in presets.STRATEGY_VALUES:
        assert values(f"--densify {strategy}", stored)["densify"] == strategy


@pytest.mark.parametrize("lists_typed", [True, False])
@pytest.mark.parametrize(
    "line", ["", "--steps_scaler 0.3", "--preset fast --iterations 777", "--scale_reg 0.5"]
)
def test_resuming_with_another_strategy_gives_its_values(line, lists_typed):
    line = f"--preset original {line}"
    for old, new in itertools.permutations(presets.STRATEGY_VALUES, 2):
        stored = resolve(parse_flags(f"{line} --densify {old}".split())).stored_values()
        if not lists_typed:
            del stored["typed"]
        assert values(f"--densify {new}", stored) == values(f"{line} --densify {new}")


def test_a_typed_default_outlasts_changes_of_strategy():
    stored = resolve({"preset": "original", "opacity_lr": 0.025}).stored_values()
    for flags in ({}, {"densify": "mcmc"}):
        stored = resolve(flags, stored).stored_values()
    assert (stored["opacity_lr"], stored["noise_lr"]) == (0.025, 500_000)


def test_a_resumed_run_takes_no_other_start():
    stored = resolve({"init_ply": "a.ply"}).stored_values()
    assert values("--init_ply a.ply", stored) == values("", stored)
    for line in ("--init_ply b.ply", "--start_checkpoint chkpnt7.pth"):
        with pytest.raises(UserError, match="both name a start"):
            values(line, stored)


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("--viewer_port 1", "--viewer"),
        ("--coarse_factor 2 --preset original", "--coarse_until_iter 9"),
        ("--exposure_lr_init 1", "--exposure"),
        ("--opacity_reset_interval 9 --densify mcmc", "--opacity_reset_value 0.1"),
    ],
)
def test_a_flag_that_needs_another_says_so(line, cure):
    (warning,) = resolve(parse_flags(line.split())).without_effect()
    assert warning.startswith(line.split()[0]) and cure.split()[0] in warning
    assert resolve(parse_flags(f"{line} {cure}".split())).without_effect() == []


@pytest.mark.parametrize(
    ("line", "port"),
    [
        ("", None),
        ("--viewer", None),
        ("--viewer --ip 127.0.0.2", None),
        ("--port 7 --disable_viewer", None),
        ("--port 6009", 6009),
        ("--viewer --port 7", 7),
        ("--ip 127.0.0.1", 6009),
    ],
)
def test_only_typed_flags_open_the_sibr_port_or_choose_the_address(line, port):
    flags = parse_flags(line.split())
    for stored in (None, {"ip": "0.0.0.0", "port": 9, "disable_viewer": bool(port)}):
        options = resolve(flags, stored)
        assert (options.sibr_port, options.viewers.ip) == (port, flags.get("ip", "127.0.0.1"))
