import json
from pathlib import Path

import pytest

from fnpar.experiments.comparing import standings, sweep
from fnpar.experiments.config import find_config, parse_config, read_tables
from fnpar.experiments.training import Experiment

SMALL = {"model__hidden": "[]", "run__steps": 4, "run__replicas": 4, "run__cpu_devices": 2}


def read(path):
    return json.loads(Path(path).read_text())


def trials(*overrides):
    return sweep.trials(parse_config(read_tables(find_config("digits"), overrides)))


def test_a_comparison_resumes_grows_and_equals_single_runs(cli, monkeypatch):
    command = ["compare", "digits", "--out", "c", "--strategies", "adasum", "--replicas", "1,4"]
    train, trained = Experiment.train, []

    def interrupted(self, folder, **options):
        trained.append(folder.path.name)
        if len(trained) == 2:
            raise KeyboardInterrupt
        return train(self, folder, **options)

    monkeypatch.setattr(Experiment, "train", interrupted)
    assert cli(*command, **SMALL)[0] == 130
    assert [run["status"] for run in read("c/compare.json")["runs"]] == ["finished", "pending"]
    code, table, errors = cli(*command, **SMALL)
    assert code == 0
    assert "1,437 examples to train on and 360 held out" in errors
    assert "Runs to train: 1 of 2" in errors
    assert trained == ["replicas1-rate0.02-seed0", *["replicas4-rate0.02-seed0"] * 2]
    for run in read("c/compare.json")["runs"]:
        last = Path("c", run["folder"], "metrics.jsonl").read_text().splitlines()[-1]
        assert json.loads(last)["examples"] == 4 * 4 * 16
        assert f"{100 * run['eval']['accuracy']:.2f}" in table

    # The second seed takes over the first one's compiled step, and nothing else of it.
    assert cli(*command[:-1], "4", "--seeds", "2,1", **SMALL)[0] == 0
    assert cli("train", "digits", "--out", "single", run__seed=1, **SMALL)[0] == 0
    assert read("single/summary.json") == read("c/adasum/replicas4-rate0.02-seed1/summary.json")
    assert len(read("c/compare.json")["runs"]) == 4

    del trained[:]
    Path("c/compare.json").write_text("{")
    assert "compare.json is damaged" in cli(*command, **SMALL)[2]
    Path("c/compare.json").unlink()
    assert cli(*command, **SMALL)[:2] == (0, table)
    assert not trained

    before = Path("c/compare.json").read_bytes()
    for change, complaint in [
        ({"run__steps": 8}, "run.steps was 4, now 8"),
        ({"optimizer__momentum": 0.5}, "momentum was 0.9, now 0.5"),
        ({"strategy__period": 2}, "period was unset, now 2"),
    ]:
        code, _, errors = cli(*command, **SMALL | change)
        assert (code, complaint in errors) == (2, True), errors
    stored = Path("c/adasum/replicas4-rate0.02-seed0/data.json")
    stored.write_text(json.dumps(read(stored) | {"train_examples": 1000}))
    assert "holds a run on other data: train_examples" in cli(*command, **SMALL)[2]
    stored.write_text('{"format": 99}')
    assert "upgrade fnpar" in cli(*command, **SMALL)[2]
    assert Path("c/compare.json").read_bytes() == before
    assert "holds a single run" in cli("compare", "digits", "--out", "single")[2]
    Path("c/compare.json").write_text('{"format": 2}')
    assert "upgrade fnpar" in cli(*command, **SMALL)[2]


def test_a_run_that_diverges_is_a_result(cli):
    command = ["compare", "digits", "--strategies", "mean", "--replicas", "2"]
    settings = SMALL | {"run__max_skipped": 2, "model__hidden": "[4]"}
    code, table, _ = cli(*command, "--learning-rates", "1e30", **settings)
    assert (code, "diverged" in table) == (0, True)
    assert cli(*command, "--learning-rates", "1e30", **settings) == (0, table, "")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--strategies", "adasum,meen"], "did you mean mean?"),
        (["--strategies", "mean,bmuf"], "needs strategy.period"),
        (["--strategies", "mean,mean"], "label ="),
        (["--learning-rates", "0.1;0.2"], "commas between"),
        (["--learning-rates", "-1"], "compare.learning_rates is -1.0"),
        (["--replicas", "4096", "--set", "run.steps=3"], "less than one batch"),
        (["--set", "compare.seed=[1]"], "did you mean"),
        (["--set", "compare.strategies=[{period=2}]"], "needs compare.strategies.name"),
    ],
)
def test_mistakes_are_found_before_anything_trains(cli, arguments, complaint):
    code, _, errors = cli("compare", "digits", *arguments)
    assert (code, complaint in errors) == (2, True), errors
    assert not Path("runs").exists()


def test_lengths_in_steps_are_scaled_to_the_same_examples():
    contender = '{name="adasum", period=8, batch_size_per_replica=2, replicas=[4], label="../a"}'
    found = trials("run.steps=64", "run.eval_every=16", f'compare.strategies=["mean", {contender}]')
    assert [(t.folder, t.config.run.steps, t.config.run.eval_every) for t in found] == [
        ("mean/replicas1-rate0.02-seed0", 512, 128),
        ("mean/replicas8-rate0.02-seed0", 64, 16),
        ("a/replicas4-rate0.02-seed0", 1024, 256),
    ]
    assert found[-1].config.strategy.arguments == {"period": 8}


def test_the_default_counts_start_at_the_fewest_that_the_job_can_run():
    config = parse_config(read_tables(find_config("digits"), ["compare.strategies=['mean']"]))
    assert [t.config.run.replicas for t in sweep.trials(config, fewest=2)] == [2, 8]


def test_the_table_marks_the_best_rate_and_never_averages_survivors():
    losses = {0.1: (2.0, 4.0), 0.2: (1.0, 2.0), 0.4: (0.1, None)}
    runs = [
        {"strategy": "a|b", "replicas": 8, "learning_rate": rate, "seed": seed}
        | {"eval": loss and {"loss": loss}}
        for rate, seeds in losses.items()
        for seed, loss in enumerate(seeds)
    ]
    assert standings.table(runs).splitlines()[2:5] == [
        r"| a\|b     | 0.1  | 3.000 ±1.414    |",
        r"| a\|b     | 0.2  | 1.500 ±0.7071 * |",
        r"| a\|b     | 0.4  | 1 of 2 diverged |",
    ]
