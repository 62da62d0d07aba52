"""What a `TrainState` holds. The functions behind its methods need no more than this."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple, TypeVar

import jax

from fnpar._trees import PerReplica, PyTree
from fnpar.insight import Insight
from fnpar.sparse import TableState
from fnpar.step.health import Health
from fnpar.step.layout import Layout
from fnpar.step.precision import LossScale, Precision
from fnpar.strategies import Strategy


class InStep(NamedTuple):
    """What a state carries only while a step runs."""

    replica: jax.Array
    weight: jax.Array
    """As last given to `apply_gradients`; negative before that."""
    rows: jax.Array
    """The length of this replica's batch, or 0 if its leaves disagree."""
    synced: PyTree = None
    """With a period or an accumulator, the shared `(params, model_state)` as of the last sync."""


class Gathered(NamedTuple):
    """One replica's part of a batch, so far. It means nothing while no call has been gathered."""

    grads: PyTree
    """The weighted mean."""
    weight: jax.Array
    examples: jax.Array


class Accumulator(NamedTuple):
    """What a state holds if its batch can grow."""

    length: jax.Array
    """The calls of `apply_gradients` that make one update."""
    calls: jax.Array
    """Those since the last update."""
    own: PerReplica[Gathered]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Fields:
    step: jax.Array
    params: PyTree
    model_state: PyTree
    extras: PyTree
    strategy_state: PyTree
    seed: jax.Array
    health: Health
    loss_scale: LossScale | None = None
    insight: Insight | None = None
    local_model_state: PerReplica[PyTree] | None = None
    accumulator: Accumulator | None = None
    tables: dict[str, TableState] = dataclasses.field(default_factory=dict)
    in_step: InStep | None = None
    strategy: Strategy = dataclasses.field(metadata={"static": True})
    layout: Layout = dataclasses.field(metadata={"static": True})
    precision: Precision | None = dataclasses.field(default=None, metadata={"static": True})


State = TypeVar("State", bound=Fields)
