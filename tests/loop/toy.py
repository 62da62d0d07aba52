"""A linear regression whose step also reports which examples it saw."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

import fnpar

EXAMPLES, RATE, MOMENTUM = 50, 0.05, 0.9
_random = np.random.default_rng(0)
DATA = {
    "x": _random.normal(size=(EXAMPLES, 3)).astype(np.float32),
    "y": _random.normal(size=EXAMPLES).astype(np.float32),
    "id": np.arange(EXAMPLES, dtype=np.int32),
}
ITEMS = [{name: x[i] for name, x in DATA.items()} for i in range(EXAMPLES)]
MEAN = fnpar.strategies.mean(optax.sgd(RATE, momentum=MOMENTUM))
LOCAL = fnpar.strategies.local_sgd(optax.sgd(RATE), 4)
ADASUM = fnpar.strategies.adasum(optax.sgd(RATE, momentum=MOMENTUM))


class Batches:
    """`DATA`'s rows `ids` in batches, again and again, with no state to save."""

    def __init__(self, size=8, ids=range(EXAMPLES)):
        self.size, self.ids = size, np.array(ids, int)

    def __iter__(self):
        for start in range(0, len(self.ids), self.size):
            yield {name: x[self.ids[start : start + self.size]] for name, x in DATA.items()}


def mesh_of(devices):
    return Mesh(np.array(jax.devices()[:devices]), ("data",))


def new_state(strategy=MEAN, *, devices=2, replicas=4, seed=0):
    """A copy, since creating one compiles."""
    state = _first_state(strategy, devices, replicas, seed)
    return jax.tree.map(lambda x: jax.device_put(np.array(x), x.sharding), state)


@functools.cache
def _first_state(strategy, devices, replicas, seed):
    params = {"w": np.ones(3, np.float32)}
    return fnpar.TrainState.create(
        params, strategy, mesh=mesh_of(devices), replicas=replicas, seed=seed
    )


def squared_errors(params, batch):
    return jnp.square(batch["x"] @ params["w"] - batch["y"])


def replica_step(state, batch):
    loss, grads = jax.value_and_grad(lambda p: squared_errors(p, batch).mean())(state.params)
    return state.apply_gradients(grads), {"loss": loss, "ids": fnpar.PerReplica(batch["id"])}


step = fnpar.parallelize(replica_step)


def measure(state, batch):
    return {"loss": squared_errors(state.params, batch)}


def fit(state=None, *, step=step, data=DATA, **options):
    options = {"batch_size_per_replica": 2, "progress": False} | options
    return fnpar.fit(step, new_state() if state is None else state, data, **options)


def records(folder, name="metrics.jsonl"):
    """The lines of a log, read as strictly as JSON is defined."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    text = (folder / name).read_text()
    assert text.endswith("\n")
    return [json.loads(line, parse_constant=refuse) for line in text.splitlines()]


def ids_seen(folder):
    return np.concatenate([np.ravel(record["ids"]) for record in records(folder)])


def saved_steps(folder):
    return sorted(int(x.name) for x in (folder / "checkpoints").iterdir() if x.name.isdigit())


def at_step(number, action):
    return lambda report: action() if report.step == number else None


def logged(folder):
    return [{k: v for k, v in r.items() if k != "seconds"} for r in records(folder)]
