"""A table as a NumPy dictionary in float64, and a step whose row gradients are given."""

import collections

import jax
import numpy as np
import optax

import fnpar
from fnpar import sparse

REPLICAS, BATCH, WIDTH = 8, 512, 3
ROWS = sparse.Table(rows=5003, width=WIDTH, optimizer=sparse.adagrad(0.1))
MEAN = fnpar.strategies.mean(optax.sgd(0.1))


def sgd(row, grad, memory, rate):
    return row - rate * grad


def adagrad(row, grad, memory, rate):
    memory["sum"] = memory.get("sum", 0) + np.mean(grad**2)
    return row - rate * grad / (np.sqrt(memory["sum"]) + 1e-8)


def adam(row, grad, memory, rate):
    if not grad.any():
        return row
    count = memory["count"] = memory.get("count", 0) + 1
    mu = memory["mu"] = 0.9 * memory.get("mu", 0) + 0.1 * grad
    nu = memory["nu"] = 0.999 * memory.get("nu", 0) + 0.001 * grad**2
    return row - rate * mu / (1 - 0.9**count) / (np.sqrt(nu / (1 - 0.999**count)) + 1e-8)


class Dictionary:
    """Starts from a table's rows. Any other key starts from zeros."""

    def __init__(self, table, optimizer):
        ids, rows = table.to_numpy()
        self.rows = dict(zip(ids.tolist(), rows.astype(np.float64), strict=True))
        self.optimizer, self.memory = optimizer, collections.defaultdict(dict)

    def read(self, ids):
        rows = [self.rows.get(i, np.zeros(WIDTH)) for i in np.ravel(ids).tolist()]
        return np.reshape(rows, (*np.shape(ids), WIDTH))

    def update(self, ids, grads, rate):
        totals = collections.defaultdict(float)
        for i, grad in zip(np.ravel(ids).tolist(), grads.reshape(-1, WIDTH), strict=True):
            totals[i] += grad.astype(np.float64)
        for i, total in totals.items():
            self.rows[i] = self.optimizer(self.read(i), total, self.memory[i], rate)

    def require_like(self, table):
        ids, rows = table.to_numpy()
        assert ids.tolist() == sorted(self.rows)
        np.testing.assert_allclose(rows, self.read(ids), atol=2e-6)


def state_of(table, devices=4, *, strategy=MEAN, mesh=None, make=fnpar.TrainState.create, **more):
    mesh = mesh or fnpar.make_mesh(jax.devices()[:devices])
    more = {"mesh": mesh, "replicas": REPLICAS, "tables": {"t": table}} | more
    return make({"w": np.ones(WIDTH, np.float32)}, strategy, **more)


@fnpar.parallelize
def given_step(state, batch):
    """Applies the batch's gradients, and reports the rows that it read."""
    rows = state.tables["t"].lookup(batch["ids"])
    change = [batch[name] for name in ("ids", "grads", "importance") if name in batch]
    dense, weight = {"w": batch["dense"][0]}, batch["weight"][0]
    state = state.apply_gradients(dense, tables={"t": change}, weight=weight)
    return state, {"rows": fnpar.PerReplica(rows)}


def batch_of(ids, random, *, keyed=False):
    """Gradients are positive, so that no sum of them cancels to mere rounding."""
    grads = random.uniform(0.1, 1, (*ids.shape, WIDTH)).astype(np.float32)
    others = {"dense": np.ones_like(grads), "weight": np.ones(len(ids), np.float32)}
    return {"ids": sparse.keys(ids) if keyed else ids, "grads": grads, **others}


def arrays(tree):
    return [np.array(x) for x in jax.tree.leaves(tree)]


def require_equal(tree, before):
    for now, then in zip(arrays(tree), before, strict=True):
        np.testing.assert_array_equal(now, then)
