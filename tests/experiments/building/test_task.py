import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import fnpar
from fnpar.data import Dataset, describe
from fnpar.experiments.building import Task, load_dataset
from fnpar.experiments.config import find_config, parse_config, read_tables
from tests.replicas import mesh_of

TABLE = np.random.default_rng(1).normal(size=(4, 5))


def test_dropout_follows_the_states_key():
    tables = read_tables(find_config("digits"), ["data.name=tests.experiments.own:line"])
    model = {"name": "tests.experiments.own:Normalized", "rate": 0.5}
    config = parse_config(tables | {"model": model})
    task = Task(config, describe(load_dataset(config.data)))
    variables = task.initialize(jax.random.key(0))

    @jax.jit
    def mask(seed):
        return task._assemble(*variables, jax.random.key(seed)).dropout(np.ones(64))

    np.testing.assert_array_equal(mask(0), mask(0))
    assert (mask(0) != mask(1)).any()


class Lookup(nnx.Module):
    """Each token's outputs are a row of a table."""

    def __init__(self, outputs):
        self.table = nnx.Param(jnp.asarray(TABLE[:, :outputs]))

    def __call__(self, tokens):
        return self.table[...][tokens]


@pytest.mark.parametrize("classes", [4, None])
def test_every_label_that_counts_has_the_same_weight(classes):
    """Over replicas and microbatches, of which some have no such label at all."""
    random = np.random.default_rng(0)
    inputs, labels = random.integers(4, size=(2, 12, 6), dtype=np.int32)
    counts = random.random((12, 6)) < np.array([0, 0, 0, 0, 0, 0, 1, 0.2, 1, 1, 0.5, 0.1])[:, None]
    batch = {"inputs": inputs, "labels": np.where(counts, labels if classes else labels / 2, -100)}
    kind = {"kind": "tokens"} if classes else None
    dataset = Dataset(train=batch, validation=batch, classes=classes, preprocessing=kind)
    tables = {
        "data": {"name": "unused", "batch_size_per_replica": 4},
        "model": {"name": f"{__name__}:Lookup", "outputs": 5 if classes else 1},  # One to spare.
        "optimizer": {"name": "sgd", "learning_rate": 1.0},
        "strategy": {"name": "mean"},
        "run": {"steps": 1, "microbatches": 2, "insight": False},
    }
    task = Task(parse_config(tables), describe(dataset))
    strategy = fnpar.strategies.mean(optax.sgd(1.0))
    state = task.initial_state(task.abstract_state(strategy, mesh_of(1), 3), seed=0)
    scores = task.evaluate(state, batch, 3)
    state, metrics = fnpar.parallelize(task.train_step)(state, batch)

    table, inputs, labels = TABLE[:, : 5 if classes else 1], inputs[counts], labels[counts]
    if classes:
        chances = np.exp(table[inputs]) / np.exp(table[inputs]).sum(1, keepdims=True)
        loss = -np.log(chances[np.arange(len(labels)), labels]).mean()
        slopes = chances - np.eye(5)[labels]
        others = {"accuracy": (chances.argmax(1) == labels).mean(), "perplexity": np.exp(loss)}
    else:
        errors = table[inputs] - labels[:, None] / 2
        loss, slopes, others = np.square(errors).mean(), 2 * errors, {}
    assert scores == pytest.approx({"loss": loss, "examples": 12, **others}, rel=1e-5)
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    expected = table - np.eye(4)[inputs].T @ slopes / len(labels)
    np.testing.assert_allclose(state.params["table"].get_value(), expected, atol=1e-6)
