"""The same command resumes the same run, wherever its files have gone, and no other."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from etils import epath

from fnpar.experiments import descriptions
from tests.checkpoints import emulator
from tests.checkpoints.test_buckets import finished
from tests.experiments.test_training import snapshot, summary

CONFIG = """
data = { name = "table", path = "pets.csv", label = "kind", batch_size_per_replica = 4 }
model = { name = "mlp", hidden = [] }
optimizer = { name = "sgd", learning_rate = 0.1 }
strategy = { name = "mean" }
run = { steps = 2, replicas = 1, insight = false }
"""


def write_pets(path="pets.csv", *, names=("cat", "dog"), rows=40, flipped=()):
    lines = [f"{i},{names[(i % 4 > 1) ^ (i in flipped)]}" for i in range(rows)]
    Path(path).write_text("\n".join(["weight,kind", *lines]))


@pytest.fixture
def train(cli):
    write_pets()
    Path("pets.toml").write_text(CONFIG)

    def run(*arguments, config="pets.toml", refused=None, **settings):
        before = snapshot(".")
        code, _, errors = cli("train", config, "--out", "run", *arguments, **settings)
        assert code == (2 if refused else 0), errors
        if refused:
            assert refused in errors
            assert snapshot(".") == before
        return errors

    return run


def test_a_run_knows_its_data_by_content(train, cli):
    """One test, because each stage needs the one before."""
    train(run__keep_every=2, run__keep_best="loss")
    first = summary("run")
    for row in range(0, 40, 4):  # Some of these are held out.
        write_pets(flipped=[row])
        train(refused="['labels'] no longer match")
    write_pets(flipped=range(40))
    Path("run/data.json").rename("data.json")
    train(refused="other values in ['labels']")
    Path("data.json").rename("run/data.json")

    write_pets("renamed.csv")
    train(data__path=Path("renamed.csv").resolve())
    assert summary("run") == first
    train(data__path="renamed.csv", data__split_seed=1, refused="Pass --new-data")

    write_pets(names=("cat", "eel"))
    train("--new-data", run__steps=4, refused="other class_names")
    write_pets(rows=80)
    train("--new-data", refused="no step on the new data")
    assert "on new data" in train("--new-data", run__steps=4)
    assert "on new data" not in train(run__steps=4)
    assert "keep_every = 2" in Path("run/config.toml").read_text()

    def mean_weight(step):
        assert cli("export", "run", "--step", step)[0] == 0
        exported = json.loads(Path("run/export/data.json").read_text())
        return exported["preprocessing"]["features"][0]["mean"]

    assert [mean_weight(2), mean_weight(4)] == pytest.approx([20, 40], abs=3)
    assert "holds an export" in cli("train", "pets.toml", "--out", "run/export")[2]

    own = Path("run/config.toml")
    own.write_text(own.read_text().replace("learning_rate = 0.1", "learning_rate = 0.5"))
    train(config=own, refused='"learning_rate": 0.1}, now')
    Path("run/summary.json").write_text('{"mine": 1}')
    train(config=own, refused="summary.json is damaged, or is not fnpar's")


@pytest.mark.parametrize("name", ["summary.json", "data.json", "metrics.jsonl", "events.jsonl"])
def test_a_users_file_under_one_of_our_names_is_left_alone(train, name):
    Path("run").mkdir()
    Path("run", name).write_text('{"format": 1, "step": 1}\n')
    train(refused=f"would write over its {name}")


def test_a_users_copy_of_a_config_is_not_rewritten(train):
    Path("run").mkdir()
    resolved = "schedule = { steps = 2 }"
    Path("run/config.toml").write_text(f"format = 1 # Mine.{CONFIG}{resolved}")
    train(config="run/config.toml", run__steps=3, refused="belongs to no run")


@pytest.mark.slow
def test_a_comparison_knows_its_data_by_content_in_a_moved_folder(train, cli):
    command = ["compare", "pets.toml", "--replicas", "1", "--out"]
    code, table, _ = cli(*command, "first")
    shutil.move("first", "moved")
    assert (code, table.replace("first", "moved"), "") == cli(
        *command, "moved", data__path="./pets.csv"
    )
    write_pets(flipped=range(40))
    code, _, errors = cli(*command, "moved")
    assert (code, "on other data" in errors) == (2, True)


@pytest.mark.slow
def test_another_corpus_of_the_same_size_is_refused(cli):
    settings = {"data__name": "tokens", "data__path": "t.npy", "data__context": 8, "run__steps": 1}
    settings |= {"model__layers": 1, "model__width": 8, "model__heads": 1, "run__replicas": 1}
    for seed, expected in [(0, 0), (1, 2)]:
        np.save("t.npy", np.random.default_rng(seed).integers(9, size=4000))
        code, _, errors = cli("train", "text", **settings)
        assert code == expected, errors
    assert "train['inputs']" in errors


@pytest.mark.slow
def test_in_a_bucket(tmp_path):
    with emulator.running() as bucket:
        client = bucket.python("-m", "tests.experiments.in_bucket", tmp_path, home=tmp_path)
        output, code = finished(client)
    assert code == 0, output


def test_each_step_keeps_its_scaling_when_the_run_goes_back(tmp_path):
    def begin(step, mean):
        shapes = dict.fromkeys(["input_shape", "label_shape", "classes", "class_names"])
        record = {"format": 2, "train_examples": 9, "preprocessing": {"mean": mean}}
        descriptions.write(epath.Path(tmp_path), shapes | record, step)

    def means():
        files = (descriptions.at_step(tmp_path, step) for step in (5, 10, 15, 25))
        return [json.loads(file)["preprocessing"]["mean"] for file in files]

    (tmp_path / "data-until-99.json").write_text("[]")
    for step, mean in [(0, 1), (10, 2), (20, 3)]:
        begin(step, mean)
    assert means() == [1, 1, 2, 3]
    begin(5, 3)
    assert means() == [1, 3, 3, 3]
    assert (tmp_path / "data-until-99.json").read_text() == "[]"
