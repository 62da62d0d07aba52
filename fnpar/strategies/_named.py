"""The methods that have names: each picks a shape and a rule."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from fnpar import rules
from fnpar._checks import fraction, is_number, step_count
from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten
from fnpar.collectives import WHOLE_LEAVES, Axes, AxisName, Mask, stacked_leaves, sum_over_layers
from fnpar.kernels import KernelChoice
from fnpar.rules import Rule
from fnpar.strategies._base import Strategy, Update, as_optimizer
from fnpar.strategies._local import Period, Safeguard, build, diloco_outer
from fnpar.strategies._synchronous import synchronous


def mean(optimizer: optax.GradientTransformation, *, shard_optimizer: bool = False) -> Strategy:
    """Plain data parallelism: the same as one device training on the whole batch.

    `shard_optimizer` is as for `synchronous`.
    """
    return synchronous(optimizer, rules.mean(), shard_optimizer=shard_optimizer)


def adasum(
    optimizer: optax.GradientTransformation,
    period: int = 1,
    outer: optax.GradientTransformation | None = None,
    *,
    trust: float | Literal[False] | None = 0.04,
    kernel: KernelChoice = "auto",
    group_size: int = 1,
    bucket_bytes: int | None = None,
    stacked: Mask = None,
    shard_optimizer: bool = False,
) -> Strategy:
    """Adasum: each replica steps its own optimizer, and the steps are combined.

    Keep the learning rate, the warm-up and the weight decay that suit one replica.

    A safeguard keeps the long steps stable, layer by layer. Let `a` be Adasum's result, `m` a
    moving average of the earlier ones, and `s` the root mean square of the lengths of the replicas'
    own steps, by their weights. The step leads, which makes up for the lag of a momentum:

        step = a + 4 max(cos(a, m), 0) max(1 - s / |a|, 0) (a - m)        m <- (m + a) / 2

    The lead is cut back where it would leave less than `s` in the direction of `a`. The step is
    then shortened to at most `max(trust sqrt(period) |parameters|, s)`, before any `outer`
    optimizer sees it. So replicas that agree still take one replica's step. `m` is split like the
    parameters, and is kept in bfloat16 for float32 leaves of at least 2**20 values. A `replace`
    of a parameter clears its `m`.

    `period`, `outer` and `shard_optimizer` are those of `local`, and the last splits `m` too. The
    other options are those of `fnpar.collectives.adasum`.
    For a model that scans over its layers, mark their leaves with `stacked`.

    Args:
        trust: The share of a layer's norm that one step may move it by. None, or in a config
            `false`, turns the whole safeguard off, which gives Horovod's method exactly. A
            checkpoint that was saved without the safeguard goes on without it.
    """
    rule = rules.adasum(
        kernel=kernel, group_size=group_size, bucket_bytes=bucket_bytes, stacked=stacked
    )
    schedule, safeguard = Period(step_count("period", period, least=1)), None
    if trust is not None and trust is not False:
        _require_positive("trust", trust)
        safeguard = Safeguard(float(trust) * math.sqrt(period), stacked)
    fixed = None if outer is None else as_optimizer(outer, "outer")
    return build(
        optimizer, rule, schedule, lambda _: fixed, safeguard=safeguard, is_sharded=shard_optimizer
    )


def one_bit_sgd(
    optimizer: optax.GradientTransformation,
    *,
    min_size: int = 1024,
    warmup_steps: int = 0,
    kernel: KernelChoice = "auto",
    stacked: Mask = None,
) -> Strategy:
    """CNTK's 1-bit SGD: gradients travel as `rules.one_bit`, which describes the options."""
    rule = rules.one_bit(
        min_size=min_size, warmup_steps=warmup_steps, kernel=kernel, stacked=stacked
    )
    return synchronous(optimizer, rule)


def power_sgd(
    optimizer: optax.GradientTransformation,
    rank: int = 4,
    *,
    min_size: int = 1024,
    warmup_steps: int = 0,
    stacked: Mask = None,
) -> Strategy:
    """PowerSGD: gradients travel as `rules.power_sgd`, which describes the options."""
    rule = rules.power_sgd(rank, min_size=min_size, warmup_steps=warmup_steps, stacked=stacked)
    return synchronous(optimizer, rule)


