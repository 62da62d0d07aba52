"""Rules that send every value: mean, sum and Adasum."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp

from fnpar import collectives, kernels
from fnpar._checks import positive_int
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.collectives import Axes, AxisName, Mask, require_floats, stacked_leaves
from fnpar.kernels import KernelChoice
from fnpar.rules._base import Rule, all_weights, ratio, scaled
from fnpar.rules._compressed import Reduction
from fnpar.rules._half import Half
from fnpar.rules._quantized import EightBit

Wire = Literal["bfloat16", "float16", "int8"]


def mean(
    *, wire: Wire | None = None, min_size: int = 1024, warmup_steps: int = 0, stacked: Mask = None
) -> Rule:
    """The mean of the replicas' trees, weighted by their weights. It costs one all-reduce.

    Args:
        wire: A narrower format to send. "bfloat16" and "float16" halve the bytes, by rounding;
            "float16" first scales each leaf into its range, which takes one more small round.
            "int8" quarters them, with a scale for each output unit and error feedback.
        min_size: With `wire`, leaves with fewer values are sent as they are.
        warmup_steps: With `wire`, this many exchanges at the start send everything as it is.
        stacked: As for `fnpar.collectives.adasum`. With `wire`, each layer counts as a leaf.
    """
    if wire is not None:
        return _narrowed(wire, "mean", min_size, warmup_steps, "auto", stacked)
    _require_no_warm_up(warmup_steps)

    def combine(
        tree: PyTree, state: PyTree, *, axis_name: AxisName, weight: jax.Array | None = None
    ) -> tuple[PyTree, PyTree]:
        if weight is None:
            return collectives.mean(tree, axis_name), state
        if all(jnp.result_type(x).itemsize >= 4 for x in jax.tree.leaves(tree)):
            # With nothing left to do after the all-reduce, XLA needs no second buffer.
            return collectives.sum(
                _by_weight(tree, weight, axis_name, jnp.sum)[0], axis_name
            ), state
        tree, weights = _by_weight(tree, weight, axis_name, jnp.max)
        undiluted = ratio(weights.max() * len(weights), weights.sum())
        return scaled(collectives.mean(tree, axis_name), undiluted), state

    def nothing(tree: PyTree, state: PyTree) -> PyTree:
        return jax.tree.map(jnp.zeros_like, tree)

    return Rule(name="mean", combine=combine, residual=nothing, by_slices=True, on_shards=True)


def sum() -> Rule:
    """The sum of the replicas' trees, each scaled by its weight over the largest weight."""

    def combine(
        tree: PyTree, state: PyTree, *, axis_name: AxisName, weight: jax.Array | None = None
    ) -> tuple[PyTree, PyTree]:
        if weight is not None:
            tree, _ = _by_weight(tree, weight, axis_name, jnp.max)
        return collectives.sum(tree, axis_name), state

    return Rule(name="sum", combine=combine, by_slices=True, on_shards=True)


def adasum(
    *,
    kernel: KernelChoice = "auto",
    group_size: int = 1,
    bucket_bytes: int | None = None,
    stacked: Mask = None,
    wire: Wire | None = None,
    min_size: int = 1024,
    warmup_steps: int = 0,
) -> Rule:
    """Adasum of the replicas' trees, as `fnpar.collectives.adasum` computes it.

    Equal trees give that tree whatever their weights. Orthogonal ones give their sum, each scaled
    by its weight over the largest weight. With a `group_size`, a group counts as its weighted mean,
    and weighs as much as its replicas together.

    `kernel`, `group_size`, `bucket_bytes` and `stacked` are as in `fnpar.collectives.adasum`, and
    the other arguments as in `mean`. `wire` does not work with `group_size` or `bucket_bytes`.
    """
    kernels.require_known(kernel)
    positive_int("group_size", group_size)
    if bucket_bytes is not None:
        positive_int("bucket_bytes", bucket_bytes)
    if wire is not None:
        if group_size > 1 or bucket_bytes:
            raise UsageError(
                f"wire={wire!r} has an exchange of its own, without group_size or bucket_bytes. "
                "For groups: rules.two_level(rules.mean(), rules.adasum(wire=...), group_size=)."
            )
        narrowed = _narrowed(wire, "adasum", min_size, warmup_steps, kernel, stacked)
        return dataclasses.replace(narrowed, adasum_group=1)
    _require_no_warm_up(warmup_steps)

    def init(tree: PyTree) -> PyTree:
        stacked_leaves(stacked, tree)  # Refuses a mask that does not fit, before the first step.
        return ()

    def combine(
        tree: PyTree, state: PyTree, *, axis_name: AxisName, weight: jax.Array | None = None
    ) -> tuple[PyTree, PyTree]:
        combined = collectives.adasum(
            tree,
            axis_name,
            kernel,
            group_size=group_size,
            bucket_bytes=bucket_bytes,
            weight=weight,
            stacked=stacked,
        )
        return combined, state

    name = "adasum" if group_size == 1 else f"adasum(group_size={group_size})"
    return Rule(
        name=name,
        init=init,
        combine=combine,
        on_shards=True,
        kernel=kernel,
        adasum_group=group_size,
        stacked=stacked,
    )


def _narrowed(
    wire: Wire,
    combine: Reduction,
    min_size: int,
    warmup_steps: int,
    kernel: KernelChoice,
    stacked: Mask,
) -> Rule:
    if wire not in get_args(Wire):
        raise UsageError(f"wire={wire!r} must be one of {get_args(Wire)}, or None.")
    narrow = EightBit if wire == "int8" else functools.partial(Half, dtype=wire)
    compressor = narrow(
        combine=combine,
        min_size=min_size,
        warmup_steps=warmup_steps,
        kernel=kernel,
        stacked=stacked,
    )
    return compressor.rule(wire, conserves=wire == "int8")


def _require_no_warm_up(warmup_steps: int) -> None:
    if warmup_steps:
        raise UsageError(f"warmup_steps={warmup_steps} delays a narrower format; give wire= too.")


def _by_weight(
    tree: PyTree, weight: jax.Array, axis_name: AxisName, whole: Callable[[jax.Array], jax.Array]
) -> tuple[PyTree, jax.Array]:
    """`tree` scaled by its weight over the `whole` of the weights, and all the weights."""
    axes = Axes.of(axis_name)
    # Scaling would make these two mistakes invisible to the collective.
    require_floats(tree, "A weighted rule", complex_too=True)
    axes.require_varying(tree)
    weights = all_weights(weight, axes)
    return scaled(tree, ratio(jnp.asarray(weight, jnp.float32), whole(weights))), weights
