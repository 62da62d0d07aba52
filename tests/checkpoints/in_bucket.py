"""A client of the emulator: trains, resumes what a kill would have left, and tries the rest."""

import json
import os
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from etils.epath import gpath

import fnpar
from fnpar.checkpoints import absolute
from fnpar.cli.main import main
from tests.checkpoints.support import filled, flip, state_at, template, usual
from tests.replicas import assert_same_bits
from tests.sparse.reference import state_of

RUN, KILLED = "gs://pods/run", "gs://pods/killed"
SETTINGS = ["model.hidden=[]", "run.steps=4", "run.checkpoint_every=2", "run.keep_last=1"]
SETTINGS += ["run.replicas=2", "run.cpu_devices=2", "run.insight=false", "strategy.name=mean"]
TRAIN = ["train", "digits", *(f"--set={setting}" for setting in SETTINGS)]


def the_commands(here):
    assert main([*TRAIN, "--out", RUN]) == main([*TRAIN, "--out", KILLED]) == 0
    whole, resumed = (
        json.loads((absolute(x) / "summary.json").read_bytes()) for x in (RUN, KILLED)
    )
    assert whole["params_sha256"] == resumed["params_sha256"]
    lines = (absolute(KILLED) / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4]

    np.save(here / "x.npy", np.random.default_rng(0).integers(0, 16, (3, 8, 8)))
    predictions = []
    for source, out in [
        (KILLED, "gs://pods/model"),
        ("gs://pods/model",) * 2,
        (RUN, here / "model"),
    ]:
        assert main(["export", source, "--out", str(out)]) == 0
        assert main(["predict", str(out), str(here / "x.npy"), "--out", str(here / "y.npy")]) == 0
        predictions.append(np.load(here / "y.npy").tolist())
    assert predictions[0] == predictions[1] == predictions[2]
    assert main(["export", RUN, "--out", f"{RUN}/checkpoints/9"]) == 2
    assert main(["export", KILLED, "--out", RUN]) == 2


def a_reader_and_a_writer():
    folder = "gs://pods/live"
    reader = fnpar.Checkpointer(folder)
    assert reader.steps() == []
    with fnpar.Checkpointer(folder) as writer:
        for step in (1, 2):
            writer.save(state_at(step))
            writer.wait()
            assert_same_bits(reader.restore_params(usual().params), state_at(step).params)
    flip(absolute(folder) / "2" / "state" / "_METADATA")
    with pytest.warns(RuntimeWarning, match="kept as damaged-2"):
        assert_same_bits(reader.restore(usual()), state_at(1))
    assert_same_bits(fnpar.warm_start(state_at(0), folder).params, state_at(1).params)
    with pytest.raises(OSError, match="Cannot save checkpoints in gs://absent/run"):
        fnpar.Checkpointer("gs://absent/run").check()


def frozen_weights():
    shapes = template(extras={"base": np.ones(10_000, np.float32)})
    frozen = filled(shapes, 0).extras
    with fnpar.Checkpointer("gs://pods/frozen", keep_last=1) as checkpoints:
        for step in (1, 2):
            checkpoints.save(state := filled(shapes, step).replace(extras=frozen))
        assert_same_bits(checkpoints.restore(shapes), state)


def padded_slices():
    strategy = fnpar.strategies.mean(optax.sgd(0.1, 0.9), shard_optimizer=True)
    mesh = fnpar.make_mesh(jax.devices()[:2])
    state = fnpar.TrainState.create(np.ones(5, np.float32), strategy, mesh=mesh)
    assert jax.tree.leaves(state.strategy_state)[0].shape == (6,)
    with fnpar.Checkpointer("gs://pods/padded") as checkpoints:
        checkpoints.save(state)
        assert_same_bits(checkpoints.restore(state), state)


def a_sparse_table():
    table = fnpar.sparse.Table(rows=50, width=2, optimizer=fnpar.sparse.adagrad(1))
    with fnpar.Checkpointer("gs://pods/table") as checkpoints:
        checkpoints.save(state := state_of(table, 2, seed=1))
        assert_same_bits(checkpoints.restore(state_of(table, 2)).tables, state.tables)


if __name__ == "__main__":
    assert os.environ["STORAGE_EMULATOR_HOST"].startswith("http://127.0.0.1:")
    del gpath._PREFIX_TO_BACKEND["gs"]  # So nothing goes by etils' cache, or by TensorFlow.
    the_commands(Path(sys.argv[1]))
    a_reader_and_a_writer()
    frozen_weights()
    padded_slices()
    a_sparse_table()
