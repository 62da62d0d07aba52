import re
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import pytest

from fnpar.experiments.building import build_strategy, resolve
from fnpar.experiments.config import load_config, parse_config
from fnpar.experiments.timing import bench, settings
from tests.experiments.timing import staged

slow = pytest.mark.slow


@pytest.fixture
def tune(cli):
    """Gives what was printed, and its tables. No file may appear, and no array stay."""

    def run(*arguments, config="c.toml", **changes):
        Path("c.toml").write_text(staged.CONFIG)
        code, printed, errors = cli("tune", config, *arguments, **changes)
        assert code == 0, errors
        assert [x.name for x in Path().iterdir()] == ["c.toml"]
        return printed, tomllib.loads(printed)

    return run


def suggested(printed):
    blocks = re.findall(r"# (?:Forecast|Untried, and at best): (\S+) s.*\n((?:#   .*\n)+)", printed)
    return [(tomllib.loads(lines.replace("#", "")), float(time)) for time, lines in blocks]


def on_a_slow_link(config):
    """An exchange takes 100 times as long as the gradients, or with one bit 4 times."""
    step = 1 + 1 / config.run.microbatches
    sync = 4 if "one_bit" in str(config.strategy) else 100
    return (step, sync) if "period" in config.strategy.arguments else (step + sync, 0)


def test_a_faster_setting_is_printed_though_the_state_was_lost_on_the_way(tune, monkeypatch):
    def times(config):
        if config.run.microbatches == 4:
            raise staged.EXHAUSTED
        return 2 / config.run.microbatches, 0

    staged.stage(monkeypatch, times, bandwidth=None)
    printed, tables = tune(data__batch_size_per_replica=4)
    assert tables == {"run": {"microbatches": 2}}
    assert "run.microbatches=4 is left out. The step does not fit in memory" in printed
    assert "saves 50%" in printed
    assert "link is the limit" not in printed
    assert load_config("c.toml", re.findall(r"--set (\S+)", printed)).run.microbatches == 2


def test_without_time_the_step_alone_is_compiled_and_strategies_are_estimated(tune, monkeypatch):
    staged.stage(monkeypatch, on_a_slow_link, bandwidth=26)  # The model has 2,600 bytes.
    compiled, compile = [], bench.Bench._compiled
    monkeypatch.setattr(bench.Bench, "_compiled", lambda *x: compiled.append(x) or compile(*x))
    monkeypatch.setattr("time.monotonic", iter(range(0, 10**9, 100)).__next__)
    printed, tables = tune("--seconds", 1)
    assert (tables, len(compiled)) == ({}, 1)
    assert "Untried, for lack of time: run.microbatches=2." in printed
    assert "Forecast" not in printed
    assert suggested(printed)[0][0] == {"strategy": {"name": "diloco", "period": 64}}


@slow
def test_on_a_slow_link_each_strategy_is_timed_with_the_only_state_in_memory(tune, monkeypatch):
    staged.stage(monkeypatch, on_a_slow_link, bandwidth=26)
    states, state = [], bench.Task.initial_state

    def create(task, *arguments):
        assert all(x.is_deleted() for x in jax.tree.leaves(states))
        states.append(state(task, *arguments))
        return states[-1]

    def run(self, *arguments, run=bench.Bench.run):
        metrics = run(self, *arguments)
        states.append(self._state)
        return metrics

    monkeypatch.setattr(bench.Task, "initial_state", create)
    monkeypatch.setattr(bench.Bench, "run", run)
    printed, tables = tune(model__hidden=[32])
    assert tables == {}
    assert suggested(printed) == [
        ({"strategy": {"name": "diloco", "period": 64}}, round(2 + 100 / 64, 2)),
        ({"strategy": {"name": "one_bit_sgd"}}, 6),
        ({"strategy": {"name": "diloco", "period": 8, "rule": {"name": "one_bit"}}}, 2.5),
    ]
    for changes, _ in suggested(printed):
        config = parse_config(tomllib.loads(staged.CONFIG) | changes)
        strategy = build_strategy(resolve(config, devices=2, epoch_size=100))
        assert strategy.period == changes["strategy"].get("period", 1)


@slow
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"optimizer__name": "prodigy"}, {"strategy": {"name": "local_sgd", "period": 64}}),
        ({"run__steps": 100}, {"strategy": {"name": "diloco", "period": 4}}),
        (
            {"strategy__name": "local_sgd", "strategy__period": 10, "strategy__adaptive": "true"},
            {"strategy": {"name": "local_sgd", "period": 64, "adaptive": False}},
        ),
        (
            {"strategy__shard_optimizer": "true", "run__shard_gradients": "true"},
            {"strategy": {"name": "diloco", "period": 64}, "run": {"shard_gradients": False}},
        ),
    ],
)
def test_a_suggestion_suits_the_config(tune, monkeypatch, changes, expected):
    staged.stage(monkeypatch, on_a_slow_link, bandwidth=26)
    assert suggested(tune(data__batch_size_per_replica=1, **changes)[0])[0][0] == expected


