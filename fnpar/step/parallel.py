"""Turns a step written for one replica into a compiled step over all of them."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from fnpar._errors import UsageError
from fnpar._trees import PerReplica, PyTree, flatten, named_leaves
from fnpar.cluster import agreement, watchdog
from fnpar.sparse import is_stored, require_32_bits
from fnpar.step import inputs
from fnpar.step.layout import Layout, nearest_multiples, place
from fnpar.step.metrics import Unreduced, exact, reduce_metrics, unmarked
from fnpar.step.programs import is_stream
from fnpar.step.replicate import Mapped, map_replicas
from fnpar.step.state import (
    enter,
    is_state,
    leave,
    map_states,
    noting_strays,
    require_in_range,
    states_in,
    with_row_numbers,
)

StepFunction = Callable[..., tuple[Any, Any]]

# JAX dispatches without bound, and its CPU back end can deadlock on a long queue of collectives.
# Each step has a queue of its own, so there it is only long enough to keep the devices busy.
_IN_FLIGHT_ON_CPU, _IN_FLIGHT = 2, 8


@overload
def parallelize(
    step: StepFunction, /, *, static_argnames: str | Iterable[str] = (), donate: bool = True
) -> ParallelStep: ...


@overload
def parallelize(
    *, static_argnames: str | Iterable[str] = (), donate: bool = True
) -> Callable[[StepFunction], ParallelStep]: ...


def parallelize(
    step: StepFunction | None = None,
    /,
    *,
    static_argnames: str | Iterable[str] = (),
    donate: bool = True,
) -> ParallelStep | Callable[[StepFunction], ParallelStep]:
    """Compiles `step(state, batch, *args, **kwargs) -> (state, metrics)` for all replicas.

    Write the step for one replica. Replica r gets the r-th slice of the leading axis of each leaf
    of `batch`, and all get the other arguments whole. `state` is a `TrainState`, or a pytree of
    them on one mesh.

    Float metrics come back as means in at least float32, weighted as in `apply_gradients`. Integers
    and booleans come back as sums, and values wrapped in `fnpar.PerReplica` come back stacked.
    A sum that does not fit in 32 bits comes back as a NumPy int64, or under an outer `jit` as the
    nearest value that fits. To find out, a call waits for the step, unless the metric is a constant
    or a count of booleans. On CPUs it also waits if a sparse table's row numbers must be checked.

    Other calls return before they have run, but at most eight are queued. On CPUs it is two,
    because a long queue can deadlock that back end.

    Args:
        step: The function. Without it, `parallelize` returns a decorator.
        static_argnames: Arguments that are Python values; each new value compiles the step again.
        donate: Whether the new state reuses the memory of the old, which is then deleted.
    """
    names = (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames)
    if step is None:
        return functools.partial(ParallelStep, static_argnames=names, donate=donate)
    return ParallelStep(step, static_argnames=names, donate=donate)


@dataclasses.dataclass(frozen=True)
class _Program:
    """The step for one kind of state and one value of the static arguments."""

    jitted: Any
    layout: Layout
    shardings: list[Any]
    compiled_for: set[Any] = dataclasses.field(default_factory=set)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Splits:
    """How the leaves of the batch and the other arguments are split, which tracers do not say."""

    specs: tuple[PartitionSpec, ...]


class _Done(NamedTuple):
    """Outputs that the next step is not given, and so does not delete."""

    step: jax.Array
    strays: list[jax.Array]


class ParallelStep:
    """What `parallelize` returns: call it like the step, or `lower` it like a jitted function."""

    def __init__(
        self,
        step: StepFunction,
        *,
        static_argnames: tuple[str, ...],
        donate: bool,
        reduces_metrics: bool = True,
    ) -> None:
        functools.update_wrapper(self, step)
        self._step = step
        self._donate = donate
        self._static_argnames = static_argnames
        self._reduces_metrics = reduces_metrics
        self._waits_for_sums = True
        self._static = _static_slots(step, static_argnames)
        self._programs: dict[Any, _Program] = {}
        self._in_flight: collections.deque[_Done] = collections.deque()

    def __call__(self, state: Any, batch: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        program, arguments = self._prepare(state, batch, args, kwargs)
        with program.layout.context():
            return self._run(program, arguments)

    @functools.cached_property
    def _unreduced(self) -> ParallelStep:
        names, donate = self._static_argnames, self._donate
        return ParallelStep(self._step, static_argnames=names, donate=donate, reduces_metrics=False)

    def _run(self, program: _Program, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
        leaves, structure = flatten(arguments[1:])
        form = structure, tuple(map(jax.typeof, leaves))
        if form in program.compiled_for:
            with watchdog.waiting():
                state, metrics, done = program.jitted(*arguments)
                self._bound_queue(done, state)
        else:
            if jax.process_count() > 1:
                _require_same_program(program, arguments)
            with watchdog.excused("running a step for the first time"), watchdog.waiting():
                state, metrics, done = program.jitted(*arguments)
                program.compiled_for.add(form)
                self._bound_queue(done, state)
        watchdog.beat(None if isinstance(done.step, jax.core.Tracer) else done.step)
        with watchdog.waiting():
            return state, exact(metrics) if self._waits_for_sums else metrics

    def _bound_queue(self, done: _Done, state: Any) -> None:
        if isinstance(done.step, jax.core.Tracer):
            return
        self._in_flight.append(done)
        on_cpu = jax.default_backend() == "cpu"
        most = _IN_FLIGHT_ON_CPU if on_cpu else _IN_FLIGHT
        if done.strays and on_cpu and self._waits_for_sums:
            most = 1
        while len(self._in_flight) >= most:
            oldest = self._in_flight.popleft()
            try:
                oldest.step.block_until_ready()
            except (RuntimeError, ValueError):
                # An earlier call failed. If this one went on from it, it has the same error.
                self._in_flight.clear()
                done.step.block_until_ready()
            else:
                if any(np.asarray(note)[0] for note in oldest.strays):
                    self._in_flight.clear()
                    require_in_range(state)

    def trace(self, state: Any, batch: Any, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As `jax.jit(...).trace`: its `lower` takes `lowering_platforms`. Shapes will do."""
        program, arguments = self._prepare(state, batch, args, kwargs)
        with program.layout.context():
            return program.jitted.trace(*arguments)

    def lower(self, state: Any, batch: Any, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The step lowered for these arguments, or their shapes, without running it."""
        return self.trace(state, batch, *args, **kwargs).lower()

    def _prepare(
        self, state: Any, batch: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_Program, tuple[Any, ...]]:
        """Finds the program, and places the arguments so that JAX sees one signature for them."""
        positional = {f"args[{i}]": value for i, value in enumerate(args)}
        others = {**positional, **kwargs}
        static = tuple((key, others.pop(key)) for key in self._static if key in others)
        leaves, structure = flatten(state)
        key = structure, len(args), tuple((name, type(value), value) for name, value in static)
        try:
            program = self._programs.get(key)
        except TypeError as error:
            raise TypeError(
                f"Static arguments must be hashable, but got {dict(static)}."
            ) from error
        if program is None:
            program = self._programs[key] = self._build(state, tuple(positional), dict(static))
        layout = program.layout
        _require_splittable(batch, layout.replicas)
        _require_placeable(others)
        require_32_bits(batch, "Batch leaf")
        require_32_bits(others, "The argument")
        if isinstance(leaves[0], jax.Array) and _is_deleted(leaves[0]):
            raise UsageError(
                "This state was donated to an earlier step, which deleted it. Go on from the state "
                "that the step returned, or use fnpar.parallelize(donate=False)."
            )
        shardings = (
            jax.tree.map(lambda x: layout.for_argument(x, is_batch=True), batch),
            jax.tree.map(lambda x: layout.for_argument(x, is_batch=False), others),
        )
        return program, (
            structure.unflatten(map(place, leaves, program.shardings)),
            *jax.tree.map(place, (batch, others), shardings),
            _Splits(tuple(x.spec for x in jax.tree.leaves(shardings))),
        )

    def _build(self, state: Any, positional: tuple[str, ...], static: dict[str, Any]) -> _Program:
        layout = _common_layout(state)

        def one_replica(tree: Any, batch: Any, replica: jax.Array) -> Any:
            before, others = tree
            others = {**others, **static}
            args = [others.pop(key) for key in positional]
            entered = map_states(lambda state: enter(state, replica, batch), before)
            after, metrics = _checked_result(self._step(entered, batch, *args, **others), entered)
            own = Unreduced.of(metrics, _weight_of(after))
            return noting_strays(map_states(leave, after)), PerReplica(own)

        def all_replicas(state: Any, batch: Any, others: Any, splits: _Splits) -> Any:
            of_batch, of_others = flatten((batch, others))[1].unflatten(splits.specs)
            specs = (jax.tree.map(lambda x: x.spec, shardings), of_others), of_batch
            # A key that is an argument is the user's to share, unless it is part of a stream.
            fixed = (
                jax.tree.map(lambda _: False, state),
                jax.tree.map(
                    lambda node: jax.tree.map(lambda _: not is_stream(node), node),
                    others,
                    is_leaf=is_stream,
                ),
            )
            steps = jnp.stack([one.step for one in states_in(state)]).sum()
            mapped = Mapped(
                one_replica, layout, (state, others), batch, specs=specs, step=steps, fixed=fixed
            )
            state, metrics = mapped()
            if self._reduces_metrics:
                bounds = mapped.bounds()[1].value
                reduced = map_replicas(
                    lambda x, *_: reduce_metrics(x.value, bounds), layout, metrics
                )
                metrics = unmarked(reduced)
            strays = [table.stray + 0 for table in with_row_numbers(state)]
            return state, metrics, _Done(states_in(state)[0].step + 0, strays)

        all_replicas.__name__ = getattr(self._step, "__name__", "step")
        shardings = map_states(lambda one: one.layout.shardings(one), state)
        jitted = jax.jit(
            all_replicas,
            out_shardings=(shardings, None, layout.replicated),
            donate_argnums=0 if self._donate else (),
        )
        return _Program(jitted, layout, jax.tree.leaves(shardings))


def unreduced(step: ParallelStep) -> ParallelStep:
    """The same step, but its metrics are left on their replicas, for `reduce_steps`."""
    return step._unreduced


def without_waiting(step: ParallelStep) -> ParallelStep:
    """The same step, but whoever reads its metrics must call `exact` on them."""
    twin = copy.copy(step)
    twin._waits_for_sums = False
    return twin


def donates(step: Any) -> bool | None:
    """Whether `step` deletes the state that it is given, or None if only a call can tell."""
    while isinstance(step, functools.partial):
        step = step.func
    return step._donate if isinstance(step, ParallelStep) else None


def _require_same_program(program: _Program, arguments: tuple[Any, ...]) -> None:
    on_cpu = jax.default_backend() == "cpu"
    with watchdog.excused("compiling the step"):
        lowered = program.jitted.lower(*arguments)
        # CPU ranks would hang even over a difference in the operations' names.
        text = lowered.as_text(debug_info=on_cpu)
        # And one that finds the step in its cache would wait only 30 s for Gloo on the others.
        if on_cpu and not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments)):
            lowered.compile()
    agreement.require_same({"program": hashlib.sha256(text.encode()).hexdigest()})


def _is_deleted(x: jax.Array) -> bool:
    return not isinstance(x, jax.core.Tracer) and x.is_deleted()


def _common_layout(tree: Any) -> Layout:
    states = jax.tree.leaves(tree, is_leaf=is_state)
    if not states or not all(map(is_state, states)):
        raise TypeError(
            "A step's first argument must be a fnpar.TrainState or a pytree of them, but is a "
            f"{type(tree).__name__}. Keep other values in a state's extras, or pass them after the "
            "batch."
        )
    if any(state.in_step for state in states):
        raise UsageError("A parallel step cannot call another. Call the plain function instead.")
    layouts = [state.layout for state in states]
    if len({(layout.mesh, layout.replicas) for layout in layouts}) > 1:
        found = " and ".join(f"{x.replicas} replicas on {x.mesh}" for x in layouts)
        raise UsageError(f"One step's states need the same mesh and replicas, but have {found}.")
    return max(layouts, key=lambda layout: (bool(layout.batch_axis), bool(layout.params)))


def _weight_of(tree: Any) -> jax.Array:
    """The weight of the first state that was given one, or 1."""
    weight = jnp.float32(1)
    for state in reversed(states_in(tree)):
        assert state.in_step
        weight = jnp.where(state.in_step.weight < 0, weight, state.in_step.weight)
    return weight


def _checked_result(result: Any, entered: Any) -> tuple[Any, PyTree]:
    if not (isinstance(result, tuple) and len(result) == 2 and _same_shell(result[0], entered)):
        raise TypeError(
            "A step must return (state, metrics), with state in the form that it was given, but "
            f"returned a {type(result).__name__}. With nothing to report, return (state, {{}})."
        )
    state, metrics = result
    inputs.require_like(state, entered, "state")
    inputs.require_arrays(metrics, "metrics")
    return jax.tree.map(lambda x, old: inputs.strongly_typed(x, old.dtype), state, entered), metrics


def _same_shell(tree: Any, states: Any) -> bool:
    leaves, structure = flatten(tree, is_leaf=is_state)
    same = structure == jax.tree.structure(states, is_leaf=is_state)
    return same and all(map(is_state, leaves))


def _require_splittable(batch: PyTree, replicas: int) -> None:
    if all(np.ndim(x) and np.shape(x)[0] % replicas == 0 for x in jax.tree.leaves(batch)):
        return
    for path, leaf in named_leaves(batch):
        if not np.ndim(leaf):
            raise UsageError(
                f"Batch leaf {path} has no leading axis to split between replicas. Pass values "
                "that they share as further arguments, after the batch."
            )
        if (size := np.shape(leaf)[0]) % replicas:
            raise UsageError(
                f"Batch leaf {path} has {size} examples, which do not split over {replicas} "
                f"replicas; use {nearest_multiples(size, replicas)}. To use them all, pad the "
                "batch and give apply_gradients the count of real ones as weight=."
            )


def _require_placeable(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if any(map(is_stored, jax.tree.leaves(value, is_leaf=is_stored))):
            raise UsageError(
                f"The step's argument {name} holds a sparse table, which every device would get "
                "whole. Make its state part of the first argument, which may be a tuple of states."
            )
        try:
            inputs.require_arrays(value, name)
        except TypeError as error:
            raise TypeError(
                f"The step's argument {name} is not an array or a pytree of arrays: {value!r}. "
                "Name it in fnpar.parallelize(static_argnames=...)."
            ) from error


def _static_slots(step: StepFunction, names: tuple[str, ...]) -> tuple[str, ...]:
    """Each static argument under its name and, if it can be given so, under its position."""
    if not names:
        return ()
    parameters = list(inspect.signature(step).parameters.values())[2:]
    known = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    unknown = [name for name in names if name not in known]
    if unknown and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        raise UsageError(
            f"static_argnames has {unknown[0]!r}, but the step's arguments after the batch are "
            f"{known}."
        )
    return names + tuple(
        f"args[{i}]"
        for i, p in enumerate(parameters)
        if p.name in names and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    )
