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
from fnpar.kernels import KernelChoice
from fnpar.kernels import one_bit as one_bit_kernel
from fnpar.rules._base import Rule
from fnpar.rules._compressed import (
    Compressor,
    Exchanged,
    Leaves,
    Reduction,
    matrix_shape,
    own_zeros,
)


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
        if axes.size == 1:  # Nothing to send. A residual may be left from a run with more replicas.
            whole = [
                x + s.sender.value.reshape(x.shape) for x, s in zip(leaves, states, strict=True)
            ]
            return self.reduce(whole, axes, counts), jax.tree.map(jnp.zeros_like, states)
        axes.require_contiguous("A quantized rule")
        matrices = [x.reshape(_columns(x.shape)) for x in leaves]
        with jax.named_scope("fnpar/quantize"):
            sent = [self.encode(x, s.sender.value) for x, s in zip(matrices, states, strict=True)]
        with jax.named_scope("fnpar/all_to_all"):
            received = _deal([message for message, _ in sent], axes)
        with jax.named_scope("fnpar/reduce_owned"):
            decoded = [self.decode(m, len(x)) for m, x in zip(received, matrices, strict=True)]
            totals = self._reduce_owned(decoded, count_layers(leaves, axes.stacked), axes, counts)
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

    def _reduce_owned(
        self, decoded: Leaves, layers: tuple[int, ...], axes: Axes, counts: Counts
    ) -> Leaves:
        """From every replica's values of the columns that are owned on this device."""
        if self.combine == "mean":
            return [_sum_in_order(x) / axes.size for x in decoded]
        rows = [x.reshape(axes.size, -1) for x in decoded]
        sizes = tuple(x.shape[1] for x in rows)
        reducer = Reducer(self.kernel, axes.devices, layers=layers)
        block = reducer.block([lax.concatenate(rows, 1)], sizes, jnp.dtype("float32"))
        (row,) = reducer.reduce([block], plan(axes.size, 1)[0].reductions, counts)
        pairs = zip(split_columns(row, sizes), decoded, strict=True)
        return [flat.reshape(x.shape[1:]) for flat, x in pairs]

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class EightBit(Quantizer):
    """A row of scales, each a column's largest magnitude over 127, then four values a word."""

    def encode(self, x: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = x + residual
        scale = jnp.abs(x).max(0, keepdims=True) / 127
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


def _sum_in_order(rows: jax.Array) -> jax.Array:
    """Adds halves, so that the bits, and with them the next signs, do not depend on the layout."""
    while len(rows) > 1:
        half = len(rows) // 2
        rows = jnp.concatenate([rows[:half] + rows[half : 2 * half], rows[2 * half :]])
    return rows[0]


def _deal(messages: Leaves, axes: Axes) -> Leaves:
    """For each leaf, `[replicas, words, columns]`: all messages for this device's columns."""
    devices = axes.devices.size
    parts = [_cut(jnp.pad(m, ((0, 0), (0, -m.shape[1] % axes.size))), devices) for m in messages]
    packed = lax.concatenate([part.reshape(devices, -1) for part in parts], 1)
    outgoing = axes.local_rows(packed).reshape(axes.rows, devices, -1).swapaxes(0, 1)
    return _unpack(axes.devices.all_to_all(outgoing).reshape(axes.size, -1), [p[0] for p in parts])


def _collect(messages: Leaves, axes: Axes) -> Leaves:
    """For each leaf, the messages of all devices side by side."""
    packed = lax.concatenate([message.reshape(1, -1) for message in messages], 1)
    return list(map(_join, _unpack(axes.invariant(axes.devices.all_gather(packed)), messages)))


def _unpack(rows: jax.Array, like: Leaves) -> Leaves:
    pieces = split_columns(rows, [x.size for x in like])
    return [piece.reshape(len(rows), *x.shape) for piece, x in zip(pieces, like, strict=True)]