def dgc(
    learning_rate: optax.ScalarOrSchedule,
    momentum: float = 0.9,
    sparsity: float | Sequence[float] = 0.999,
    *,
    nesterov: bool = False,
    clip_norm: float | None = None,
    weight_decay: float = 0.0,
    ramp_steps: int | None = None,
    min_size: int = 1024,
    warmup_steps: int = 0,
    stacked: Mask = None,
) -> Strategy:
    """Paddle's Deep Gradient Compression (Lin et al., arXiv:1712.01887).

    Each replica clips its gradient, adds weight decay and applies momentum; `rules.top_k`, which
    describes the other options, sends the largest values; and plain SGD applies their mean. It
    takes a learning rate and not an optimizer, because momentum must not be applied again.

    Args:
        clip_norm: Each layer of a replica's gradient is clipped to this times the square root of
            the number of replicas, so that a mean of independent gradients has about this norm.
        weight_decay: The factor of the L2 term that is added after clipping.
    """
    if isinstance(learning_rate, optax.GradientTransformation):
        raise TypeError(
            "dgc takes a learning rate or a schedule, not an optimizer: it applies momentum "
            "itself, before it selects. For another, use synchronous(optimizer, rules.top_k(...))."
        )
    if clip_norm is not None:
        _require_positive("clip_norm", clip_norm)
    if weight_decay:
        _require_positive("weight_decay", weight_decay)
    rule = rules.top_k(
        sparsity,
        ramp_steps=ramp_steps,
        momentum=momentum,
        nesterov=nesterov,
        min_size=min_size,
        warmup_steps=warmup_steps,
        stacked=stacked,
    )
    plain = synchronous(optax.sgd(learning_rate), rule)

    def update(
        grads: PyTree, state: PyTree, params: PyTree, *, axis_name: AxisName, **others: Any
    ) -> Update:
        if clip_norm is not None:
            limit = clip_norm * math.sqrt(Axes.of(axis_name).size)
            grads = _clipped(grads, limit, stacked)
        if weight_decay:
            grads, _ = optax.add_decayed_weights(weight_decay).update(
                grads, optax.EmptyState(), params
            )
        return plain.update(grads, state, params, axis_name=axis_name, **others)

    return dataclasses.replace(plain, name=f"dgc({rule.name})", update=update)


def local_sgd(
    optimizer: optax.GradientTransformation,
    period: int,
    *,
    warmup_steps: int = 0,
    adaptive: bool = False,
    learning_rate: optax.ScalarOrSchedule = 1.0,
    rule: Rule | None = None,
) -> Strategy:
    """Paddle's local SGD: replicas train on their own, and average every `period` steps.

    Args:
        warmup_steps: The replicas sync after each of this many first steps.
        adaptive: The period starts at `period`, k0, and after each sync becomes
            `clip(ceil(sqrt(k0 (lr0 / lr) (loss / loss0))), 1, 16)`, where 0 marks the first step.
            The step must then call `apply_gradients(..., value=loss)`.
        learning_rate: For that formula, the optimizer's schedule, if it has one.
        rule: What combines the displacements, in place of the mean.
    """
    warmup_steps = step_count("warmup_steps", warmup_steps)
    schedule = Period(step_count("period", period, least=1), warmup_steps, adaptive, learning_rate)
    return build(optimizer, rule or rules.mean(), schedule)


def bmuf(
    optimizer: optax.GradientTransformation,
    period: int,
    *,
    block_momentum: float | None = None,
    block_learning_rate: float = 1.0,
    nesterov: bool = True,
    form: Literal["paper", "cntk"] = "paper",
    reset_optimizer: bool = True,
    rule: Rule | None = None,
    shard_optimizer: bool = False,
) -> Strategy:
    """Block momentum (Chen and Huo, 2016): local steps, with momentum on their mean displacement.

    With N replicas, mean displacement `d`, block momentum `m` and rate `z`, `v <- m v + d`, and the
    parameters move by

        paper:  z (d + m v)                 without `nesterov`:  z v
        cntk:   z N (1 - m) (1 + m) v                            z N (1 - m) v

    CNTK never takes its look-ahead back, so in the long run it moves `1 + m` times as far.

    Args:
        block_momentum: By default `1 - 1 / N`.
        reset_optimizer: Whether each sync clears the local optimizers' state, except for schedules,
            noise, gradients that are being accumulated and a schedule-free optimizer's average.
            `madgrad` and `momo_adam`, whose sums depend on their schedule, are left as they are.
        rule: What combines the displacements, in place of the mean.
        shard_optimizer: Splits `v` over the devices, as for `local`.
    """
    if form not in ("paper", "cntk"):
        raise UsageError(f'form={form!r} must be "paper" or "cntk".')
    if block_momentum is not None:
        fraction("block_momentum", block_momentum)
    _require_positive("block_learning_rate", block_learning_rate)

    def outer(replicas: int) -> optax.GradientTransformation:
        momentum = 1 - 1 / replicas if block_momentum is None else block_momentum
        if form == "paper":
            return optax.sgd(block_learning_rate, momentum, nesterov)
        gain = replicas * (1 - momentum) * (1 + momentum if nesterov else 1)
        return optax.sgd(block_learning_rate * gain, momentum)

    schedule = Period(step_count("period", period, least=1))
    name = "bmuf" if form == "paper" else "cntk_bmuf"
    rule = rule or rules.mean()
    return build(
        optimizer,
        rule,
        schedule,
        outer,
        reset_optimizer=reset_optimizer,
        name=name,
        is_sharded=shard_optimizer,
    )


