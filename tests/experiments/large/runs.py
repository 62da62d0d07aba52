"""The shipped transformer configs on any layout, for the tests and benchmarks/large_models.py."""

import dataclasses
import math
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

import fnpar
from fnpar.data import describe
from fnpar.experiments.building import Task, build_strategy, load_dataset, meshes, resolve
from fnpar.experiments.config import find_config, parse_config, read_tables
from tests import hlo

OPTIMIZERS = {
    "sgd": {"name": "sgd", "learning_rate": 0.03, "momentum": 0.9},
    "lamb": {"name": "lamb", "learning_rate": 0.01, "clip_norm": 0.5},
}


class Run:
    """A config's objects for `devices` devices. Nothing is computed until `start`."""

    def __init__(self, tables, devices, *, planned=False):
        config = parse_config(tables)
        self.dataset = load_dataset(config.data)
        self.task = Task(config, describe(self.dataset))
        self.config = config = resolve(config, devices=devices, epoch_size=1)
        sizes = meshes.axis_sizes(config, devices)
        mesh = jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes))
        if not planned:
            mesh = Mesh(np.reshape(jax.devices()[:devices], mesh.axis_sizes), mesh.axis_names)
        self.shapes = self.task.abstract_state(build_strategy(config), mesh, config.run.replicas)
        self.step = fnpar.parallelize(self.task.train_step)
        self.batch_size = config.run.replicas * config.data.batch_size_per_replica

    def start(self):
        return self.task.initial_state(self.shapes, seed=0)

    def batch(self, step):
        """Read as `fit` does: only this process's rows."""
        mesh, data = self.shapes.mesh, self.dataset.train
        rows = np.random.default_rng(step).integers(len(data["inputs"]), size=self.batch_size)
        rows = rows[fnpar.local_rows(self.batch_size, mesh)]
        return fnpar.global_batch({name: x[rows] for name, x in data.items()}, mesh)

    def train(self, state, stop=20):
        for step in range(int(state.step), stop):
            state, _ = self.step(state, self.batch(step))
        return state

    def trace(self):
        shape = (self.batch_size, *self.dataset.input_shape)
        batch = dict.fromkeys(("inputs", "labels"), jax.ShapeDtypeStruct(shape, np.uint8))
        return self.step.trace(self.shapes, batch)


def tiny(strategy, optimizer, data=1, fsdp=1, model=1, *, replicas=8, width=64):
    sizes = ["model.layers=1", f"model.width={width}", "data.context=16"]
    tables = read_tables(find_config("text"), sizes)
    tables |= {
        "strategy": {"name": strategy},
        "optimizer": OPTIMIZERS[optimizer],
        "schedule": {},
        "mesh": {"fsdp": fsdp, "model": model},
        "run": {"replicas": replicas, "steps": 20},
    }
    return Run(tables, data * fsdp * model)


def seven_billion(*overrides, planned=False):
    return Run(read_tables(find_config("transformer_7b"), overrides), 256, planned=planned)


def command(*words):
    """What `fnpar` prints for these arguments, in a process of its own."""
    options = {"cwd": Path(__file__).parents[3], "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-m", "fnpar", *words], timeout=400, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def on_host(tree):
    """The leaves as NumPy arrays, on every process."""
    leaves = jax.tree.leaves(tree)
    whole = jax.NamedSharding(leaves[0].sharding.mesh, jax.P())
    return jax.device_get(jax.jit(lambda leaves: leaves, out_shardings=whole)(leaves))


def difference(leaves, expected):
    """The largest difference in any leaf, relative to that leaf's largest value."""
    return max(
        float(abs(x - y).max() / abs(y).max()) for x, y in zip(leaves, expected, strict=True)
    )


def over_ideal_share(state):
    """A device's bytes of state over its share, if every leaf were split evenly in a replica."""
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state))
    total = sum(x.nbytes for x in jax.tree.leaves(state))
    own = sum(x.nbytes for x in jax.tree.leaves(state.per_replica))
    side_by_side = state.mesh.shape["data"]
    return held / ((total - own + own / side_by_side) / (state.mesh.size // side_by_side))


def gathers_within_replicas(state):
    """The bytes of each all-gather that crosses the axes beside "data" in the compiled exchange."""

    @fnpar.parallelize
    def exchange(state, x):
        return state.apply_gradients(jax.tree.map(lambda p: p * x[0], state.params)), {}

    state = dataclasses.replace(state, insight=None)  # Its sketch gathers small leaves.
    text = exchange.lower(state, np.ones(state.replicas, np.float32)).compile().as_text()
    sizes = state.mesh.axis_sizes
    assert sizes[0] == 1 or sizes[0] not in (*sizes[1:], math.prod(sizes[1:])), "Groups look alike."
    return [
        size
        for operation, size, group in hlo.collectives(text)
        if operation == "all-gather" and group != sizes[0]
    ]
