"""One replica's gradient, over microbatches and in the state's precision."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from fnpar import collectives
from fnpar._checks import positive_int
from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten, named_leaves
from fnpar.collectives import STEP_AXES
from fnpar.rules import ratio
from fnpar.step.inputs import require_like
from fnpar.step.metrics import can_wrap, mean_of_terms, weighted_terms
from fnpar.step.programs import bounds, note_combined, true_sum, weigh, with_own_streams
from fnpar.step.sharding import ways
from fnpar.step.state import TrainState, require_tables
from fnpar.strategies import agreed, is_linear, select, summed


class Gradients(NamedTuple):
    """The result of `fnpar.gradients`, whose last three fields are for `apply_gradients`."""

    loss: jax.Array
    aux: PyTree
    grads: PyTree
    weight: jax.Array | None
    model_state: PyTree


class TableGradients(NamedTuple):
    """The same, if it was given `tables`."""

    loss: jax.Array
    aux: PyTree
    grads: PyTree
    weight: jax.Array | None
    model_state: PyTree
    tables: dict[str, tuple[PyTree, PyTree]]


def gradients(
    loss_fn: Callable[..., Any],
    state: TrainState,
    batch: PyTree,
    *,
    microbatches: int = 1,
    count: Callable[[PyTree], jax.Array] | None = None,
    has_aux: bool = False,
    has_model_state: bool = False,
    tables: Mapping[str, PyTree] | None = None,
    shard: bool = False,
) -> Any:
    """Inside a step: the gradient of the mean loss over this replica's batch, a part at a time.

        result = fnpar.gradients(loss_fn, state, batch, microbatches=4)
        state = state.apply_gradients(result.grads, weight=result.weight)

    Parts are added up in float32 and nothing is exchanged, so there is one exchange for each update
    and a schedule counts updates. If the state has a `precision`, `loss_fn` gets the parameters in
    its compute type, and the loss scale is applied and taken out again.

    Args:
        loss_fn: `(params, microbatch, key) -> loss`, a mean over the microbatch's real examples.
            Each microbatch has a key of its own; a lone one has `state.key`.
        state: The step's state.
        batch: The step's batch, whose leading axis `microbatches` must divide.
        microbatches: The number of parts. Only one part's activations are alive at a time.
        count: From a microbatch to its number of real examples, if they differ. Parts are weighted
            by it, one with none is ignored even if its loss is NaN, and `weight` is the total.
        has_aux: `loss_fn` returns `(loss, aux)`; floats in `aux` are averaged, and integers added.
            A sum that outgrows its 32 bits keeps its true value in metrics, comparisons and floats.
        has_model_state: `loss_fn` takes the model state as a fourth argument and returns the new
            one last. Each microbatch gets it from the one before.
        tables: The ids to look up in each sparse table, with the batch's leading axis. `loss_fn`
            then takes `rows=`, a dict of the microbatch's rows in the compute type, and the result
            has one more field, `tables`, for `apply_gradients`. All parts share one lookup.
        shard: With `mean(..., shard_optimizer=True)`, each device adds up only its slice of the
            gradient, as in stage 2 of ZeRO. That takes a reduce-scatter for each part. `grads` is
            then the mean over all replicas, so it rules out `insight`, and a skipped update cannot
            tell which replica was at fault.
    """
    if not state.in_step:
        raise UsageError("fnpar.gradients works inside a step; use @fnpar.parallelize.")
    if shard:
        _require_shardable(state)
    parts = _split(batch, positive_int("microbatches", microbatches))
    rows = None if tables is None else _looked_up(state, tables, batch, microbatches)
    params, rows = (
        state.precision.cast((state.params, rows)) if state.precision else (state.params, rows)
    )
    scale = state.loss_scale.scale if state.loss_scale else None

    def scaled_loss(
        params: PyTree, rows: PyTree, part: PyTree, key: jax.Array, old: PyTree
    ) -> tuple[jax.Array, Any]:
        given = loss_fn if rows is None else functools.partial(loss_fn, rows=rows)
        loss, aux, model_state = _call(given, params, part, key, old, has_aux, has_model_state)
        return (loss if scale is None else loss * scale), (loss, aux, model_state)

    def of_all(grads: PyTree) -> PyTree:
        if not shard:
            return grads
        with state.layout.exchanging_shards():
            return summed(grads)

    def one(model_state: PyTree, part: PyTree, rows: PyTree, key: jax.Array) -> tuple[Any, ...]:
        part = state.layout.split_batch(part)
        differentiate = jax.grad(scaled_loss, (0, 1), has_aux=True)
        (grads, of_rows), (loss, aux, new) = differentiate(params, rows, part, key, model_state)
        require_like(new, model_state, "model_state", check_dtypes=False)
        weight = jnp.asarray(count(part), jnp.float32) if count else None
        if weight is None:
            grads = of_all(state.layout.like_params(jax.tree.map(_widened, grads)))
            terms: Any = None, weighted_terms((loss, aux), jnp.float32(1)), grads
            return select(True, new, model_state), terms, jax.tree.map(_widened, of_rows)
        if weight.shape:
            raise UsageError(f"count gave the shape {weight.shape}; return one number, their sum.")
        if shard:
            weigh(grads, weight)
        grads = of_all(state.layout.like_params(weighted_terms(grads, weight)))
        terms = weight, weighted_terms((loss, aux), weight), grads
        return select(weight > 0, new, model_state), terms, weighted_terms(of_rows, weight)

    if microbatches == 1:
        model_state, totals, of_rows = one(state.model_state, batch, rows, state.key)
    else:
        one = jax.jit(one)  # So that the loss is traced once.
        keys = jax.random.split(state.key, microbatches)
        each = parts, _split(rows, microbatches), keys
        first = jax.tree.map(lambda x: x[0], each)
        traced = one.trace(state.model_state, *first)
        zeros = jax.tree.map(jnp.zeros_like, traced.out_info[1])
        most = flatten(traced.out_info)[1].unflatten(bounds(traced.jaxpr))[1][1]

        def if_at_risk(term: jax.Array, most: float) -> jax.Array | None:
            return term if can_wrap(term) and most * microbatches >= 2**31 else None

        if shard:
            with state.layout.exchanging_shards():
                zeros = *zeros[:2], agreed(zeros[2])
        numbered = with_own_streams(one, state.model_state, *first)

        def add(carry: Any, inputs: Any) -> tuple[Any, PyTree]:
            model_state, terms, of_rows = numbered(inputs[0], carry[0], *inputs[1:])
            large = jax.tree.map(if_at_risk, terms[1], most)
            return (model_state, jax.tree.map(jnp.add, carry[1], terms)), (large, of_rows)

        turns = jnp.arange(microbatches), *each
        (model_state, totals), (large, of_rows) = lax.scan(add, (state.model_state, zeros), turns)
        totals = totals[0], jax.tree.map(_true_sum, totals[1], large), totals[2]
        of_rows = jax.tree.map(_rejoined, of_rows, rows)
    weight, reported, grads = totals

    def mean(totals: PyTree, *, of_replicas: bool = False) -> PyTree:
        totals = totals if scale is None else jax.tree.map(lambda x: x / scale, totals)
        if weight is None:
            return jax.tree.map(lambda x: x / (microbatches * state.replicas**of_replicas), totals)
        examples = collectives.sum(weight, STEP_AXES) if of_replicas else weight
        return jax.tree.map(lambda x: ratio(x, examples), totals)

    loss, aux = mean_of_terms(reported, jnp.float32(microbatches) if weight is None else weight)
    grads, of_rows = mean(grads, of_replicas=shard), mean(of_rows)
    if shard:
        note_combined(grads, weight)
    if tables is None:
        return Gradients(loss, aux, grads, weight, model_state)
    changes = {name: (ids, of_rows[name]) for name, ids in tables.items()}
    return TableGradients(loss, aux, grads, weight, model_state, changes)


def _require_shardable(state: TrainState) -> None:
    if "optimizer" not in state.strategy.sharded or not is_linear(state.strategy.rule):
        raise UsageError(
            f"A sharded gradient is the replicas' mean, but {state.strategy.name} needs each one's "
            "own, or keeps its optimizer whole. Use the strategy mean with shard_optimizer=True."
        )
    if state.accumulator:
        raise UsageError(
            "A batch that grows is to save exchanges, but shard=True has one for each microbatch. "
            "Leave that option out, or keep the batch fixed."
        )
    if state.insight:
        raise UsageError(
            "Insight compares the replicas' own gradients, which shard=True never holds. Create "
            "the state with insight=False."
        )


def _looked_up(state: TrainState, ids: Mapping[str, PyTree], batch: PyTree, parts: int) -> PyTree:
    require_tables(state, ids)
    rows = {name: state.tables[name].lookup(own) for name, own in ids.items()}
    lengths = {jnp.shape(x)[:1] for x in jax.tree.leaves(batch)}
    for path, leaf in named_leaves(rows):
        if parts > 1 and (leaf.ndim < 2 or leaf.shape[:1] not in lengths):
            raise UsageError(
                f"tables{path} reads rows of shape {leaf.shape}, which cannot be split into "
                "microbatches with the batch. Give ids whose leading axis is the batch's."
            )
    return rows


def _rejoined(parts: jax.Array, like: jax.Array) -> jax.Array:
    typed, join = jax.typeof(like).sharding, lambda x: x.reshape(like.shape)
    if not typed.mesh.explicit_axes:
        return join(parts)
    return jax.sharding.auto_axes(join, out_sharding=typed.spec)(parts)


def _call(
    loss_fn: Callable[..., Any],
    params: PyTree,
    part: PyTree,
    key: jax.Array,
    model_state: PyTree,
    has_aux: bool,
    has_model_state: bool,
) -> tuple[jax.Array, PyTree, PyTree]:
    result = loss_fn(params, part, key, *[model_state] * has_model_state)
    wanted = ["loss", *["aux"] * has_aux, *["model_state"] * has_model_state]
    values = result if isinstance(result, tuple) else (result,)
    if len(values) != len(wanted):
        raise TypeError(
            f"With has_aux={has_aux} and has_model_state={has_model_state}, loss_fn must return "
            f"({', '.join(wanted)}), but returned {len(values)} values."
        )
    named = {"aux": None, "model_state": model_state} | dict(zip(wanted, values, strict=True))
    loss = jnp.asarray(named["loss"])
    return loss.astype(jnp.promote_types(loss.dtype, "float32")), named["aux"], named["model_state"]


def _split(batch: PyTree, parts: int) -> PyTree:
    for path, leaf in named_leaves(batch):
        if parts > 1 and (not jnp.ndim(leaf) or len(leaf) % parts):
            size = len(leaf) if jnp.ndim(leaf) else 0
            divisors = [n for n in range(1, size + 1) if size % n == 0] or [1]
            raise UsageError(
                f"This replica's batch leaf {path} has {size} examples, which do not split into "
                f"{parts} microbatches; use one of {divisors}."
            )
    if parts == 1:
        return batch

    def cut(x: jax.Array) -> jax.Array:
        shape, typed = (parts, len(x) // parts, *x.shape[1:]), jax.typeof(x).sharding
        if not typed.mesh.explicit_axes:
            return x.reshape(shape)
        fits = shape[1] % ways(typed.spec[0], typed.mesh) == 0
        spec = PartitionSpec(None, typed.spec[0] if fits else None, *typed.spec[1:])
        return jax.sharding.auto_axes(lambda x: x.reshape(shape), out_sharding=spec)(x)

    return jax.tree.map(cut, batch)


def _true_sum(total: jax.Array, terms: jax.Array | None) -> jax.Array:
    return total if terms is None else true_sum(total, terms)


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
