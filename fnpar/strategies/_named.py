"""The methods that have names: each picks a shape and a rule."""

from __future__ import annotations

import optax

from fnpar import rules
from fnpar.kernels import KernelChoice
from fnpar.strategies._base import Strategy
from fnpar.strategies._local import local
from fnpar.strategies._synchronous import synchronous


def mean(optimizer: optax.GradientTransformation) -> Strategy:
    """Plain data parallelism: the same as one device training on the whole batch."""
    return synchronous(optimizer, rules.mean())


def adasum(
    optimizer: optax.GradientTransformation,
    period: int = 1,
    outer: optax.GradientTransformation | None = None,
    *,
    kernel: KernelChoice = "auto",
    group_size: int = 1,
    bucket_bytes: int | None = None,
) -> Strategy:
    """Horovod's Adasum: each replica steps its own optimizer, and the steps are combined.

    Keep the learning rate that suits one replica. Weight decay is part of each replica's step, and
    Adasum scales it with the rest: up to the number of replicas, where their steps are orthogonal.

    `period` and `outer` are those of `local`; the other options, of `fnpar.collectives.adasum`.
    """
    rule = rules.adasum(kernel=kernel, group_size=group_size, bucket_bytes=bucket_bytes)
    return local(optimizer, rule, period, outer)
