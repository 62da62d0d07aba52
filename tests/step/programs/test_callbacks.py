"""Callbacks run as they would if each replica had a process of its own."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback

import fnpar
from tests.step.programs.support import (
    SQUARE,
    W,
    make_mesh,
    name,
)
from tests.sweeps import slow


@pytest.mark.parametrize(
    ("sizes", "replicas", "ordered"),
    [({"data": 1}, 4, True), (SQUARE, 2, True), (SQUARE, 4, False), *slow(({"data": 1}, 1, True))],
    ids=name,
)
def test_callbacks_with_effects_run_once_for_each_replica(sizes, replicas, ordered):
    calls = []

    def note(kind, value):
        calls.append((kind, int(value)))
        return value + 1

    @fnpar.parallelize
    def step(state, x):
        kind = jax.ShapeDtypeStruct((), jnp.int32)
        after = io_callback(functools.partial(note, "first"), kind, x[0], ordered=ordered)
        only_odd = functools.partial(jax.debug.callback, lambda x: note("odd", x) and None)
        lax.cond(x[0] % 2 == 1, only_odd, lambda _: None, x[0])
        io_callback(functools.partial(note, "second"), kind, x[0], ordered=ordered)
        return state, fnpar.PerReplica(after)

    strategy = fnpar.strategies.mean(optax.sgd(1.0))
    state = fnpar.TrainState.create(W, strategy, mesh=make_mesh(**sizes), replicas=replicas)
    if ordered and "t" in sizes and jax.__version_info__ < (0, 11):
        with pytest.raises(fnpar.UsageError, match=r"Write io_callback\(..., ordered=False\)"):
            step(state, np.arange(replicas))
        return
    assert step(state, np.arange(replicas))[1].tolist() == list(range(1, replicas + 1))
    jax.effects_barrier()
    every = [(kind, i) for kind in ("first", "second") for i in range(replicas)]
    assert sorted(calls) == sorted(every + [("odd", i) for i in range(1, replicas, 2)])
    if ordered:
        assert all(calls.index(("first", i)) < calls.index(("second", i)) for i in range(replicas))


@pytest.mark.parametrize("in_branch", [False, True])
def test_each_replica_has_its_own_answer_to_the_same_question(in_branch):
    answers = itertools.count()

    def ask(state):
        def call():
            return io_callback(lambda: np.int32(next(answers)), jax.ShapeDtypeStruct((), "i4"))

        return lax.cond(state.step >= 0, call, lambda: 0) if in_branch else call()

    def new_state(replicas):
        strategy, mesh = fnpar.strategies.mean(optax.sgd(1.0)), make_mesh(data=2)
        return fnpar.TrainState.create(W, strategy, mesh=mesh, replicas=replicas, extras=0)

    report = fnpar.parallelize(lambda state, _: (state, fnpar.PerReplica(ask(state))))
    assert sorted(report(new_state(4), np.arange(4))[1]) == [0, 1, 2, 3]
    keep = fnpar.parallelize(lambda state, _: (state.replace(extras=ask(state)), {}))
    for replicas in 2, 4:
        with pytest.raises(fnpar.UsageError, match=r"state\.extras depend on one replica"):
            keep(new_state(replicas), np.arange(4))
