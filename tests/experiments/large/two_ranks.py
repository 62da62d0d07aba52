"""One rank of the job that test_layouts.py starts: each holds half of every replica."""

import json
import sys
from pathlib import Path

import jax

import fnpar
from fnpar.loop.consistency import check_drift, tree_sha256
from tests.experiments.large import runs

METHOD, STEPS = ("adasum", "lamb"), 5


def evaluate(run, state):
    data = {name: x[:11] for name, x in run.dataset.validation.items()}
    return fnpar.evaluate(run.task.measure, state, data, batch_size_per_replica=2)


def main(folder):
    fnpar.init(cpu_devices=1)
    run = runs.tiny(*METHOD, model=2, replicas=2)
    state = run.train(run.start(), STEPS)
    assert not any(x.is_fully_addressable for x in jax.tree.leaves(state.params))
    check_drift(state.params["tokens"], state.mesh, STEPS)
    with fnpar.Checkpointer(folder / "checkpoints") as checkpoints:
        checkpoints.save(state)
    result = {"sha256": tree_sha256(state.params), "eval": evaluate(run, state)}
    result["over_ideal_share"] = runs.over_ideal_share(state)
    (folder / f"rank{jax.process_index()}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
