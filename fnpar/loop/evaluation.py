"""Metrics over a whole data set, with every example counted once."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from fnpar import sparse
from fnpar._errors import UsageError
from fnpar._trees import PyTree, map_per_replica
from fnpar.cluster import watchdog
from fnpar.loop.feeds import count_examples, masked_batches
from fnpar.loop.ranking import AUC, Ranking
from fnpar.step import TrainState, map_examples, memory, strays_so_far, with_row_numbers

Value = jax.Array | tuple[jax.Array, jax.Array] | AUC
Measure = Callable[[TrainState, PyTree], Mapping[str, Value]]


@watchdog.excused("evaluating")
def evaluate(
    measure: Measure, state: TrainState, data: Any, *, batch_size_per_replica: int = 32
) -> dict[str, float]:
    """The mean over `data` of each value that `measure` gives for an example.

    ```python
    def measure(state, batch):
        logits = model(state.params, batch["inputs"])
        return {"accuracy": logits.argmax(-1) == batch["labels"]}


    fnpar.evaluate(measure, state, test)  # {"accuracy": 0.97, "examples": 360}
    ```

    The devices share the work, so every process must call this; all get the same result. The last
    batch is padded and the padding dropped, so the size of `data` need not divide by anything.
    `state` is neither changed nor donated, and sharded parameters stay sharded. Of values marked
    `PerReplica`, `measure` sees one: the mean over the replicas, or of integers replica 0's.

    Args:
        measure: From `state.for_evaluation()` and some examples to a dict of arrays, each with one
            number for each example. It is compiled once: define it once, not for every call.
            A pair `(values, weights)`, such as each row's mean loss and its count of tokens, gives
            the weighted mean. Values of weight 0 are ignored, and if all are, the mean is NaN.
            A `fnpar.AUC` gives the area under the ROC curve.
        state: The state to evaluate.
        data: As for `fit`: a pytree of arrays, a source of examples, or an iterable of batches.
            Those may have any sizes, and on each process are that process's share of the data.
        batch_size_per_replica: Examples to work on at a time, as in training.

    Returns:
        The means, added up in float64, and under "examples" their count.
    """
    if batch_size_per_replica < 1:
        raise UsageError(f"batch_size_per_replica is {batch_size_per_replica}; use 1 or more.")
    measure_batch = jax.jit(_measure_batch, static_argnums=0, out_shardings=state.layout.replicated)
    tallies: dict[str, _Mean | Ranking] = {}

    def add(real: np.ndarray, measured: PyTree) -> None:
        remedy = "Lower its batch_size_per_replica."
        with memory.running_out("The evaluation", remedy), watchdog.waiting():
            measured, strays = jax.block_until_ready(measured)
        watchdog.count_work()
        for table, notes in zip(with_row_numbers(state), strays, strict=True):
            sparse.require_in_range(table, notes)
        for name, value in measured.items():
            values, weights = _parts(value)
            weights, *values = (
                np.asarray(x)[real].astype(np.float64)
                for x in (real if weights is None else weights, *values)
            )
            if not (weights >= 0).all():
                raise UsageError(f"The metric {name!r} has the weight {weights.min()}; use 0 up.")
            if name not in tallies:
                tallies[name] = Ranking(name) if isinstance(value, AUC) else _Mean()
            tallies[name].add(*(x[weights > 0] for x in (weights, *values)))

    examples = 0
    in_flight: collections.deque[tuple[np.ndarray, PyTree]] = collections.deque()
    with state.layout.context():
        shared = _shared(state)
    size = batch_size_per_replica * state.replicas
    with contextlib.closing(masked_batches(data, size, state)) as batches:
        for batch, real in batches:  # The user's iterator runs outside the mesh's context.
            examples += int(real.sum())
            with state.layout.context(), watchdog.waiting():
                in_flight.append((real, measure_batch(measure, shared, batch)))
            if len(in_flight) > 2:
                add(*in_flight.popleft())
    for real, values in in_flight:
        add(real, values)
    return {name: tally.result() for name, tally in tallies.items()} | {"examples": examples}


class _Mean:
    total = count = 0.0

    def add(self, weights: np.ndarray, values: np.ndarray) -> None:
        self.total += float((values * weights).sum())
        self.count += float(weights.sum())

    def result(self) -> float:
        return self.total / self.count if self.count else math.nan


def _parts(value: Any) -> tuple[list[Any], Any]:
    """A metric's arrays, and its weights if it has any."""
    if isinstance(value, AUC):
        return [value.scores, value.labels], value.weights
    return (
        ([value[0]], value[1]) if isinstance(value, tuple) and len(value) == 2 else ([value], None)
    )


def _shared(state: TrainState) -> TrainState:
    """One state for all devices, so that no example's score depends on where it is measured."""
    state = dataclasses.replace(
        state.for_evaluation(), strategy_state=None, local_model_state=None, accumulator=None
    )
    return map_per_replica(_typical, state)


@jax.jit
def _typical(rows: jax.Array) -> jax.Array:
    if jnp.issubdtype(rows.dtype, jnp.inexact):
        return rows.mean(0)
    # An Explicit mesh axis cannot be sliced.
    sharding = jax.typeof(rows).sharding
    whole = sharding.update(spec=PartitionSpec())
    return (jax.sharding.reshard(rows, whole) if any(sharding.spec) else rows)[0]


def _measure_batch(measure: Measure, state: TrainState, batch: PyTree) -> PyTree:
    def on_replica(state: TrainState, batch: PyTree) -> PyTree:
        values = measure(state, batch)
        _check_values(values, count_examples(batch))
        tables = with_row_numbers(state)
        return dict(values), list(strays_so_far(tables)) if tables else []

    return map_examples(on_replica, state, batch)


def _check_values(values: object, rows: int) -> None:
    if not isinstance(values, Mapping):
        raise UsageError(
            f"The function to evaluate returned {type(values).__name__}; return a dict such as "
            "{'loss': losses}, with one number for each example."
        )
    if "examples" in values:
        raise UsageError("'examples' is the name of evaluate's own count; rename that metric.")
    for name, value in values.items():
        parts, weights = _parts(value)
        for part in parts if weights is None else [*parts, weights]:
            if (shape := jnp.shape(part)) != (rows,):
                raise UsageError(
                    f"The metric {name!r} has shape {shape} for {rows} examples; return one number "
                    "for each example, not their mean, so that padding can be left out."
                )
