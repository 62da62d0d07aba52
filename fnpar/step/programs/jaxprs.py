"""Runs a traced program again, with some of its equations replaced."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core, source_info_util
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from fnpar import _compat
from fnpar.step.meshes import automatic

Jaxpr = Any
"""Open or closed."""
Equation = Any
Values = list[Any]
Run = Callable[[Jaxpr, Sequence[Any]], Values]
Handler = Callable[[Equation, Values, Run], Values]
"""Gives an equation's results from its operands. It is also told how to run inner programs."""
Rule = Callable[[Equation], Handler | None]

CASTS = ("convert_element_type", "broadcast_in_dim", "stop_gradient", "copy")
MOVES = (
    *CASTS,
    *("reshape", "transpose", "squeeze", "slice", "concatenate", "split", "stack", "unstack"),
    *("sharding_constraint", "name"),
)
"""The operations that change no value, but for its type."""
LINEAR = (*MOVES, "add", "add_any", "sub", "neg", "reduce_sum")
COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le")

_CALLS = (
    "jit",
    "closed_call",
    "eval_jaxpr",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
    "custom_vmap_call",
    "composite",
)
_BODY = ("jaxpr", "call_jaxpr", "call")
_CONTROL = ("scan", "while", "cond", "shard_map", "custom_linear_solve")


def opened(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def variables(atoms: Iterable[Any]) -> list[core.Var]:
    """Leaves out the literals."""
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def bodies(equation: Equation) -> list[core.Jaxpr]:
    """The programs inside an equation, unless they are a kernel's or a reduction's."""
    if equation.primitive.name not in _CALLS + _CONTROL:
        return []
    return list(core.jaxprs_in_params(equation.params))


def stacked(equation: Equation) -> range:
    """The places of a scan's results that have a row for each turn."""
    if equation.primitive.name != "scan":
        return range(0)
    return range(_compat.scan_operands(equation.params)[1], len(equation.outvars))


def everywhere(jaxpr: Jaxpr) -> Iterator[Equation]:
    """The equations of a program and of those inside it. One that is used twice is read once."""
    pending, seen = [opened(jaxpr)], set[Jaxpr]()
    while pending:
        for equation in pending.pop().eqns:
            yield equation
            new = [body for body in bodies(equation) if body not in seen]
            seen.update(new)
            pending += new


def constants(jaxpr: Jaxpr) -> Callable[[Any], Any]:
    """From an atom at any depth to its value, or to None unless that is always one constant."""
    known: dict[Any, Any] = {}

    def read(atom: Any) -> Any:
        return known.get(atom) if isinstance(atom, core.Var) else atom.val

    def walk(jaxpr: Jaxpr, operands: Values) -> None:
        program = opened(jaxpr)
        values = *getattr(jaxpr, "consts", ()), *operands
        for var, value in zip((*program.constvars, *program.invars), values, strict=True):
            known[var] = value if known.get(var, value) is value else None
        for equation in filter(bodies, program.eqns):
            params, given = equation.params, list(map(read, equation.invars))
            if equation.primitive.name == "scan":
                fixed = _compat.scan_operands(params)[0]
                given[fixed:] = [None] * len(given[fixed:])
            for inner in (*params.get("branches", ()), *filter(None, map(params.get, _BODY))):
                walk(inner, given[len(given) - len(opened(inner).invars) :])

    walk(jaxpr, [None] * len(opened(jaxpr).invars))
    return read


def axis_names(equation: Equation) -> tuple[Any, ...]:
    """The named axes of a collective; none for any other equation."""
    names = equation.params.get("axis_name", equation.params.get("axes", ()))
    names = names if isinstance(names, tuple | list) else (names,)
    return tuple(name for name in names if not isinstance(name, int))


def over(equation: Equation, rename: Callable[[Any], tuple[Any, ...]]) -> Equation:
    """A collective in which each axis has given way to those that `rename` makes of it."""
    key = "axis_name" if "axis_name" in equation.params else "axes"
    old = equation.params[key]
    names = tuple(new for x in (old if isinstance(old, tuple) else (old,)) for new in rename(x))
    is_lone = len(names) == 1 and not isinstance(old, tuple)
    return equation.replace(params={**equation.params, key: names[0] if is_lone else names})


def meshless(params: Mapping[str, Any]) -> dict[str, Any]:
    """An equation's parameters, without what ties them to the mesh that it was traced under."""
    return {key: _without_mesh(value) for key, value in params.items()}


def _without_mesh(value: Any) -> Any:
    if isinstance(value, jax.sharding.Sharding):
        return None
    if isinstance(value, jax.core.ShapedArray):
        bare = jax.core.ShapedArray(value.shape, value.dtype)
        return value.update(sharding=bare.sharding, manual_axis_type=bare.manual_axis_type)
    return tuple(map(_without_mesh, value)) if type(value) is tuple else value


@contextlib.contextmanager
def under_mesh(mesh: AbstractMesh) -> Iterator[None]:
    """JAX changes the number of devices only by way of no mesh at all."""
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.sharding.use_abstract_mesh(mesh):
        yield


def evaluate(
    jaxpr: Jaxpr,
    args: Sequence[Any],
    apply: Callable[[Equation, Callable[[Any], Any]], Values],
    order: Iterable[Equation] | None = None,
) -> Values:
    """Calls `apply(equation, read)` for each equation, in the scopes and lines where it arose."""
    program, mesh = opened(jaxpr), jax.sharding.get_abstract_mesh()
    inputs = *map(constant, getattr(jaxpr, "consts", ())), *args
    known = dict(zip((*program.constvars, *program.invars), inputs, strict=True))

    def read(atom: Any) -> Any:
        return known[atom] if isinstance(atom, core.Var) else constant(atom.val)

    scope = source_info_util.current_name_stack()
    for equation in program.eqns if order is None else order:
        source = equation.source_info
        with (
            source_info_util.user_context(source.traceback, name_stack=scope + source.name_stack),
            equation.ctx.manager,
            contextlib.nullcontext()
            if jax.sharding.get_abstract_mesh() == mesh
            else under_mesh(mesh),
        ):
            known.update(zip(equation.outvars, apply(equation, read), strict=True))
    return list(map(read, program.outvars))


def constant(x: Any) -> Any:
    """Without the type that it had on another mesh. `shard_map` cannot close over Explicit axes."""
    if isinstance(x, np.ndarray):
        mesh = jax.typeof(x).sharding.mesh
        return x if mesh.empty or mesh == jax.sharding.get_abstract_mesh() else np.asarray(x)
    if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array):
        return x
    mesh = x.sharding.mesh if isinstance(x.sharding, NamedSharding) else None
    if not (mesh and mesh.explicit_axes) or jax.sharding.get_abstract_mesh().explicit_axes:
        return x
    with under_mesh(AbstractMesh((), ())), jax.ensure_compile_time_eval():
        return jax.device_put(x, NamedSharding(automatic(mesh), jax.typeof(x).sharding.spec))


