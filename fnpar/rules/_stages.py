"""CNTK's exchange of quantized columns, in two stages with error feedback in both."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnpar import collectives
from fnpar._errors import UsageError
from fnpar._trees import PerReplica
from fnpar.collectives import Axes, Counts, Devices, Names, Part, Reducer, plan, split_columns
from fnpar.kernels import sum_rows
from fnpar.rules._columns import Columns, as_matrix
from fnpar.rules._compressed import Compressor, Exchanged, Leaves, by_choice, own_zeros

# What agreeing on a column's scale adds to the words that a device deals out.
_SCALE_WORDS = 2
# The stages' share of the plain rule's bytes, which leaves room for Adasum's dot products.
_MOST_COST = 0.99


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Residuals:
    sender: PerReplica[jax.Array]
    owner: PerReplica[jax.Array]
    """As `Columns.room` has it. That suits any number of replicas, which `init` may not know."""
    stacked: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, sender: jax.Array, owner: jax.Array, columns: Columns) -> Residuals:
        return cls(PerReplica(sender), PerReplica(owner), columns.part.stacked)

    @property
    def columns(self) -> Columns:
        """Outside a step, where the arrays are whole and have their replica axis."""
        return Columns.whole(self.sender.value.shape[1:], self.stacked)


class Quantizer(Compressor):
    """The exchange, for any way to turn columns into columns of 32-bit words.

    Values are `[layers, rows, columns]`, and messages `[layers, words, columns]`.
    """

    @abc.abstractmethod
    def encode(
        self, x: jax.Array, residual: jax.Array, columns: Columns
    ) -> tuple[jax.Array, jax.Array]:
        """The message for `x + residual`, and what it leaves out. Scales are of whole columns."""

    @abc.abstractmethod
    def decode(self, message: jax.Array, rows: int) -> jax.Array: ...

    @abc.abstractmethod
    def largest(self, message: jax.Array) -> jax.Array:
        """Rows of values, of which the largest in magnitude bounds the others of its column."""

    @abc.abstractmethod
    def words(self, rows: int) -> int:
        """The length of a column's message."""

    def pays_for(self, shape: tuple[int, ...]) -> bool:
        return as_matrix(shape)[0] > 2

    def init(self, part: Part) -> Residuals:
        return Residuals(own_zeros(*part.local), own_zeros(*Columns(part).room), part.stacked)

    def exchange(
        self, leaves: Leaves, states: list[Any], step: jax.Array, axes: Axes, counts: Counts
    ) -> Exchanged:
        ways, costs = zip(*(self._cheapest(part, axes) for part in axes.parts), strict=True)
        excess = [(cost - 1) * x.size for cost, x in zip(costs, leaves, strict=True)]
        if sum(excess) > 0:
            worst = axes.parts[excess.index(max(excess))]
            raise UsageError(
                f"Among {axes.size} replicas this quantized rule would send more than plain "
                f"Adasum, since its leaves are split so finely: one of shape {worst.shape} into "
                f"shards of {worst.local}. Split them in fewer ways or along other axes, or use "
                'rules.adasum(wire="bfloat16").'
            )
        return by_choice(ways, lambda way, *chosen: way(*chosen, counts), leaves, states, axes)

    def map_unsent(
        self, function: Callable[..., jax.Array], state: Residuals, *others: Residuals
    ) -> Residuals:
        """An owner's residual is of the result, and so goes out whatever the owner's weight."""
        senders = (x.sender for x in (state, *others))
        return dataclasses.replace(state, sender=jax.tree.map(function, *senders))

    def residual(self, state: Residuals) -> jax.Array:
        return state.sender.value.mean(0) + state.columns.pooled(state.owner.value)

    def resize(self, state: Residuals | None, replicas: int) -> Residuals | None:
        if state is None:
            return None
        columns, rooms = state.columns, state.owner.value
        if replicas == 1:
            return Residuals.of(self.residual(state)[None], jnp.zeros_like(rooms[:1]), columns)
        sender = super().resize(state.sender, replicas).value
        return Residuals.of(sender, columns.dealt(columns.pooled(rooms), replicas), columns)

    def _cheapest(self, part: Part, axes: Axes) -> tuple[Callable[..., Exchanged], float]:
        """How to exchange a shard, and the bytes of that over those of the plain rule."""
        if not self._always_pays(part.layer, axes.size):
            return self._whole, 1
        if axes.devices.size == 1:
            return self._in_stages, 0
        view = Columns(part)
        cost = view.growth * self._cost(view.height, view.width, axes.size, axes.rows)
        # The owners' residuals can join a mean's inputs, but must be added after an Adasum.
        exchanges = 1 if self.combine == "mean" else 2
        return (self._at_once, exchanges) if cost > exchanges else (self._in_stages, cost)

    def _always_pays(self, shape: tuple[int, ...], replicas: int) -> bool:
        """On any number of devices, since the result must not depend on that."""
        layouts = (here for here in range(1, replicas) if replicas % here == 0)
        return replicas > 1 and all(
            self._cost(*as_matrix(shape), replicas, n) <= _MOST_COST for n in layouts
        )

    def _cost(self, rows: int, columns: int, replicas: int, here: int) -> float:
        """The bytes of the two stages over those of the plain rule, with `here` on each device."""
        words, left = self.words(rows), self._rows_left(here)
        dealt = min(here * words, left * rows + _SCALE_WORDS)
        return (dealt + words) * (columns + -columns % replicas) / ((left + 1) * rows * columns)

    def _rows_left(self, rows: int) -> int:
        """Of a device's replicas, once it has combined all that it can without the others."""
        return 1 if self.combine == "mean" else rows // (rows & -rows)

    def _whole(self, leaves: Leaves, states: list[Any], axes: Axes, counts: Counts) -> Exchanged:
        """Residuals may be left from a run with other replicas. They go out now."""
        whole = [x + state.sender.value for x, state in zip(leaves, states, strict=True)]
        if axes.size > 1:
            factor = axes.size if self.combine == "mean" else 1
            whole = [x + factor * y for x, y in zip(whole, _owed(states, axes), strict=True)]
        return self.reduce(whole, axes, counts), jax.tree.map(jnp.zeros_like, states)

    def _at_once(self, leaves: Leaves, states: list[Any], axes: Axes, counts: Counts) -> Exchanged:
        """The same result from float32 messages, for shards with too few rows or columns."""
        views = list(map(Columns, axes.parts))
        messages, senders = self._encode_own(leaves, states, views)
        values = list(map(self._values, messages, views))
        if self.combine == "mean":
            values = [x + axes.size * y for x, y in zip(values, _owed(states, axes), strict=True)]
            owed = list(map(jnp.zeros_like, values))
        else:
            owed = collectives.sum(_owed(states, axes), axes.name)
        results, states = [], []
        totals = self.reduce(values, axes, counts)
        for view, total, rest, sender in zip(views, totals, owed, senders, strict=True):
            message, left = self.encode(view.of(total), view.of(axes.invariant(rest)), view)
            results.append(self._values(message, view))
            states.append(Residuals.of(sender, view.holding(view.stripe(left, axes), axes), view))
        return results, states

    def _in_stages(
        self, leaves: Leaves, states: list[Any], axes: Axes, counts: Counts
    ) -> Exchanged:
        axes.require_contiguous("A quantized rule")
        views = list(map(Columns, axes.parts))
        messages, senders = self._encode_own(leaves, states, views)
        with jax.named_scope("fnpar/reduce_owned"):
            totals = self._reduce_owned(messages, axes, counts)
            owned = [self._encode_owned(*x, axes) for x in zip(totals, states, views, strict=True)]
        with jax.named_scope("fnpar/all_gather"):
            final = zip(_collect([message for message, _ in owned], axes), views, strict=True)
            results = [self._values(view.in_order(x, axes.size), view) for x, view in final]
        return results, list(map(Residuals.of, senders, (room for _, room in owned), views))

    @jax.named_scope("fnpar/quantize")
    def _encode_own(
        self, leaves: Leaves, states: list[Any], views: list[Columns]
    ) -> tuple[Leaves, Leaves]:
        """This replica's messages, and its new residuals."""
        messages, residuals = [], []
        for x, state, view in zip(leaves, states, views, strict=True):
            message, residual = self.encode(view.of(x), view.of(state.sender.value), view)
            messages.append(message)
            residuals.append(view.leaf(residual))
        return messages, residuals

    def _values(self, message: jax.Array, view: Columns) -> jax.Array:
        return view.leaf(self.decode(message, view.height))

    def _reduce_owned(self, messages: Leaves, axes: Axes, counts: Counts) -> Leaves:
        """The replicas' combined values in the columns that are owned on this device."""

        def decode(held: jax.Array, view: Columns, is_early: bool) -> jax.Array:
            values, real = self.decode(held, view.height), view.real()
            if real is None:
                return values
            real = view.by_owner(real, axes.size)
            return jnp.where(real if is_early else _own_columns(real, axes), values, 0)

        def reduce(is_early: bool, messages: Leaves, unused: list[Any], axes: Axes) -> Exchanged:
            views = list(map(Columns, axes.parts))
            held = [view.by_owner(x, axes.size) for x, view in zip(messages, views, strict=True)]
            held = [axes.local_rows(x).reshape(axes.rows, *x.shape) for x in held]
            held = held if is_early else _deal(held, axes)
            values = [decode(*x, is_early) for x in zip(held, views, strict=True)]
            if self.combine == "mean":
                return _mean(values, list(map(self.largest, held)), is_early, axes), unused
            shards = Devices.along(axes.parts[0].within)
            reducer = Reducer(
                self.kernel, shards=shards, layers=tuple(x.layers for x in axes.parts)
            )
            return _adasum(values, counts, reducer, is_early, axes), unused

        def kind(part: Part) -> tuple[bool, Names]:
            """Whether a device combines its replicas first, and who shares in Adasum's norms."""
            rows = Columns(part).height
            saves = axes.rows * self.words(rows) > self._rows_left(axes.rows) * rows + _SCALE_WORDS
            return axes.devices.size > 1 and saves, part.within if self.combine == "adasum" else ()

        kinds = list(map(kind, axes.parts))
        return by_choice(kinds, lambda x, *rest: reduce(x[0], *rest), messages, messages, axes)[0]

    def _encode_owned(
        self, total: jax.Array, state: Residuals, view: Columns, axes: Axes
    ) -> tuple[jax.Array, jax.Array]:
        """The message for all columns owned on this device, and this replica's new residual."""
        stripe = view.held(state.owner.value, axes)
        held = axes.local_rows(stripe).reshape(axes.rows, *stripe.shape)
        message, residual = self.encode(total, _join(held), view)
        return message, view.holding(axes.own_row(_cut(residual, axes.rows)), axes)


