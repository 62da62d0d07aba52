"""Rules that send a few bits a value, in CNTK's two stages with error feedback in both."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnpar._trees import PerReplica
from fnpar.collectives import Axes, Counts, Mask, Reducer, count_layers, plan, split_columns
from fnpar.kernels import KernelChoice, sum_rows
from fnpar.kernels import one_bit as one_bit_kernel
from fnpar.rules._base import Rule
from fnpar.rules._compressed import (
    Compressor,
    Exchanged,
    Leaves,
    Reduction,
    by_choice,
    matrix_shape,
    own_zeros,
)

# What agreeing on a column's scale adds to the words that a device deals out.
_SCALE_WORDS = 2


def one_bit(
    *,
    combine: Reduction = "mean",
    min_size: int = 1024,
    warmup_steps: int = 0,
    kernel: KernelChoice = "auto",
    stacked: Mask = None,
) -> Rule:
    """CNTK's 1-bit SGD (Seide et al., 2014): a sign for each value, two floats for each column.

    A column holds one output unit's values: a leaf's last axis numbers them. Each replica sends
    its columns, with its residual added, to the replicas that own them. An owner combines them,
    quantizes again with a residual of its own, and sends the result to all. With columns of R
    values, that is `4 R / (8 + 4 ceil(R / 32))` times fewer bytes than an all-reduce: 30 at 1,024.
    A device with very many replicas combines their values first, and a leaf with far fewer columns
    than there are replicas is sent as it is. So it never sends more than float32 would.

    Args:
        combine: How the decoded contributions are combined: by their "mean" or by "adasum".
        min_size: Leaves with fewer values are sent as they are.
        warmup_steps: This many exchanges at the start send everything as it is.
        kernel: As for `fnpar.collectives.adasum`.
        stacked: For "adasum", as for `fnpar.collectives.adasum`.
    """
    options = {"min_size": min_size, "warmup_steps": warmup_steps}
    return OneBit(combine=combine, kernel=kernel, stacked=stacked, **options).rule(
        "one_bit", uses_kernel=True
    )


class Residuals(NamedTuple):
    sender: PerReplica[jax.Array]
    owner: PerReplica[jax.Array]
    """The owned columns come first. There is room for half of all columns, the most that a replica
    can own, because `init` may not know the number of replicas."""


class Quantizer(Compressor):
    """The exchange, for any way to turn the columns of a matrix into columns of 32-bit words."""

    @abc.abstractmethod
    def encode(self, x: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The message for `x + residual`, and what it leaves out."""

    @abc.abstractmethod
    def decode(self, message: jax.Array, rows: int) -> jax.Array: ...

    @abc.abstractmethod
    def largest(self, message: jax.Array) -> jax.Array:
        """Rows of values, of which the largest in magnitude bounds the others of its column."""

    @abc.abstractmethod
    def words(self, rows: int) -> int:
        """The length of a column's message."""

    def pays_for(self, shape: tuple[int, ...]) -> bool:
        return _columns(shape)[0] > 2

    def pays_for_stack(self, shape: tuple[int, ...]) -> bool:
        return self.pays_for(shape) and _columns(shape)[0] % shape[0] == 0

    def init(self, shape: tuple[int, ...]) -> Residuals:
        rows, columns = _columns(shape)
        return Residuals(own_zeros(rows, columns), own_zeros(rows, -(-columns // 2)))

    def exchange(
        self, leaves: Leaves, states: list[Any], step: jax.Array, axes: Axes, counts: Counts
    ) -> Exchanged:
        def exchange(pays: bool, leaves: Leaves, states: list[Any], axes: Axes) -> Exchanged:
            return (self._in_stages if pays else self._whole)(leaves, states, axes, counts)

        pays = [self._always_pays(x.shape, axes.size) for x in leaves]
        return by_choice(pays, exchange, leaves, states, axes)

    def _always_pays(self, shape: tuple[int, ...], replicas: int) -> bool:
        """On any number of devices, since the result must not depend on that."""
        rows, columns = _columns(shape)
        words, padded = self.words(rows), columns + -columns % replicas

        def pays(here: int) -> bool:
            left = self._rows_left(here)
            dealt = min(here * words, left * rows + _SCALE_WORDS)
            return (dealt + words) * padded <= (left + 1) * rows * columns

        return replicas > 1 and all(pays(n) for n in range(1, replicas) if replicas % n == 0)

    def _rows_left(self, rows: int) -> int:
        """Of a device's replicas, once it has combined all that it can without the others."""
        return 1 if self.combine == "mean" else rows // (rows & -rows)

    def _whole(self, leaves: Leaves, states: list[Any], axes: Axes, counts: Counts) -> Exchanged:
        """Residuals may be left from a run with other replicas. They go out now."""

        def unsent(state: Residuals) -> jax.Array:
            sender, owner = state.sender.value, state.owner.value
            width = -(-sender.shape[1] // axes.size)
            if axes.size == 1:
                return sender
            spread = jnp.tile(owner[:, :width], -(-sender.shape[1] // width))[:, : sender.shape[1]]
            is_own = jnp.arange(sender.shape[1]) // width == axes.index()
            return sender + jnp.where(
                is_own, spread * (axes.size if self.combine == "mean" else 1), 0
            )

        whole = [x + unsent(s).reshape(x.shape) for x, s in zip(leaves, states, strict=True)]
        return self.reduce(whole, axes, counts), jax.tree.map(jnp.zeros_like, states)

    def _in_stages(
        self, leaves: Leaves, states: list[Any], axes: Axes, counts: Counts
    ) -> Exchanged:
        axes.require_contiguous("A quantized rule")
        matrices = [x.reshape(_columns(x.shape)) for x in leaves]
        with jax.named_scope("fnpar/quantize"):
            sent = [self.encode(x, s.sender.value) for x, s in zip(matrices, states, strict=True)]

        with jax.named_scope("fnpar/reduce_owned"):
            totals = self._reduce_owned([x for x, _ in sent], leaves, axes, counts)
            owned = [self._encode_owned(x, s, axes) for x, s in zip(totals, states, strict=True)]
        with jax.named_scope("fnpar/all_gather"):
            final = _collect([message for message, _ in owned], axes)
            results = [
                self.decode(message[:, : matrix.shape[1]], len(matrix)).reshape(leaf.shape)
                for message, matrix, leaf in zip(final, matrices, leaves, strict=True)
            ]
        pairs = zip(sent, owned, strict=True)
        return results, [Residuals(PerReplica(a), PerReplica(b)) for (_, a), (_, b) in pairs]

    def map_unsent(
        self, function: Callable[..., jax.Array], state: Residuals, *others: Residuals
    ) -> Residuals:
        """An owner's residual is of the result, and so goes out whatever the owner's weight."""
        senders = (x.sender for x in (state, *others))
        return state._replace(sender=jax.tree.map(function, *senders))

    def residual(self, state: Residuals) -> jax.Array:
        return state.sender.value.mean(0) + _owners_residual(state)

    def resize(self, state: Residuals | None, replicas: int) -> Residuals | None:
        if state is None:
            return None
        room = state.owner.value.shape[2]
        if replicas == 1:
            owner = jnp.zeros_like(state.owner.value[:1])
            return Residuals(PerReplica(self.residual(state)[None]), PerReplica(owner))
        stripes = _cut(_owners_residual(state), replicas)
        owner = jnp.pad(stripes, ((0, 0), (0, 0), (0, room - stripes.shape[2])))
        return Residuals(super().resize(state.sender, replicas), PerReplica(owner))

    def _reduce_owned(self, messages: Leaves, leaves: Leaves, axes: Axes, counts: Counts) -> Leaves:
        """The replicas' combined values in the columns that are owned on this device."""

        def reduce(is_early: bool, leaves: Leaves, messages: Leaves, axes: Axes) -> Exchanged:
            padded = [jnp.pad(x, ((0, 0), (0, -x.shape[1] % axes.size))) for x in messages]
            held = [axes.local_rows(x).reshape(axes.rows, *x.shape) for x in padded]
            held = held if is_early else _deal(held, axes)
            values = [
                self.decode(m, _columns(x.shape)[0]) for m, x in zip(held, leaves, strict=True)
            ]
            if self.combine == "mean":
                return _mean(values, list(map(self.largest, held)), is_early, axes), messages
            reducer = Reducer(self.kernel, layers=count_layers(leaves, axes.stacked))
            return _adasum(values, counts, reducer, is_early, axes), messages

        # Whether a device's replicas are combined before they travel, which then takes fewer bytes.
        is_early = [
            axes.devices.size > 1
            and axes.rows * len(m)
            > self._rows_left(axes.rows) * _columns(x.shape)[0] + _SCALE_WORDS
            for m, x in zip(messages, leaves, strict=True)
        ]
        return by_choice(is_early, reduce, leaves, messages, axes)[0]

    def _encode_owned(
        self, total: jax.Array, state: Residuals, axes: Axes
    ) -> tuple[jax.Array, jax.Array]:
        """The message for all columns owned on this device, and this replica's new residual."""
        rows, width = len(total), total.shape[1] // axes.rows
        held = axes.local_rows(state.owner.value[:, :width]).reshape(axes.rows, rows, width)
        message, residual = self.encode(total, _join(held))
        return message, state.owner.value.at[:, :width].set(axes.own_row(_cut(residual, axes.rows)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class OneBit(Quantizer):
    def encode(self, x: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
        return one_bit_kernel.quantize(x, residual, kernel=self.kernel)

    def decode(self, message: jax.Array, rows: int) -> jax.Array:
        return one_bit_kernel.decode(message, rows)

    def largest(self, message: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(message[..., :2, :], jnp.float32)

    def words(self, rows: int) -> int:
        return 2 + -(-rows // 32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EightBit(Quantizer):
    """A row of scales, each a column's largest magnitude over 127, then four values a word."""

    def encode(self, x: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = x + residual
        # By their bits, since a back end's largest float may pass over a NaN.
        largest = lax.bitcast_convert_type(jnp.abs(x), jnp.int32).max(0, keepdims=True)
        scale = lax.bitcast_convert_type(largest, jnp.float32) / 127
        codes = jnp.clip(jnp.round(x / jnp.where(scale > 0, scale, 1)), -127, 127)
        unsigned = jnp.pad((codes + 128).astype(jnp.uint32), ((0, -len(x) % 4), (0, 0)))
        a, b, c, d = unsigned.reshape(4, -1, x.shape[1])
        words = a | b << 8 | c << 16 | d << 24
        message = jnp.concatenate([lax.bitcast_convert_type(scale, jnp.uint32), words])
        return message, x - codes * scale

    def decode(self, message: jax.Array, rows: int) -> jax.Array:
        scale, words = (
            lax.bitcast_convert_type(message[..., :1, :], jnp.float32),
            message[..., 1:, :],
        )
        unsigned = jnp.concatenate([words >> shift & 255 for shift in (0, 8, 16, 24)], -2)
        return (unsigned[..., :rows, :].astype(jnp.float32) - 128) * scale

    def largest(self, message: jax.Array) -> jax.Array:
        return 127 * lax.bitcast_convert_type(message[..., :1, :], jnp.float32)

    def words(self, rows: int) -> int:
        return 1 + -(-rows // 4)


def _columns(shape: tuple[int, ...]) -> tuple[int, int]:
    """A vector is one column, unless it is so long that several owners should share it."""
    rows, columns = matrix_shape(shape)
    if min(rows, columns) > 1:
        return rows, columns
    size = math.prod(shape)
    lengths = [n for n in range(1024, 255, -1) if size % n == 0 and size > 4096]
    return (lengths[0], size // lengths[0]) if lengths else (size, 1)


def _cut(matrix: jax.Array, count: int) -> jax.Array:
    """`[count, rows, width]`: runs of columns, of which the last are filled with zeros."""
    padded = jnp.pad(matrix, ((0, 0), (0, -matrix.shape[1] % count)))
    return padded.reshape(len(matrix), count, -1).swapaxes(0, 1)


def _join(stripes: jax.Array) -> jax.Array:
    return stripes.swapaxes(0, 1).reshape(stripes.shape[1], -1)


def _owners_residual(state: Residuals) -> jax.Array:
    replicas, _, columns = state.sender.value.shape
    if replicas == 1:
        return jnp.zeros_like(state.sender.value[0])
    return _join(state.owner.value[:, :, : -(-columns // replicas)])[:, :columns]


def _mean(values: Leaves, largest: Leaves, is_early: bool, axes: Axes) -> Leaves:
    """Adds whole numbers, so that the bits, and with them the next signs, fit any layout.

    `values` are `[replicas, rows, columns]`, and `largest` bounds them in each column.
    """
    # The exponent's field of each float32, which is 255 unless it is finite.
    fields = [(lax.bitcast_convert_type(x, jnp.int32) >> 23 & 255).max((0, 1)) for x in largest]
    if is_early:
        fields = split_columns(axes.devices.max(jnp.concatenate(fields)), list(map(len, fields)))
    digits = 29 - (axes.size - 1).bit_length()

    def scale(field: jax.Array, sign: int) -> jax.Array:
        exponent = sign * jnp.clip(digits + 127 - field, -126, 126)
        return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)

    pairs = zip(values, fields, strict=True)
    totals = [sum_rows(jnp.round(x * scale(field, 1)).astype(jnp.int32)) for x, field in pairs]
    if is_early:
        totals = list(map(sum_rows, _deal([x[None] for x in totals], axes)))
        fields = [x.reshape(axes.devices.size, -1)[axes.devices.index()] for x in fields]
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
    """From this device's `[n, rows, columns]` to all devices' values in the columns owned here."""
    devices = axes.devices.size
    parts = [jnp.moveaxis(x.reshape(*x.shape[:2], devices, -1), 2, 0) for x in leaves]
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
