"""Sparse tables from a config, through every command."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import fnpar
from fnpar.data import describe
from fnpar.experiments import descriptions
from fnpar.experiments.building import Task, build_strategy, load_dataset
from fnpar.experiments.building.embeddings import Embeddings
from fnpar.experiments.config import Tables, load_config
from tests.experiments.test_planning import sizes_in
from tests.loop import toy
from tests.loop.test_evaluation import by_pairs
from tests.replicas import mesh_of
from tests.reporting.support import parse, rows, section

CONFIG = """
model = {name="dlrm", bottom=[8], top=[]}
tables = {rows={user=64, tags=32}, width=4, init=0.5, optimizer={name="adam", learning_rate=0.1}}
optimizer = {name="sgd", learning_rate=0.5}
schedule = {steps=40, decay="linear"}
strategy = {name="mean"}
run = {steps=30, replicas=2, insight=false, keep_best="auc", eval_every=15}
[data]
name = "table"
path = "train.csv"
validation_path = "held.csv"
label = "y"
ids = ["user"]
bags = ["tags"]
batch_size_per_replica = 16
"""


@pytest.fixture(autouse=True)
def labels(cli):
    """Writes the files. Odd users click, and the held-out file has users that are new."""
    random = np.random.default_rng(0)
    for name, count, users in (("train", 200, 12), ("held", 45, 14)):
        ids = random.integers(users, size=count)
        labels = np.where(random.random(count) < 0.1, -100, ids % 2)
        tags = ("|".join(map(str, random.integers(9, size=size))) for size in ids % 3)
        lines = map("{},{},{},{}\n".format, ids, tags, random.integers(5, size=count), labels)
        Path(f"{name}.csv").write_text("".join(["user,tags,price,y\n", *lines]))
    Path("a.toml").write_text(CONFIG)
    return labels


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"tables__shared": "true", "run__microbatches": 2}, marks=pytest.mark.slow),
        pytest.param({"data__ids_as": "rows", "strategy__name": "adasum"}, marks=pytest.mark.slow),
        pytest.param({"data__ids_as": "rows", "tables__dense": "true"}, marks=pytest.mark.slow),
    ],
)
def test_an_export_predicts_as_the_run_evaluates(cli, labels, settings):
    code, _, errors = cli("train", "a.toml", run__cpu_devices=2, **settings)
    assert code == 0, errors
    assert "held out, ids and values of shape [1], 2 classes" in errors
    assert 'Different ids: "user" 12, "tags" 9.' in errors
    assert ("kernel:" in errors) == ("adasum" in errors)
    start = toy.records(Path("runs/a"), "events.jsonl")[0]
    assert start["bytes_per_step"] == summary("runs/a")["bytes_per_step"] > 0
    assert cli("export", "runs/a")[0] == 0
    assert not settings or cli("export", "runs/a/export")[0] == 0
    assert cli("predict", "runs/a/export", "held.csv", "--out", "p.npy")[0] == 0
    scores = json.loads(Path("runs/a/export/manifest.json").read_text())["source"]["eval"]
    chances, labels = np.load("p.npy")[labels >= 0], labels[labels >= 0]
    assert scores["auc"] == max(x["eval"]["auc"] for x in toy.records(Path("runs/a"))[14::15]) > 0.8
    assert scores["auc"] == pytest.approx(by_pairs(chances[:, 1], labels, np.ones(len(labels))))
    losses = -np.log(chances[np.arange(len(labels)), labels])
    assert scores["loss"] == pytest.approx(losses.mean(), rel=1e-4)
    weights = load_file("runs/a/export/weights.safetensors").values()
    assert sum(x.size for x in weights if x.shape[1:] == (4,) and len(x) > 8) == (64 + 32) * 4

    Path("new.csv").write_text("user,tags,price\n64,,1\n9007199254740993,,1\n,,1\n")
    code, output, errors = cli("predict", "runs/a/export", "new.csv")
    if "data__ids_as" in settings:
        assert (code, "is no row number" in errors) == (2, True)
        Path("new.csv").write_text("user,tags,price\n63,31,1\n63,1|32,1\n")
        code, _, errors = cli("predict", "runs/a/export", "new.csv")
        assert (code, "32 for 'tags', but that table has 32 rows" in errors) == (2, True)
        return
    assert len(set(output.splitlines()[1:])) == 1  # An unknown key is no id.
    assert cli("report", "runs/a")[0] == 0
    found = rows(section(parse(Path("report.html").read_text("utf-8")), "sparse-tables"))
    # Both columns have the ids 0 to 8, which must not share rows.
    wanted = {"shared": ("21", "0")} if settings else {"user": ("12", "0"), "tags": ("9", "0")}
    assert {x["Table"]: (x["Admissions"], x["Evictions"]) for x in found} == wanted


@pytest.mark.slow
def test_with_sgd_sparse_and_dense_embeddings_take_the_same_steps():
    def start(*overrides):
        common = ["data.ids_as=rows", "tables.optimizer.name=sgd", "run.microbatches=2"]
        config = load_config("a.toml", [*common, "tables.optimizer.learning_rate=0.5", *overrides])
        task = Task(config, describe(load_dataset(config.data)))
        state = task.initial_state(task.abstract_state(build_strategy(config), mesh_of(2), 4), 0)
        return task, state, load_dataset(config.data).train

    (task, state, train), (dense_task, dense, _) = start(), start("tables.dense=true")
    first = [state.tables[name].to_numpy()[1] for name in ("tags", "user")]
    leaves = jax.tree.leaves((first, state.params))
    dense = dense.replace(params=jax.tree.unflatten(jax.tree.structure(dense.params), leaves))
    options = {"data": dict(train), "batch_size_per_replica": 8, "steps": 5}
    dense = fnpar.fit(fnpar.parallelize(dense_task.train_step), dense, **options)
    state = fnpar.fit(fnpar.parallelize(task.train_step), state, **options)
    last = [state.tables[name].to_numpy()[1] for name in ("tags", "user")]
    assert abs(last[1] - first[1]).max() > 0.01
    for ours, theirs in zip(
        *map(jax.tree.leaves, [(last, state.params), dense.params]), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.slow
def test_a_run_resumes_on_two_processes_and_a_comparison_goes_by_auc(cli):
    code, output, _ = cli("compare", "a.toml", "--replicas", 2)
    whole = summary("runs/a-compare/mean/replicas2-rate0.5-seed0")["eval"]
    assert (code, f"{whole['auc']:.4f}" in output, "Validation AUC" in output) == (0, True, True)
    assert cli("report", "runs/a-compare")[0] == 0
    page = parse(Path("report.html").read_text("utf-8"))
    assert f"{whole['auc']:.4g}" in rows(section(page, "auc-by-replica-count"))[0]["2 replicas"]
    assert cli("train", "a.toml", run__steps=15)[0] == 0
    own = [sys.executable, "-m", "fnpar"]
    launch = [*own, "launch", "-n", "2", "--max-restarts", "0", "--", *own, "train", "a.toml"]
    done = subprocess.run(launch, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert summary("runs/a")["processes"] == 2
    assert summary("runs/a")["eval"] == pytest.approx(whole, rel=1e-4)


@pytest.mark.slow
def test_new_data_may_have_new_ids_and_longer_bags_with_a_period_in_bfloat16(cli):
    settings = {"strategy__name": "adasum", "strategy__period": 4, "precision__compute": "bfloat16"}
    settings |= {"mesh__fsdp": 2, "run__cpu_devices": 4, "run__steps": 3}
    assert cli("train", "a.toml", **settings)[0] == 0
    evaluation = summary("runs/a")["eval"]
    with open("train.csv", "a") as file:
        file.write("ann,1|2|3|4|5,2,1\n")
    code, _, errors = cli("train", "a.toml", "--new-data", **settings | {"run__steps": 5})
    assert code == 0, errors
    assert cli("export", "runs/a", "--step", 3)[0] == 0
    assert cli("predict", "runs/a/export", "held.csv", "--out", "p.npy")[0] == 0
    labels = np.loadtxt("held.csv", int, delimiter=",", skiprows=1, usecols=3)
    chances = np.load("p.npy")[labels >= 0, labels[labels >= 0]]
    assert evaluation["loss"] == pytest.approx(-np.log(chances).mean(), rel=2e-3)


def test_new_data_whose_ids_have_lost_their_zeros_is_refused():
    def described(*ids):
        Path("z.csv").write_text("user,y\n" + "".join(f"{x},a\n{x},b\n" for x in ids))
        return describe(
            fnpar.data.table(path="z.csv", label="y", ids=["user"], validation_path="z.csv")
        )

    descriptions.write(Path(), described("007", "120"), 0)
    for ids in (["008", "120"], ["120", "1000", "ann"], ["ann"]):
        descriptions.require_same_meaning(Path(), described(*ids))
    for ids in (["7", "120"], ["7.0", "120.0"], ["07", "12"]):
        with pytest.raises(fnpar.UsageError, match='"user" up to 3 digits'):
            descriptions.require_same_meaning(Path(), described(*ids))


def test_without_ids_a_models_embedding_width_is_its_own():
    assert Embeddings(None, jax.ShapeDtypeStruct((2, 3), "int32")).supplied == {"input_shape": (3,)}


def test_the_salts_that_checkpoints_rely_on_stay():
    inputs = {"ids": {"user": np.array([[0, 0], [1, 7], [-1, -1]]).astype(np.uint32)}}
    embeddings = Embeddings(Tables(rows=8, width=1, shared=True), inputs)
    bags, salt = embeddings.ids(inputs)["shared"]["user"], 0xAFDF5C9A7BD48D63
    assert bags.ids.to_numpy().view(np.uint64)[:2, 0].tolist() == [salt, salt ^ (2**32 + 7)]
    assert bags.weights.tolist() == [[1], [1], [0]]


def test_a_trillion_parameters_are_planned_from_shapes(cli):
    rows = 4 * 10**9
    code, output, _ = cli("plan", "dlrm_1t", "--devices", 1024, data__columns=2, tables__rows=rows)
    assert code == 0
    assert re.search(r"in sparse tables +1,024,000,000,000\n", output)
    sizes = sizes_in(output)
    assert 1 < sizes["sparse tables"] / (4 * 1024 * 10**9) < 1.05
    assert sizes["State per device"] == pytest.approx(sizes["sparse tables"] / 1024, rel=0.01)
    assert sizes["Sent per step and device"] > 1.99 * sizes["parameters"] + 2 * 2 * 256 * 128 * 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tables__rows": "{user=5}"}, 'tables.rows lacks ["tags"]'),
        ({"tables__rows__usr": 5}, "did you mean user?"),
        ({"tables__rows": 0}, "tables.rows is 0, but must be greater"),
        ({"tables__dense": "true"}, 'set data.ids_as = "rows"'),
        ({"tables__shared": "true", "data__ids_as": "rows"}, "shared is true, which needs keys"),
        ({"tables__admit_after": 3, "data__ids_as": "rows"}, "admit_after is for keys"),
        ({"tables__half_life": 9, "data__ids_as": "rows"}, "half_life is for keys"),
        ({"tables__optimizer__name": "adamw"}, "did you mean adam?"),
        ({"tables__optimizer__b3": 1}, "There is no key tables.optimizer.b3"),
        ({"tables__rows": 9, "data__ids_as": "rows"}, "for 'user', but that table has 9 rows"),
        (
            {"data__ids": "[]", "data__bags": "[]", "data__ignore": '["tags"]'},
            "the data has no ids",
        ),
        ({"model__name": "mlp"}, "takes one array"),
    ],
)
def test_mistakes(cli, settings, message):
    code, _, errors = cli("train", "a.toml", **settings)
    assert (code, message in errors) == (2, True), errors


def test_ids_need_tables_and_auc_needs_two_classes(cli):
    Path("a.toml").write_text(re.sub("tables = .*", "", CONFIG))
    assert "needs a [tables] section" in cli("train", "a.toml")[2]
    errors = cli("train", "digits", model__hidden="[]", early_stopping__metric="auc")[2]
    assert 'early_stopping.metric is "auc", which needs two classes' in errors