@slow
def test_a_slow_spell_of_the_machine_does_not_become_the_forecast(tune, monkeypatch):
    spell = iter([0.5] * 6)

    def times(config):
        if config.strategy.name == "one_bit_sgd":
            return next(spell, 0.25), 0
        return on_a_slow_link(config)

    staged.stage(monkeypatch, times, bandwidth=26)
    printed, _ = tune(data__batch_size_per_replica=1, model__hidden=[32])
    assert re.search(r'Forecast: 250 ms.*\n.*\n.*"one_bit_sgd"', printed), printed


@slow
def test_a_strategy_that_does_not_fit_is_not_suggested(tune, monkeypatch):
    def times(config):
        if config.strategy.name == "diloco":
            raise staged.EXHAUSTED
        return on_a_slow_link(config)

    staged.stage(monkeypatch, times, bandwidth=26)
    found = suggested(tune(data__batch_size_per_replica=1, model__hidden=[32])[0])
    assert [tables["strategy"]["name"] for tables, _ in found] == ["one_bit_sgd"]


@slow
@pytest.mark.parametrize(
    ("model", "reason"),
    [("Dropping", "the model draws random"), ("Centred", "It changes the loss")],
)
def test_microbatches_that_change_the_result_are_left_alone(tune, monkeypatch, model, reason):
    monkeypatch.setattr(staged, "CONFIG", staged.CONFIG.replace(", hidden = []", ""))
    staged.stage(monkeypatch, lambda config: (2 / config.run.microbatches, 0))
    printed, tables = tune(
        data__name="tests.experiments.own:line",
        model__name=f"{staged.__name__}:{model}",
        run__cpu_devices=1,
        data__batch_size_per_replica=1024,  # Its random halves have nearly the same mean.
        precision__compute="bfloat16",
    )
    assert (tables, reason in printed) == ({}, True), printed


@slow
@pytest.mark.parametrize(
    ("config", "changes", "expected"),
    [
        ("digits", "strategy.period=3", {"run": {"microbatches": 2}}),
        ("digits", "strategy.name=mean batch_growth.up_to=4", {"run": {"microbatches": 2}}),
        (
            "llama_pretrain",
            "model.layers=2 model.width=16 data.context=8 data.batch_size_per_replica=4 "
            "precision.compute=bfloat16 mesh.stage=2 mesh.microbatches=2 run.replicas=1",
            {"run": {"microbatches": 2}},
        ),
        (
            "dlrm_1t",
            "data.columns=2 data.examples=1000 data.batch_size_per_replica=2 tables.rows=512 "
            "tables.width=4 model.bottom=[4] model.top=[4] run.replicas=2",
            {"run": {"microbatches": 2}},
        ),
    ],
    ids=["period", "growth", "pipeline", "tables"],
)
def test_shipped_models(tune, monkeypatch, config, changes, expected):
    staged.stage(monkeypatch, lambda config: (1 if config.run.microbatches == 2 else 2, 0))
    monkeypatch.setattr(settings, "_of_exchange", lambda *_: ())
    flags = [f"--set={x}" for x in (*changes.split(), "run.cpu_devices=2", "run.insight=false")]
    printed, tables = tune(*flags, "--seconds", 1000, config=config)
    assert (tables, "left out" in printed) == (expected, False), printed


@slow
@pytest.mark.parametrize("program", ["tests.experiments.timing.staged", "fnpar"])
def test_under_the_launcher_the_slowest_rank_decides(tmp_path, program):
    (tmp_path / "c.toml").write_text(staged.CONFIG)
    changes = ["data.batch_size_per_replica=16", "run.microbatches=4", "run.cpu_devices=1"]
    rank = [sys.executable, "-m", program, "tune", str(tmp_path / "c.toml")]
    rank += [f"--set={x}" for x in changes] + ["--seconds=30"] * (program == "fnpar")
    done = subprocess.run(
        [sys.executable, "-m", "fnpar", "launch", "-n", "2", "--max-restarts", "0", "--", *rank],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    printed = "".join(re.findall(r"^\[rank 0\] (.*\n)", done.stdout, re.MULTILINE))
    assert ("[rank 1]" in done.stdout, "MB/s" in printed) == (False, True)
    tables = tomllib.loads(printed)
    if program != "fnpar":
        assert tables == {"run": {"microbatches": 16}}
        assert "saves 25%" in printed
        assert "run.microbatches=8 is left out" in printed