def _owed(states: list[Residuals], axes: Axes) -> Leaves:
    """What this replica holds back as an owner, in the shapes of the leaves."""
    pairs = zip(map(Columns, axes.parts), states, strict=True)
    return [view.leaf(view.spread(view.held(x.owner.value, axes), axes)) for view, x in pairs]


def _cut(x: jax.Array, count: int) -> jax.Array:
    """Runs of columns, along a new leading axis."""
    return jnp.moveaxis(x.reshape(*x.shape[:-1], count, -1), -2, 0)


def _join(stripes: jax.Array) -> jax.Array:
    return lax.collapse(jnp.moveaxis(stripes, 0, -2), -2)


def _own_columns(x: jax.Array, axes: Axes) -> jax.Array:
    """Those that are owned on this device."""
    width = x.shape[-1] // axes.devices.size
    return lax.dynamic_slice_in_dim(x, axes.devices.index() * width, width, -1)


def _mean(values: Leaves, largest: Leaves, is_early: bool, axes: Axes) -> Leaves:
    """Adds whole numbers, so that the bits, and with them the next signs, fit any layout.

    `values` are `[replicas, layers, rows, columns]`, and `largest` bounds them in each column.
    """
    # The exponent's field of each float32, which is 255 unless it is finite.
    fields = [lax.bitcast_convert_type(x, jnp.int32) >> 23 & 255 for x in largest]
    fields = [x.max(0).max(1, keepdims=True) for x in fields]
    if is_early:
        fields = [
            x[0] for x in _unpack(axes.devices.max(jnp.concatenate(fields, None))[None], fields)
        ]
    digits = 29 - (axes.size - 1).bit_length()

    def scale(field: jax.Array, sign: int) -> jax.Array:
        exponent = sign * jnp.clip(digits + 127 - field, -126, 126)
        return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)

    pairs = zip(values, fields, strict=True)
    totals = [sum_rows(jnp.round(x * scale(field, 1)).astype(jnp.int32)) for x, field in pairs]
    if is_early:
        totals = list(map(sum_rows, _deal([x[None] for x in totals], axes)))
        fields = [_own_columns(x, axes) for x in fields]
    return [
        jnp.where(field < 255, x.astype(jnp.float32) / axes.size * scale(field, -1), jnp.nan)
        for x, field in zip(totals, fields, strict=True)
    ]


