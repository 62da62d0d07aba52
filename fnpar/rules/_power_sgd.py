"""Sends each matrix as two thin factors."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnpar._checks import positive_int
from fnpar._trees import PerReplica
from fnpar.collectives import Axes, Counts, Mask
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
    that is less than half.

    Args:
        rank: The number of columns of each factor.
        combine: How the replicas' `M^T P` are combined: by their "mean" or by "adasum". As `P` is
            orthonormal, the latter is the Adasum of the replicas' approximations.
        min_size: Leaves with fewer values are sent whole.
        warmup_steps: This many exchanges at the start send everything.
        kernel: For "adasum", as for `fnpar.collectives.adasum`.
        stacked: For "adasum", as for `fnpar.collectives.adasum`. Each layer has its own factors.
    """
    options = {"min_size": min_size, "warmup_steps": warmup_steps}
    compressor = LowRank(
        rank=positive_int("rank", rank), combine=combine, kernel=kernel, stacked=stacked, **options
    )
    return compressor.rule(f"power_sgd(rank={rank})")


class Factored(NamedTuple):
    residual: PerReplica[jax.Array]
    factor: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class LowRank(Compressor):
    rank: int

    def pays_for(self, shape: tuple[int, ...]) -> bool:
        rows, columns = matrix_shape(shape)
        return 2 * (rows + columns) * min(self.rank, rows, columns) < rows * columns

    def init(self, shape: tuple[int, ...]) -> Factored:
        rows, columns = matrix_shape(shape)
        return Factored(own_zeros(rows, columns), jnp.zeros((columns, self.rank), jnp.float32))

    def pays_for_stack(self, shape: tuple[int, ...]) -> bool:
        return self.pays_for(shape[1:])

    def init_stack(self, shape: tuple[int, ...]) -> Factored:
        return jax.tree.map(
            lambda x: jnp.zeros((shape[0], *x.shape), x.dtype), self.init(shape[1:])
        )

    def exchange(
        self, leaves: Leaves, states: list[Any], step: jax.Array, axes: Axes, counts: Counts
    ) -> Exchanged:
        pairs = zip(leaves, states, strict=True)
        matrices = [x.reshape(s.residual.value.shape) + s.residual.value for x, s in pairs]
        with jax.named_scope("fnpar/left_factor"):
            starts = [_orthonormal(_revived(state.factor)) for state in states]
            sketches = list(map(_product, matrices, starts))
            if counts is not None:
                sketches = scaled(sketches, own_share(counts, axes))
            lefts = list(map(_orthonormal, packed_mean(sketches, axes)))
        with jax.named_scope("fnpar/right_factor"):
            own = [_product(m.mT, left) for m, left in zip(matrices, lefts, strict=True)]
            rights = self.reduce(own, axes, counts)
        results, states = [], []
        for leaf, matrix, left, mine, right in zip(
            leaves, matrices, lefts, own, rights, strict=True
        ):
            results.append(_product(left, right.mT).reshape(leaf.shape))
            states.append(Factored(PerReplica(matrix - _product(left, mine.mT)), right))
        return results, states


def _orthonormal(x: jax.Array) -> jax.Array:
    """By Householder reflections, which give orthonormal columns even where `x` lacks the rank."""
    return jnp.linalg.qr(x)[0]


def _revived(factor: jax.Array) -> jax.Array:
    """Draws the columns that are zero: at the start, and after a gradient of zero."""
    drawn = jax.random.normal(
        jax.random.key(0, impl="threefry2x32"), factor.shape[-2:], factor.dtype
    )
    return jnp.where((factor == 0).all(-2, keepdims=True), drawn, factor)