def diloco(
    optimizer: optax.GradientTransformation,
    period: int,
    outer: optax.GradientTransformation | None = None,
    *,
    rule: Rule | None = None,
    shard_optimizer: bool = False,
) -> Strategy:
    """DiLoCo (Douillard et al., arXiv:2311.08105): local steps, then an outer optimizer's.

    Args:
        outer: By default SGD with Nesterov momentum of 0.9. Its rate is 0.4, 0.6, 0.6 and 0.8 on 1,
            2, 4 and 8 or more replicas, and linear between those. Charles et al. (arXiv:2503.09799)
            find these best on up to 8 replicas, for models from 335M parameters.
        rule: What combines the displacements, in place of the mean.
        shard_optimizer: Splits the state of `outer` over the devices, as for `local`.
    """
    fixed = None if outer is None else as_optimizer(outer, "outer")
    return build(
        optimizer,
        rule or rules.mean(),
        Period(step_count("period", period, least=1)),
        lambda replicas: fixed or diloco_outer(replicas),
        name="diloco",
        is_sharded=shard_optimizer,
    )


def sparse_loco(
    optimizer: optax.GradientTransformation,
    period: int,
    outer: optax.GradientTransformation | None = None,
    *,
    sparsity: float = 63 / 64,
    chunk: int = 4096,
    bits: int | None = 2,
    decay: float = 0.95,
    min_size: int = 1024,
    stacked: Mask = None,
) -> Strategy:
    """SparseLoCo (Sarfi et al., arXiv:2508.15706): local steps, of which little is sent.

    At a sync each replica adds its displacement to a residual that has decayed, and sends the
    largest values of each chunk of it, in a few bits. The residual takes the place of DiLoCo's
    outer momentum. `rules.top_k` describes the options. With their defaults, a replica's message is
    195 times smaller than the float32 parameters.

    Args:
        outer: By default the mean of the messages is added as it is. That mean is over all
            replicas, of which few send the same position, so try `optax.sgd` at rates above 1.
    """
    rule = rules.top_k(
        sparsity, chunk=chunk, bits=bits, decay=decay, min_size=min_size, stacked=stacked
    )
    fixed = None if outer is None else as_optimizer(outer, "outer")
    schedule = Period(step_count("period", period, least=1))
    return build(optimizer, rule, schedule, lambda _: fixed, name="sparse_loco")


def _clipped(grads: PyTree, limit: float, stacked: Mask) -> PyTree:
    """An infinite value becomes NaN, so the update is still skipped."""

    def squares(x: jax.Array, is_stack: bool) -> jax.Array:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        return jnp.square(wide).sum(tuple(range(is_stack, x.ndim)), keepdims=True)

    (leaves, structure), marks = flatten(grads), stacked_leaves(stacked, grads)
    with jax.named_scope(WHOLE_LEAVES):
        sums = sum_over_layers(list(map(squares, leaves, marks)), marks)
    pairs = zip(leaves, map(jnp.sqrt, sums), strict=True)
    return structure.unflatten(
        (x * (limit / jnp.maximum(norm, limit))).astype(x.dtype) for x, norm in pairs
    )


def _require_positive(name: str, value: Any) -> None:
    if not is_number(value) or not 0 < float(value) < math.inf:
        raise UsageError(f"{name}={value!r} must be a finite number above 0.")