def _adasum(values: Leaves, counts: Counts, reducer: Reducer, is_early: bool, axes: Axes) -> Leaves:
    def reduce(values: Leaves, reducer: Reducer, rows: int, counts: Counts) -> Leaves:
        flat = [x.reshape(len(x), -1) for x in values]
        sizes = [x.shape[1] for x in flat]
        block = reducer.block([lax.concatenate(flat, 1)], sizes, jnp.dtype("float32"))
        (left,) = reducer.reduce([block], plan(rows, 1)[0].reductions, counts)
        pairs = zip(split_columns(left, sizes), values, strict=True)
        return [x.reshape(-1, *like.shape[1:]) for x, like in pairs]

    if is_early:
        run = axes.rows & -axes.rows
        own = None if counts is None else counts.reshape(-1, axes.rows)[axes.devices.index()]
        values = _deal(reduce(values, reducer, run, own), axes)
        counts = None if counts is None else counts.reshape(-1, run).max(1)
    reducer = dataclasses.replace(reducer, sharers=axes.devices)
    return [x[0] for x in reduce(values, reducer, len(values[0]), counts)]


@jax.named_scope("fnpar/all_to_all")
def _deal(leaves: Leaves, axes: Axes) -> Leaves:
    """From this device's `[n, ..., columns]` to all devices' values in the columns owned here."""
    parts = [_cut(x, axes.devices.size) for x in leaves]
    packed = lax.concatenate([x.reshape(*x.shape[:2], -1) for x in parts], 2)
    dealt = axes.devices.all_to_all(packed)
    return _unpack(dealt.reshape(-1, packed.shape[2]), [x[0, 0] for x in parts])


def _collect(messages: Leaves, axes: Axes) -> Leaves:
    """For each leaf, the messages of all devices side by side."""
    packed = lax.concatenate([message.reshape(1, -1) for message in messages], 1)
    return list(map(_join, _unpack(axes.invariant(axes.devices.all_gather(packed)), messages)))


def _unpack(rows: jax.Array, like: Leaves) -> Leaves:
    pieces = split_columns(rows, [x.size for x in like])
    return [piece.reshape(len(rows), *x.shape) for piece, x in zip(pieces, like, strict=True)]
