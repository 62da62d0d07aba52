"""One rank of the job that test_processes.py starts, and the run that it shares with that test."""

import sys
from pathlib import Path

import jax
import numpy as np
import optax

import fnpar
from fnpar import sparse

RANDOM = np.random.default_rng(5)
DATA = {
    "row": RANDOM.integers(0, 1001, 512),
    "key": sparse.keys(RANDOM.choice(RANDOM.integers(0, 2**63, 400), 512)),
    "y": RANDOM.normal(size=512).astype(np.float32),
}
TABLES = {
    "row": sparse.Table(rows=1001, width=3, optimizer=sparse.sgd(0.5)),
    "key": sparse.Table(capacity=200, width=3, optimizer=sparse.sgd(0.5), admit_after=2),
}


def errors(params, batch, rows):
    return ((rows["row"] + rows["key"]) @ params - batch["y"]) ** 2


@fnpar.parallelize
def step(state, batch):
    def loss_fn(params, batch, key, rows):
        return errors(params, batch, rows).mean()

    found = fnpar.gradients(loss_fn, state, batch, tables={name: batch[name] for name in TABLES})
    return state.apply_gradients(found.grads, tables=found.tables), {"loss": found.loss}


def measure(state, batch):
    rows = {name: table.lookup(batch[name]) for name, table in state.tables.items()}
    return {"loss": errors(state.params, batch, rows)}


def train(folder, steps, devices):
    strategy, mesh = fnpar.strategies.adasum(optax.sgd(0.1)), fnpar.make_mesh(devices)
    start = np.ones(3, np.float32)
    state = fnpar.TrainState.create(start, strategy, mesh=mesh, replicas=4, tables=TABLES)
    options = {"steps": steps, "batch_size_per_replica": 64, "directory": folder, "progress": False}
    return fnpar.fit(step, state, DATA, **options)


def results(state):
    keys, rows = state.tables["key"].to_numpy()
    loss = fnpar.evaluate(measure, state, DATA)["loss"]
    return {
        "keys": keys,
        "rows": rows,
        "all": state.tables["row"].lookup(range(1001)),
        "loss": loss,
    }


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    fnpar.init()
    folder = Path(sys.argv[1])
    state = train(folder / "run", 5, jax.devices())
    np.savez(folder / f"rank{jax.process_index()}.npz", **results(state))
    try:
        step(state, jax.tree.map(lambda x: x[:256], DATA) | {"row": np.arange(256) + 746})
    except sparse.OutOfRange as error:
        print(error)