def bind(equation: Equation, values: Sequence[Any], _: Run | None = None) -> Values:
    """The equation as it is."""
    primitive = equation.primitive
    results = primitive.bind(*values, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def descend(equation: Equation, values: Values, run: Run) -> Values:
    """An equation that has `bodies`, with `run` in their place. It may close over other values.

    Derivatives have been taken by now, so calls with rules of their own are simply inlined.
    """
    params = equation.params

    def function(jaxpr: Jaxpr, fixed: Sequence[Any] = ()) -> Callable[..., Values]:
        return lambda *args: run(jaxpr, [*fixed, *args])

    match equation.primitive.name:
        case "scan":
            fixed, carried = _compat.scan_operands(params)

            def step(carry: Values, row: Values) -> tuple[Values, Values]:
                results = run(params["jaxpr"], [*values[:fixed], *carry, *row])
                return results[:carried], results[carried:]

            options = {name: params[name] for name in ("length", "reverse", "unroll")}
            rest = values[fixed:]
            carry, rows = lax.scan(step, rest[:carried], rest[carried:], **options)
            return [*carry, *rows]
        case "while":
            first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            test = function(params["cond_jaxpr"], values[:first])
            body = function(params["body_jaxpr"], values[first:second])
            return lax.while_loop(lambda x: test(*x)[0], lambda x: body(*x), values[second:])
        case "cond":
            branches = list(map(function, params["branches"]))
            if not (platforms := params.get("branches_platforms")):
                return lax.switch(values[0], branches, *values[1:])
            pairs = zip(platforms, branches, strict=True)
            by_name = {name: branch for names, branch in pairs for name in names or ["default"]}
            return lax.platform_dependent(*values[1:], **by_name)
        case "shard_map":
            return jax.shard_map(
                function(params["jaxpr"]),
                in_specs=tuple(params["in_specs"]),
                out_specs=list(params["out_specs"]),
                axis_names=params["newly_manual_axes"],
                check_vma=params["check_vma"],
            )(*values)
        case "custom_linear_solve":
            counts = params["const_lengths"]
            own = values[counts.matvec + counts.vecmat :][: counts.solve]
            return run(params["jaxprs"].solve, [*own, *values[sum(counts) :]])
        case "remat2" if params["differentiated"] and params["prevent_cse"]:
            values = lax.optimization_barrier(values)  # Or XLA would keep the first results.
    (body,) = (params[name] for name in _BODY if name in params)
    return run(body, values)


def descend_with(
    equation: Equation, values: Values, run: Callable[..., Values], *more: Any
) -> Values:
    """`descend`, with `more` for `run`. A `shard_map` gives its own mesh only to its operands."""
    if equation.primitive.name != "shard_map":
        return descend(equation, values, lambda body, args: run(body, args, *more))
    places = [i for i, x in enumerate(more) if isinstance(x, jax.Array)]

    def inside(body: Jaxpr, args: Sequence[Any]) -> Values:
        given = dict(zip(places, args[len(values) :], strict=True))
        return run(body, args[: len(values)], *(given.get(i, x) for i, x in enumerate(more)))

    specs = *equation.params["in_specs"], *[PartitionSpec()] * len(places)
    wider = equation.replace(params={**equation.params, "in_specs": specs})
    return descend(wider, [*values, *(more[i] for i in places)], inside)


def rewriter(rule: Rule) -> Run:
    """Runs programs with the handlers of `rule`. What holds none of their equations stays whole."""

    @functools.cache
    def is_touched(jaxpr: core.Jaxpr) -> bool:
        return any(map(handler, jaxpr.eqns))

    def handler(equation: Equation) -> Handler | None:
        return rule(equation) or (descend if any(map(is_touched, bodies(equation))) else None)

    def apply(equation: Equation, read: Callable[[Any], Any]) -> Values:
        return (handler(equation) or bind)(equation, list(map(read, equation.invars)), run)

    def run(jaxpr: Jaxpr, args: Sequence[Any]) -> Values:
        return evaluate(jaxpr, args, apply)

    return run
