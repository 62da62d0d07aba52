"""Sends each matrix as two thin factors."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from fnpar._checks import positive_int
from fnpar._trees import PerReplica
from fnpar.collectives import Axes, Counts, Mask, Names, Part
from fnpar.kernels import KernelChoice
from fnpar.rules._base import Rule, scaled
from fnpar.rules._compressed import (
    Compressor,
    Exchanged,
    Leaves,
    Reduction,
    matrix_shape,
    own_share,
    own_zeros,
    packed_mean,
)

_product = functools.partial(jnp.matmul, precision="highest")


def power_sgd(
    rank: int = 4,
    *,
    combine: Reduction = "mean",
    min_size: int = 1024,
    warmup_steps: int = 0,
    kernel: KernelChoice = "auto",
    stacked: Mask = None,
) -> Rule:
    """PowerSGD (Vogels et al., arXiv:1905.13727): a step of power iteration in each exchange.

    With `M` a replica's leaf plus its residual, as a matrix with a column for each output unit:

        P = orthonormalize(mean(M Q));  Q = mean(M^T P);  the result is P Q^T

    `Q` is kept for the next exchange, and each replica keeps `M - P (M^T P)^T`. An n by m matrix
    costs two all-reduces, of `rank (n + m)` values in all. It is sent whole, as vectors are, unless
    that is less than half. The devices that split a matrix gather its factors, and each sends a
    share of them.

    Args:
        rank: The number of columns of each factor.
        combine: How the replicas' `M^T P` are combined: by their "mean" or by "adasum". As `P` is
            orthonormal, the latter is the Adasum of the replicas' approximations.
        min_size: Leaves with fewer values are sent whole.
        warmup_steps: This many exchanges at the start send everything.
        kernel: For "adasum", as for `fnpar.collectives.adasum`.
        stacked: As for `fnpar.collectives.adasum`. Each layer has its own factors.
    """
    options = {"min_size": min_size, "warmup_steps": warmup_steps}
    compressor = LowRank(
        rank=positive_int("rank", rank), combine=combine, kernel=kernel, stacked=stacked, **options
    )
    return compressor.rule(f"power_sgd(rank={rank})")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factored:
    residual: PerReplica[jax.Array]
    factor: jax.Array
    """Whole for each layer, since it is orthonormalized."""
    stacked: bool = dataclasses.field(metadata={"static": True})

    def specs(self, spec: PartitionSpec) -> Factored:
        return Factored(
            jax.tree.map(lambda _: spec, self.residual),
            jax.tree.map(lambda _: PartitionSpec(*spec[: self.stacked]), self.factor),
            self.stacked,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LowRank(Compressor):
    rank: int

    def pays_for(self, shape: tuple[int, ...]) -> bool:
        rows, columns = matrix_shape(shape)
        return 2 * (rows + columns) * min(self.rank, rows, columns) < rows * columns

    def init(self, part: Part) -> Factored:
        factor = jnp.zeros((*part.local[: part.stacked], part.shape[-1], self.rank), jnp.float32)
        return Factored(own_zeros(*part.local), factor, part.stacked)

    def exchange(
        self, leaves: Leaves, states: list[Any], step: jax.Array, axes: Axes, counts: Counts
    ) -> Exchanged:
        matrices = [
            (x + state.residual.value).reshape(*x.shape[: state.stacked], -1, x.shape[-1])
            for x, state in zip(leaves, states, strict=True)
        ]
        rows = [_Side(x, range(x.stacked, len(x.local) - 1)) for x in axes.parts]
        columns = [_Side(x, [len(x.local) - 1]) for x in axes.parts]
        with jax.named_scope("fnpar/left_factor"):
            starts = map(_Side.own, columns, (_orthonormal(_revived(x.factor)) for x in states))
            sketches = list(map(_Side.summed, columns, map(_product, matrices, starts)))
            if counts is not None:
                sketches = scaled(sketches, own_share(counts, axes))
            means = _in_shares(lambda x: packed_mean(x, axes), sketches, columns)
            lefts = [
                x.own(_orthonormal(x.whole(mean))) for x, mean in zip(rows, means, strict=True)
            ]
        with jax.named_scope("fnpar/right_factor"):
            own = list(map(_Side.summed, rows, map(_product, (x.mT for x in matrices), lefts)))
            rights = _in_shares(lambda x: self.reduce(x, axes, counts), own, rows)
        results, states = [], []
        for side, matrix, left, mine, right in zip(
            columns, matrices, lefts, own, rights, strict=True
        ):
            results.append(_product(left, right.mT).reshape(side.part.local))
            residual = (matrix - _product(left, mine.mT)).reshape(side.part.local)
            states.append(Factored(PerReplica(residual), side.whole(right), side.part.stacked))
        return results, states


@dataclasses.dataclass(frozen=True)
class _Side:
    """A matrix's rows or its columns, which are these `dimensions` of its leaf.

    A factor is `[length of the side, rank]`, with a leading axis of layers for a stack.
    """

    part: Part
    dimensions: Sequence[int]

    @property
    def names(self) -> Names:
        """The mesh axes that split it."""
        return sum((self.part.split[i] for i in self.dimensions), ())

    def summed(self, x: jax.Array) -> jax.Array:
        """Completes a product that ran along this side."""
        return lax.psum(x, self.names) if self.names else x

    def whole(self, factor: jax.Array) -> jax.Array:
        x = self._unfolded(factor, self.part.local)
        for axis, i in enumerate(self.dimensions, self.part.stacked):
            if self.part.split[i]:
                x = lax.all_gather(x, self.part.split[i], axis=axis, tiled=True)
        return lax.collapse(x, self.part.stacked, -1)

    def own(self, factor: jax.Array) -> jax.Array:
        x = self._unfolded(factor, self.part.shape)
        for axis, i in enumerate(self.dimensions, self.part.stacked):
            if self.part.split[i]:
                x = lax.dynamic_slice_in_dim(x, self.part.start(i), self.part.local[i], axis)
        return lax.collapse(x, self.part.stacked, -1)

    def share(self, x: jax.Array) -> jax.Array:
        """This device's share of each layer of what all the devices along this side have."""
        if not self.names:
            return x
        flat, ways = x.reshape(self.part.layers, -1), lax.axis_size(self.names)
        shares = jnp.pad(flat, ((0, 0), (0, -flat.shape[1] % ways))).reshape(len(flat), ways, -1)
        return lax.dynamic_index_in_dim(shares, lax.axis_index(self.names), 1, keepdims=False)

    def unshared(self, share: jax.Array, like: jax.Array) -> jax.Array:
        if not self.names:
            return share
        flat = lax.all_gather(share, self.names, axis=1, tiled=True)
        return flat[:, : like.size // len(flat)].reshape(like.shape)

    def _unfolded(self, factor: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        lengths = (shape[i] for i in self.dimensions)
        return factor.reshape(*factor.shape[:-2], *lengths, factor.shape[-1])


def _in_shares(exchange: Callable[[Leaves], Leaves], factors: Leaves, sides: list[_Side]) -> Leaves:
    """The devices along each side have the same factor, which should leave their replica once."""
    shares = exchange(list(map(_Side.share, sides, factors)))
    return list(map(_Side.unshared, sides, shares, factors))


def _orthonormal(x: jax.Array) -> jax.Array:
    """By Householder reflections, which give orthonormal columns even where `x` lacks the rank."""
    return jnp.linalg.qr(x)[0]


def _revived(factor: jax.Array) -> jax.Array:
    """Draws the columns that are zero: at the start, and after a gradient of zero."""
    drawn = jax.random.normal(
        jax.random.key(0, impl="threefry2x32"), factor.shape[-2:], factor.dtype
    )
    return jnp.where((factor == 0).all(-2, keepdims=True), drawn, factor)
