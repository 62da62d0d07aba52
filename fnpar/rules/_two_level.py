"""One rule within groups of replicas, and another across the groups."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnpar import collectives
from fnpar._checks import positive_int
from fnpar._errors import UsageError
from fnpar._trees import PerReplica, PyTree, by_marker, is_per_replica, map_per_replica
from fnpar.collectives import WHOLE_LEAVES, Axes, AxisName, naming, require_groups
from fnpar.rules._base import Rule, mean_of_rows, require_rule
from fnpar.rules._shards import in_shards
from fnpar.rules._slices import Slices

_GROUP, _MEMBER = "fnpar_group", "fnpar_member"


def two_level(within: Rule, across: Rule, *, group_size: int) -> Rule:
    """Combines each run of `group_size` replicas by `within`, and the results by `across`.

    A group weighs as much as its replicas together. The usual use is the mean inside a host and a
    compressor between hosts: make `group_size` the replicas of one host. It must divide the
    replicas, and there can be no third level. A group of weight 0 keeps its residual for later.
    If neither it nor the number of replicas on a device divides the other, neighbouring devices
    first send each other their replicas' whole trees.

    If `across` estimates the mean, each member of a group takes a slice of every leaf's last axis
    across, so the group sends one message in all. The slices count as leaves: `min_size` and
    top-k's choice apply to each. Any other rule is run whole by every member; for the mean within
    and Adasum across, `rules.adasum(group_size=)` sends less.

    Slices are those of the whole leaf, so the devices that split its last axis trade columns first.
    If a slice's columns do not divide among them, each of them holds and sends the whole slice.
    A rule of your own is given whole leaves here, which each device of a replica gathers.

    >>> from fnpar import rules
    >>> rules.two_level(rules.mean(), rules.one_bit(), group_size=8).name
    'two_level(mean, one_bit, group_size=8)'
    """
    for role, rule in {"within": within, "across": across}.items():
        require_rule(rule, role)
        if rule.name.startswith("two_level("):
            raise UsageError(f"{role} is itself {rule.name}, but only two levels are supported.")
    levels = _TwoLevel(within, across, positive_int("group_size", group_size))
    on_shards = within.on_shards and across.on_shards
    return Rule(
        name=f"two_level({within.name}, {across.name}, group_size={group_size})",
        init=levels.init,
        combine=in_shards(levels.combine, gathers=not on_shards),
        resize=levels.resize,
        residual=levels.residual if within.residual and across.residual else None,
        on_shards=on_shards,
        kernel=across.kernel or within.kernel,
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Levels:
    within: PyTree
    across: PyTree
    size: int = dataclasses.field(metadata={"static": True})


class GroupShared(NamedTuple):
    """What a rule shares among the replicas it runs on, and so differs from those of other runs."""

    value: PerReplica[Any]


@dataclasses.dataclass(frozen=True)
class _TwoLevel:
    within: Rule
    across: Rule
    size: int

    def init(self, tree: PyTree) -> Levels:
        slices = self._slices(tree)
        own = slices.taken(tree, 0)
        with slices.holding(own):
            across = self.across.init(own)
        return _marked(Levels(self.within.init(tree), across, self.size))

    def combine(
        self, tree: PyTree, state: Levels, *, axis_name: AxisName, weight: jax.Array | None = None
    ) -> tuple[PyTree, Levels]:
        axes = Axes.of(axis_name)
        require_groups(self.size, axes.size)
        axes.require_contiguous("rules.two_level")
        if axes.checked:
            raise UsageError(
                "rules.two_level exchanges within groups of devices, which a checked shard_map "
                "cannot type. Pass check_vma=False to shard_map."
            )
        # Where groups straddle devices unevenly, the fewest neighbours that hold whole groups
        # pool their replicas, and each of them works through all of those.
        aligned = self.size % axes.rows == 0
        rows, devices = axes.rows if aligned else math.lcm(axes.rows, self.size), axes.devices
        pool = devices.split(rows // axes.rows)
        members = math.gcd(rows, self.size)
        span = self.size // members
        inside = Axes((*axes.mesh, _MEMBER), devices.split(span), False)
        apart = span * pool.size
        between = Axes((*axes.mesh, _GROUP), devices.split(devices.size // apart, apart), False)

        def grid(x: jax.Array) -> jax.Array:
            stacked = pool.all_gather(axes.local_rows(x))
            return stacked.reshape(rows // members, members, *jnp.shape(x))

        def own(x: jax.Array) -> jax.Array:
            stacked = x.reshape(rows, *x.shape[2:])
            return axes.own_row(stacked) if pool.size == 1 else stacked[axes.index() % rows]

        def one(tree: PyTree, state: Levels, weight: jax.Array | None) -> tuple[PyTree, Levels]:
            with naming(inside, between):
                return self._one_replica(tree, state, weight, inside, between)

        mapped = by_marker(state, per_replica=0, shared=None)
        for name in (_MEMBER, _GROUP):
            one = jax.vmap(one, (0, mapped, 0), (0, mapped), axis_name=name)
        tree, weight = jax.tree.map(grid, (tree, weight))
        tree, state = one(tree, map_per_replica(grid, state), weight)
        return jax.tree.map(lambda x: x[0, 0], tree), map_per_replica(own, state)

    def resize(self, state: Levels, replicas: int) -> Levels:
        """`across` resizes for each position in a group. New groups start from the old mean."""
        require_groups(self.size, replicas)
        groups = replicas // self.size

        def repeat(x: jax.Array) -> jax.Array:
            grid = x.reshape(-1, self.size, *x.shape[1:])
            typical = mean_of_rows(grid) if jnp.issubdtype(x.dtype, jnp.inexact) else grid[0]
            return jnp.concatenate([typical] * groups)

        def interleave(*positions: Any) -> Any:
            if not is_per_replica(positions[0]):
                return positions[0]
            return jax.tree.map(lambda *x: jnp.stack(x, 1).reshape(-1, *x[0].shape[1:]), *positions)

        resized = [
            _marked(
                self.across.resize(_of_run(state.across, slice(i, None, self.size)), groups), groups
            )
            for i in range(self.size)
        ]
        across = jax.tree.map(interleave, *resized, is_leaf=is_per_replica)
        return Levels(map_per_replica(repeat, state.within), across, self.size)

    def residual(self, tree: PyTree, state: Levels) -> PyTree:
        assert self.within.residual
        assert self.across.residual
        own = jax.tree.leaves([*filter(is_per_replica, jax.tree.leaves(state, is_per_replica))])
        replicas = len(own[0]) if own else self.size
        groups = [
            self.within.residual(tree, _of_run(state.within, slice(start, start + self.size)))
            for start in range(0, replicas, self.size)
        ]
        slices = self._slices(tree)
        part = slices.taken(tree, 0)
        positions = [
            self.across.residual(part, _of_run(state.across, slice(i, None, self.size)))
            for i in range(self.size)
        ]
        inner = jax.tree.map(lambda *x: sum(x) / len(x), *groups)
        outer = slices.joined(jax.tree.map(lambda *x: jnp.stack(x), *positions))
        return jax.tree.map(jnp.add, inner, outer)

    def _one_replica(
        self, tree: PyTree, state: Levels, weight: jax.Array | None, inside: Axes, between: Axes
    ) -> tuple[PyTree, Levels]:
        state, slices = _unmarked(state), self._slices(tree)
        before, across = state.within, state.across
        whole, within = self.within.combine(tree, before, axis_name=inside.name, weight=weight)
        if weight is not None:
            weight = collectives.sum(weight, inside.name)
            within = _unless_idle(weight, within, before)
        with jax.named_scope(WHOLE_LEAVES):
            part = slices.taken(whole, inside.index())
        with slices.holding(part):
            part, across = self.across.combine(part, across, axis_name=between.name, weight=weight)
        with jax.named_scope(WHOLE_LEAVES):
            return slices.gathered(part, inside), _marked(Levels(within, across, self.size))

    def _slices(self, tree: PyTree) -> Slices:
        return Slices.of(tree, self.size if self.across.by_slices else None)


def _unless_idle(weight: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """`across` ignores a group of weight 0, which must therefore keep its residuals for later."""

    def keep(new: jax.Array, old: jax.Array) -> jax.Array:
        is_counter = jnp.issubdtype(jnp.result_type(new), jnp.integer)
        return new if is_counter else lax.select(weight > 0, new, old)

    return jax.tree.map(keep, new, old)


def _marked(state: PyTree, replicas: int | None = None) -> PyTree:
    """Integers stay shared by all: rules branch on their counters, and all must branch alike."""

    def mark(node: Any) -> Any:
        if is_per_replica(node) or jnp.issubdtype(jnp.result_type(node), jnp.integer):
            return node
        copies = node if replicas is None else jnp.broadcast_to(node, (replicas, *node.shape))
        return GroupShared(PerReplica(copies))

    return jax.tree.map(mark, state, is_leaf=is_per_replica)


def _unmarked(state: PyTree, pick: Any = ...) -> PyTree:
    def is_marked(node: Any) -> bool:
        return isinstance(node, GroupShared)

    return jax.tree.map(
        lambda x: x.value.value[pick] if is_marked(x) else x, state, is_leaf=is_marked
    )


def _of_run(state: PyTree, replicas: slice) -> PyTree:
    """The state of the replicas that ran a rule together, as that rule knows it."""
    return _unmarked(map_per_replica(lambda x: x[replicas], state), 0)
