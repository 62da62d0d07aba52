"""A pipeline: a scan over ticks inside a `shard_map` over the stages."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from fnpar._checks import positive_int
from fnpar._errors import UsageError
from fnpar._trees import PyTree, named_leaves
from fnpar.step.inputs import require_arrays
from fnpar.step.pipelines.layers import Held, Layer, Leaves, Remat, as_bits, flattened, from_bits
from fnpar.step.pipelines.schedule import Schedule


def pipeline(
    layer: Callable[..., PyTree],
    stacked_params: PyTree,
    x: PyTree,
    microbatches: int = 8,
    axis: str = "stage",
    *,
    repeats: int = 1,
    remat: Remat = False,
    key: jax.Array | None = None,
) -> PyTree:
    """`x` through a stack of layers, as `jax.lax.scan` gives it, in stages along a mesh axis.

    Split the leading axis of `stacked_params` over `axis`. Each stage then computes its own layers
    on one microbatch while the next works on the one before, and no stage's weights are gathered.
    The mesh's other axes go on splitting weights and activations within a stage. It works inside a
    step and under plain `jit`. Without such an axis, as in an export, one device runs all layers.

    >>> import jax.numpy as jnp, fnpar
    >>> fnpar.pipeline(lambda w, x: w * x + 1, jnp.array([2.0, 3.0]), jnp.arange(4.0), 2).tolist()
    [4.0, 10.0, 16.0, 22.0]

    S stages idle for (S - 1) / (R M + S - 1) of the time with M microbatches and R repeats, or
    longer if R > 1 and S does not divide M. An idle stage computes on zeros, which callbacks in
    `layer` see, but no result or gradient does. The microbatches' gradients add up in float32.

    Args:
        layer: `(params, x) -> x`, for one layer and one microbatch. It keeps shapes and dtypes,
            and sees the mesh's other axes as Auto ones.
        stacked_params: The layers in their order, along the leading axis of every leaf.
        x: The batch, along the leading axis of every leaf. For a mask, or a loss that layers add
            to, give a tuple or any other pytree: all its leaves travel with their microbatch.
        microbatches: Their number, which must divide the batch. Example `i` goes to microbatch
            `i % microbatches`, so a split batch stays where it is. Without the axis, a batch that
            does not divide, or is of symbolic size, runs whole.
        axis: The mesh axis of the stages.
        repeats: 1 is GPipe's schedule. More gives the circular one, in which a microbatch goes
            round the stages so many times, through shorter runs of layers. The stack stays in its
            order, so the stages first swap these runs, and swap their gradients back. That takes
            a second copy of a stage's share of the weights.
        remat: Whether the backward pass keeps only each layer's input, and computes the rest again;
            or one of `jax.checkpoint_policies`. A `jax.checkpoint` in `layer` counts for all of it.
        key: If given, `layer` takes a third argument: this key with the layer's number folded in,
            and then the microbatch's. NNX's streams in `stacked_params` differ by microbatch too.
            Any other key in there, or one that `layer` closes over, is the same for all
            microbatches, which would share their dropout masks.
    """
    layers, rows = _length(stacked_params, "stacked_params"), _length(x, "x")
    microbatches = positive_int("microbatches", microbatches)
    repeats = positive_int("repeats", repeats)
    if not (isinstance(remat, bool) or callable(remat)):
        raise UsageError(f"remat={remat!r} must be True, False or one of jax.checkpoint_policies.")
    mesh = _mesh_of((stacked_params, x))
    stages = mesh.shape.get(axis, 1)
    divides = isinstance(rows, int) and rows % microbatches == 0
    if stages == 1:
        schedule = Schedule(1, microbatches if divides else 1, 1)
    elif axis in mesh.manual_axes:
        raise UsageError(
            f"The axis {axis!r} belongs to the replicas or to a shard_map around the pipeline. "
            "Give the stages an axis of their own, such as fnpar.make_mesh(stage=2)."
        )
    elif not divides:
        divisors = [n for n in range(1, rows + 1) if rows % n == 0] if type(rows) is int else [1]
        raise UsageError(
            f"x has {rows} examples, which do not split into {microbatches} microbatches; use one "
            f"of {divisors}."
        )
    else:
        schedule = Schedule(stages, microbatches, repeats)
        schedule.require_layers(layers)

    like = stacked_params, x, [] if key is None else [key]
    traced, shared = _traced(layer, like, remat, schedule, mesh, axis)
    values, run = as_bits(x), functools.partial(_run, traced, schedule, axis)
    if mesh.explicit_axes:  # A partly manual `shard_map` would gather what they split.
        typed = [NamedSharding(mesh, jax.typeof(leaf).sharding.spec) for leaf in values]
        run = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=typed)
    return from_bits(jax.jit(run)(as_bits(stacked_params), shared, values), x)


def _traced(
    layer: Callable[..., PyTree],
    like: tuple[PyTree, PyTree, list[jax.Array]],
    remat: Remat,
    schedule: Schedule,
    mesh: AbstractMesh,
    axis: str,
) -> tuple[Layer, Leaves]:
    """The layer as it is inside a stage, and what else it reads."""
    manual = {axis: AxisType.Manual} if schedule.stages > 1 else {}
    inner = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto) | manual)
    weights, values, keys = map(as_bits, like)
    rows, count = values[0].shape[0] // schedule.microbatches, jax.ShapeDtypeStruct((), jnp.int32)
    shapes = (
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in keys],
        [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in weights],
        [jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype) for x in values],
    )
    try:
        with contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(inner):
            closed = jax.make_jaxpr(flattened(layer, *like))(*shapes, count, count)
    except (NotImplementedError, ValueError) as error:
        if not (mesh.explicit_axes and "Explicit" in str(error)):
            raise
        raise UsageError(
            "A pipeline's layer runs with Auto axes, so it cannot close over an array on a mesh "
            "with Explicit ones, nor use out_sharding=. Make the array part of x, write "
            f"jax.lax.with_sharding_constraint, or use fnpar.make_mesh. JAX says: {error}"
        ) from error
    return Layer.of(closed.jaxpr, remat), [*closed.consts, *keys]


def _run(
    layer: Layer,
    schedule: Schedule,
    axis: str,
    weights: Leaves,
    shared: Leaves,
    values: Leaves,
) -> Leaves:
    count = schedule.microbatches
    parts = [x.reshape(x.shape[0] // count, count, *x.shape[1:]).swapaxes(0, 1) for x in values]
    if schedule.stages == 1:
        parts = _stage(layer, schedule, axis, jnp.int32(0), weights, shared, parts)
    else:
        parts = _over_stages(layer, schedule, axis, weights, shared, parts)
    return [lax.collapse(x.swapaxes(0, 1), 0, 2) for x in parts]


def _over_stages(
    layer: Layer,
    schedule: Schedule,
    axis: str,
    weights: Leaves,
    shared: Leaves,
    parts: Leaves,
) -> Leaves:
    """What all stages get or give has a row for each, so that XLA adds up the rows itself.

    On a CPU it would abort at a `psum` of 16-bit floats, which a `shard_map`'s derivative has.
    """

    def for_each(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x, (schedule.stages, *jnp.shape(x)))

    def on_stage(weights: Leaves, own: Any) -> Leaves:
        stage, shared, parts = jax.tree.map(lambda x: x[0], own)
        results = _stage(layer, schedule, axis, stage, weights, shared, parts)
        is_last = stage == schedule.stages - 1
        return [jnp.where(is_last, x, jnp.zeros_like(x))[None] for x in results]

    numbers = jnp.arange(schedule.stages, dtype=jnp.int32)
    operands = weights, (numbers, *jax.tree.map(for_each, (shared, parts)))
    specs: Any = {"in_specs": PartitionSpec(axis), "out_specs": PartitionSpec(axis)}
    mesh = _mesh_of(operands)
    results = jax.shard_map(on_stage, mesh=mesh, **specs, axis_names={axis}, check_vma=False)
    return [x.sum(0).astype(x.dtype) for x in results(*operands)]


def _stage(
    layer: Layer,
    schedule: Schedule,
    axis: str,
    stage: jax.Array,
    weights: Leaves,
    shared: Leaves,
    parts: Leaves,
) -> Leaves:
    """All ticks of one stage. Only the last stage's results mean anything."""
    stages, repeats = schedule.stages, schedule.repeats
    stored = [x.reshape(repeats, len(x) // repeats, *x.shape[1:]) for x in weights]
    runs, others = Held.of([schedule.dealt(x, stage, axis) for x in stored]), Held.of(shared)
    ring = [(n, (n + 1) % stages) for n in range(stages - (repeats == 1))]

    def tick(arrived: Leaves, row: tuple[jax.Array, Leaves]) -> tuple[Leaves, Leaves]:
        turn = schedule.turn(row[0], stage)
        x = [jnp.where(turn.run == 0, *pair) for pair in zip(row[1], arrived, strict=True)]
        x = layer.run(runs, others, schedule.slot(turn.run), turn, x)
        return lax.ppermute(x, axis, ring) if ring else arrived, x

    rows = jnp.arange(schedule.ticks, dtype=jnp.int32), list(map(schedule.entering, parts))
    with jax.named_scope("fnpar/pipeline"):
        _, results = lax.scan(tick, [jnp.zeros_like(x[0]) for x in parts], rows)
    return list(map(schedule.leaving, results))


def _length(tree: PyTree, name: str) -> Any:
    require_arrays(tree, name)
    shapes = {f"{name}{path}": jnp.shape(x) for path, x in named_leaves(tree)}
    firsts = {shape[:1]: f"{path} has shape {shape}" for path, shape in shapes.items()}
    if len(firsts) != 1 or () in firsts or (0,) in firsts:
        what = "example" if name == "x" else "layer"
        raise UsageError(
            f"The arrays of {name} need one leading axis, with a row for each {what}, but "
            f"{' and '.join(firsts.values()) or 'there are none'}. Let the layer close over what "
            f"is the same for every {what}."
        )
    return next(iter(firsts))[0]


def _mesh_of(tree: PyTree) -> AbstractMesh:
    """That of the context, or else that of the arrays."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree)]
    current = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in (current, *meshes) if not mesh.empty), current)
