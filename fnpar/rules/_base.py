"""The interface of a rule, and what rules share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from fnpar._trees import PyTree, map_per_replica
from fnpar.collectives import Axes, AxisName, Mask, scale
from fnpar.kernels import KernelChoice


class Combine(Protocol):
    def __call__(
        self, tree: PyTree, state: PyTree, *, axis_name: AxisName, weight: jax.Array | None = None
    ) -> tuple[PyTree, PyTree]: ...


def inherit(state: PyTree, replicas: int) -> PyTree:
    """Gives new replica `j` the state of old replica `j * old // new`."""
    return map_per_replica(lambda x: x[np.arange(replicas) * len(x) // replicas], state)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Rule:
    """Pure functions over explicit state that turn the replicas' trees into one.

    `by_slices`, `on_shards`, `kernel`, `adasum_group` and `stacked` are experimental.

    >>> import jax, fnpar
    >>> def combine(tree, state, *, axis_name, weight=None):
    ...     signs = jax.tree.map(jax.numpy.sign, tree)
    ...     return jax.tree.map(jax.numpy.sign, fnpar.collectives.sum(signs, axis_name)), state
    >>> vote = fnpar.rules.Rule(name="majority_vote", combine=combine)

    Attributes:
        name: Stored in checkpoints, which refuse to restore under another.
        combine: `(tree, state, *, axis_name, weight) -> (tree, state)`, run on every replica. It
            must give them all the same tree. `weight` is this replica's count of examples, or
            None if all count alike; strategies pass zeros for a replica of weight 0.
        init: One replica's state, from a tree like those to be combined. Wrap what differs between
            replicas in `fnpar.PerReplica`; the rest is stored once and must stay equal on all.
        resize: `(state, replicas) -> state` carries a state, in which `PerReplica` leaves have a
            leading replica axis, over to another count. By default each new replica copies the
            old one at the same relative position.
        residual: For a rule that estimates the mean: `(tree, state) -> tree` gives what it still
            holds back, so that its outputs and this add up to the means of its inputs. `tree` gives
            the shapes, and `state` has the replica axis. `fnpar.testing` checks it.
        by_slices: Whether the rule may be given slices of leaves as if they were leaves, so that
            the devices of a group can share its work. Not so for Adasum, which needs whole norms.
        on_shards: Whether `two_level` may give it one device's shards of split leaves. Elsewhere in
            a step a rule sees whole arrays, which `fnpar.collectives` exchange without gathering.
        kernel: The kernel that the rule asks for, if it uses one. Runs report it.
        adasum_group: If the result is Adasum of the means of groups of replicas, their size. It
            is 1 for plain Adasum.
        stacked: The mask of the leaves whose layers the rule combines one by one, if it has one.
    """

    name: str
    combine: Combine
    init: Callable[[PyTree], PyTree] = lambda tree: ()
    resize: Callable[[PyTree, int], PyTree] = inherit
    residual: Callable[[PyTree, PyTree], PyTree] | None = None
    by_slices: bool = False
    on_shards: bool = False
    kernel: KernelChoice | None = None
    adasum_group: int | None = None
    stacked: Mask = None


def require_rule(rule: Any, role: str = "rule") -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"{role} must be a rule such as fnpar.rules.mean(), but is {rule!r}.")


def all_weights(weight: Any, axes: Axes) -> jax.Array:
    return axes.all_rows(jnp.asarray(weight, jnp.float32))[:, 0]


def mean_of_rows(rows: jax.Array) -> jax.Array:
    """The mean along the leading axis, which leaves equal rows as they are."""
    return rows[0] + (rows - rows[0]).mean(0)


def ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a / b`, and 0 where there is nothing to divide by."""
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0)


def scaled(tree: PyTree, factor: jax.Array) -> PyTree:
    """`factor * tree` in the leaves' own dtypes; exactly zero, NaNs too, for a factor of zero."""
    return jax.tree.map(lambda x: scale(x, factor), tree)
