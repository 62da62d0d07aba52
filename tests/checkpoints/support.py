"""Small states that differ from step to step, made without compiling a training step."""

import contextlib
import dataclasses
import functools
import os
import resource
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import fnpar
from tests.replicas import mesh_of

ROOT = Path(__file__).parents[2]
STRATEGY = fnpar.strategies.adasum(optax.adam(0.01), kernel="xla")
SGD = fnpar.strategies.mean(optax.sgd(0.1))
PARAMS = {"dense": {"kernel": np.ones((3, 40), np.float32), "bias": np.zeros(40, np.float32)}}


def template(devices=2, replicas=4, params=PARAMS, strategy=STRATEGY, **options):
    return fnpar.TrainState.abstract(
        params, strategy, mesh=mesh_of(devices), replicas=replicas, **options
    )


def filled(shapes, step):
    """A state like `shapes` at `step`, in which every value of every replica is its own."""
    random = np.random.default_rng(step)

    def fill(leaf):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            keys = jax.random.split(jax.random.key(step, dtype=leaf.dtype), leaf.shape)
            return jax.device_put(keys, leaf.sharding)
        values = np.asarray(random.uniform(0, 100, leaf.shape)).astype(leaf.dtype)
        return jax.make_array_from_callback(
            leaf.shape, leaf.sharding, values.__getitem__, leaf.dtype
        )

    number = jax.make_array_from_callback((), shapes.step.sharding, lambda _: np.int32(step))
    return dataclasses.replace(jax.tree.map(fill, shapes), step=number)


@functools.cache
def usual():
    return template()


def state_at(step):
    return filled(usual(), step)


def save_steps(folder, *steps, **options):
    with fnpar.Checkpointer(folder, **options) as checkpoints:
        for step in steps:
            checkpoints.save(state_at(step), extra={"at": step})


def restore(folder, state=None, **options):
    with fnpar.Checkpointer(folder) as checkpoints:
        return checkpoints.restore(usual() if state is None else state, **options)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def snapshot(folder):
    return {path: path.read_bytes() for path in files(folder)}


def flip(path, position=None, bit=0):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1 << bit
    path.write_bytes(content)


def largest(folder):
    return max(files(folder), key=lambda path: (path.name != "manifest.json", path.stat().st_size))


def python(*arguments, prefix=(), **environment):
    return subprocess.Popen(
        [*prefix, sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, "JAX_PLATFORMS": "cpu", **environment},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(*processes):
    """What each process printed. All must succeed, and print nothing to standard error."""
    try:
        results = [(*process.communicate(timeout=240), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert not any(errors or code for _, errors, code in results), "\n".join(
        f"exit {code}: {errors}" for _, errors, code in results
    )
    return [output for output, _, _ in results]


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def save(folder, state, **options):
    with fnpar.Checkpointer(folder) as checkpoints:
        checkpoints.save(state, **options)


def assert_same_form(state, like):
    def form(x):
        return x.shape, x.dtype, x.sharding, jax.typeof(x).weak_type

    assert jax.tree.structure(state) == jax.tree.structure(like)
    assert list(map(form, jax.tree.leaves(state))) == list(map(form, jax.tree.leaves(like)))
