"""Llama in a pipeline, from a config."""

import json
import sys

import jax
import numpy as np
import pytest

import fnpar
from fnpar.experiments.config import find_config, load_config, read_tables
from fnpar.experiments.planning import plan
from tests.experiments.large import runs
from tests.sweeps import slow

TINY = [
    *('model.name="llama"', "model.layers=4", "model.width=32", "model.heads=2", "data.context=8"),
    "data.batch_size_per_replica=8",
]


def tiny(strategy, mesh, data=1, **sections):
    tables = read_tables(find_config("text"), TINY)
    tables["model"] = {key: tables["model"][key] for key in ("name", "layers", "width", "heads")}
    tables["model"]["remat"] = "repeats" in mesh
    tables |= {"strategy": {"name": strategy}, "optimizer": runs.OPTIMIZERS["sgd"], "schedule": {}}
    tables |= {"mesh": mesh, "run": {"replicas": 2, "steps": 2}, **sections}
    span = np.prod([mesh.get(name, 1) for name in ("stage", "fsdp", "model")])
    return runs.Run(tables, data * int(span))


def moves(run, steps=2):
    state = run.start()
    before = runs.on_host(state.params)
    state = run.train(state, steps)
    return state, [new - old for new, old in zip(runs.on_host(state.params), before, strict=True)]


@pytest.mark.parametrize(
    ("strategy", "mesh", "data", "sections"),
    slow(
        ("adasum", {"stage": 2, "fsdp": 2, "model": 2, "repeats": 2}, 1, {}),
        ("mean", {"stage": 2, "fsdp": 2, "model": 2}, 1, {}),
        ("adasum", {"stage": 2, "fsdp": 2}, 2, {"lora": {"rank": 2}}),
        ("adasum", {"stage": 4}, 2, {}),
    ),
    ids=str,
)
def test_stages_train_evaluate_and_restore_as_one_device(strategy, mesh, data, sections, tmp_path):
    run, plain = tiny(strategy, mesh, data, **sections), tiny(strategy, {}, **sections)
    (state, moved), (wanted, wanted_moves) = moves(run), moves(plain)
    largest = max(abs(x).max() for x in wanted_moves)
    for ours, theirs in zip(moved, wanted_moves, strict=True):
        assert abs(ours - theirs).max() < max(2e-3 * abs(theirs).max(), 1e-5 * largest)
    for leaf in jax.tree.leaves([x["blocks"] for x in (state.params, state.extras) if x]):
        assert len(leaf.addressable_data(0)) == 4 // mesh["stage"]
    held = {name: x[:11] for name, x in run.dataset.validation.items()}
    scores = plain.task.evaluate(wanted, held, 3)
    assert run.task.evaluate(state, held, 3) == pytest.approx(scores, rel=1e-4)
    with fnpar.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(state)
        restored = checkpoints.restore(plain.shapes)
    assert runs.difference(runs.on_host(restored.params), runs.on_host(state.params)) == 0


@pytest.mark.slow
def test_llama_on_three_axes_has_the_gradient_of_one_device():
    def gradient(mesh):
        run = tiny("mean", mesh)
        draw = np.random.default_rng(0).normal
        params = jax.tree.map(lambda x: draw(size=x.shape).astype("f4") / 4, run.task.shapes[0])
        batch = {name: x[:8] for name, x in run.dataset.train.items()}
        places = jax.tree.map(lambda x: x.sharding, run.shapes.params)

        def loss(params):
            logits = run.task.forward(params, run.task.shapes[1], batch["inputs"])
            return run.task.scoring.measure(logits, batch["labels"])["loss"][0].mean()

        with jax.set_mesh(run.shapes.mesh):
            return runs.on_host(jax.jit(jax.grad(loss))(jax.device_put(params, places)))

    staged = gradient({"stage": 2, "fsdp": 2, "model": 2, "repeats": 2})
    assert runs.difference(staged, gradient({})) < 1e-4


def planned(*overrides, devices=256):
    return plan(
        load_config("llama_7b", [f'data.path="{__file__}"', "data.context=8", *overrides]), devices
    )


def test_a_plan_gives_the_idle_share():
    rows, _ = planned("mesh.stage=4", "mesh.fsdp=2", "mesh.repeats=4", 'strategy.name="mean"')
    assert rows["Mesh"] == "data 8 x stage 4 x fsdp 2 x model 4"
    assert rows["Pipeline"] == "4 stages, 8 microbatches, circular with 4 repeats; idle share 9%"
    assert rows["State per device"].startswith("2.3 GiB")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["mesh.stage=2", "mesh.repeats=3"], "32 layers do not split into stages x repeats"),
        (["mesh.stage=2", "mesh.microbatches=3"], "16 examples .* mesh.microbatches = 3"),
    ],
)
def test_stages_that_do_not_fit_are_refused(overrides, message):
    with pytest.raises(fnpar.UsageError, match=message):
        planned(*overrides)


def test_a_model_without_stages_is_refused():
    with pytest.raises(fnpar.UsageError, match='no parameter annotated with the axis "stage"'):
        plan(load_config("digits", ["mesh.stage=2"]), 2)


@pytest.mark.slow
def test_each_process_holds_a_stage_and_the_run_resumes_and_exports_without_them(tmp_path):
    def train(out, steps, *overrides):
        return [
            "train",
            str(config),
            "--out",
            str(tmp_path / out),
            f"--set=run.steps={steps}",
            *overrides,
        ]

    config = tmp_path / "config.toml"
    config.write_text(tiny("adasum", {}).config.to_toml())
    launch = ["launch", "-n", "2", "--max-restarts", "0", "--", sys.executable, "-m", "fnpar"]
    staged = train("staged", 2, "--set=mesh.stage=2", "--set=mesh.repeats=2")
    assert "idle share 6%" in runs.command(*launch, *staged)
    runs.command("export", str(tmp_path / "staged"))
    runs.command(*train("staged", 3))
    runs.command(*train("plain", 3))
    ours, plain = (
        json.loads((tmp_path / x / "summary.json").read_text()) for x in ("staged", "plain")
    )
    assert ours["eval"] == pytest.approx(plain["eval"], rel=1e-4)
