"""The fields of a record that are drawn from the state, and what the user is told of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnpar._trees import PyTree
from fnpar.insight import Insight
from fnpar.step import TrainState

NAMES = ("skipped", "insight", "orthogonality", "noise_scale", "outliers")


def read_fields(states: Sequence[TrainState], step: int, *, last: bool) -> dict[str, PyTree]:
    """Those that are due at `step`, for `unpacked`. It waits for nothing, and sends nothing."""
    first, *others = _copied([state.health.skipped for state in states])
    fields = {"skipped": sum(others, first)}
    insight = next((state.insight for state in states if state.insight), None)
    if insight and (last or step % insight.every == 0):
        fields["insight"] = _copied(insight)
    counts = {x: y.counts._asdict() for one in states for x, y in one.tables.items() if y.counts}
    return fields | ({"fnpar": {"tables": _copied(counts)}} if counts else {})


def unpacked(record: dict[str, Any]) -> dict[str, Any]:
    """`record` with the figures of its `Insight`, if it has one, in place of that."""
    rest = {name: value for name, value in record.items() if not isinstance(value, Insight)}
    return rest | record["insight"].record() if "insight" in record else rest


class Announcer:
    """Turns changes in the fields of finished records into messages."""

    def __init__(self) -> None:
        self._skipped: int | None = None
        self._named: set[int] = set()

    def messages(self, record: dict[str, Any]) -> Iterator[str]:
        step, before, self._skipped = record["step"], self._skipped, record["skipped"]
        if self._skipped and (before == 0 or step == 1):
            yield f"Step {step}: an update was skipped for non-finite values, for the first time."
        for replica in sorted(set(record.get("outliers", ())) - self._named):
            self._named.add(replica)
            yield (
                f"Step {step}: the gradients of replica {replica} are persistently out of line. "
                "Check its data and its device."
            )


def _copied(shared: PyTree) -> PyTree:
    """A copy of replicated arrays that outlives their donation. It is queued on one device."""
    with jax.set_mesh(None):
        return _copy(jax.tree.map(lambda x: x.addressable_data(0), shared))


@jax.jit
def _copy(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.copy, tree)
