"""What a step's own `shard_map` means if it takes the axis "data".

Under plain `jit`, each index of that axis would get one replica's examples. But a `shard_map` that
is given the mesh splits whatever it is traced with, and a step is traced with one replica's. So the
step is traced again with a batch for the whole axis, and the bodies are taken from there.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax import lax
from jax.extend import source_info_util

from fnpar._errors import UsageError
from fnpar.collectives import DATA_AXIS, axes_of
from fnpar.step.programs import jaxprs
from fnpar.step.programs.derivatives import Scope, scoped, site
from fnpar.step.programs.jaxprs import Equation, Jaxpr, Values
from fnpar.step.sharding import restricted, ways


def takes_data(equation: Equation) -> bool:
    is_map = equation.primitive.name == "shard_map"
    return is_map and DATA_AXIS in equation.params["newly_manual_axes"]


def splits_data(equation: Equation) -> bool:
    specs = sum(_specs(equation), ()) if equation.primitive.name == "shard_map" else ()
    return takes_data(equation) or any(DATA_AXIS in axes_of(spec) for spec in specs)


class _Twin(NamedTuple):
    body: Jaxpr
    constants: dict[int, Any]
    """JAX passes a body its own constants as operands, and they may depend on its shapes."""


class InnerMaps:
    """Those of a program. `with_all_examples` traces it again."""

    def __init__(self, jaxpr: Jaxpr, with_all_examples: Callable[[], Jaxpr]) -> None:
        self.means: set[Equation] = set()
        """The sum in each `pmean` over "data", and its derivative. They reach all replicas."""
        self.shares: dict[Equation, int] = {}
        """The divisions that share a cotangent among so many devices, where we have one."""
        ours = self._read(jaxpr)
        self._twins: dict[Equation, _Twin] = {}
        if all(fits for x in ours for _, fits, _ in _compared(x, _Twin(x.params["jaxpr"], {}))):
            return
        try:
            larger = with_all_examples()
        except (TypeError, ValueError):  # The step is written for one size of batch.
            return
        theirs, known = self._read(larger), jaxprs.constants(larger)
        if list(map(_specs, ours)) != list(map(_specs, theirs)):
            return
        # A derivative cuts a call into several, whose bodies must all come from one program.
        calls: dict[Any, dict[Equation, _Twin]] = collections.defaultdict(dict)
        for equation, twin in zip(ours, theirs, strict=True):
            operands = enumerate(zip(twin.invars, twin.params["in_specs"], strict=True))
            whole = {i: known(var) for i, (var, spec) in operands if DATA_AXIS not in axes_of(spec)}
            constants = {i: value for i, value in whole.items() if value is not None}
            calls[site(equation)][equation] = _Twin(twin.params["jaxpr"], constants)
        for twins in calls.values():
            found = [x for equation, twin in twins.items() for x in _compared(equation, twin)]
            is_needed = any(is_split and fits and not own for is_split, fits, own in found)
            if is_needed and all(fits for is_split, fits, _ in found if not is_split):
                self._twins |= twins

    def call(self, equation: Equation, values: Values) -> tuple[Jaxpr, Values]:
        """The body that takes these values whole along "data", and all its operands."""
        body, constants = self._twins.get(equation, _Twin(equation.params["jaxpr"], {}))
        values = [
            jaxprs.constant(constants[i]) if i in constants else x for i, x in enumerate(values)
        ]
        if _operand_shapes(equation, body) != [getattr(x, "shape", ()) for x in values]:
            raise needs_no_mesh(equation)
        return body, values

    def _read(self, jaxpr: Jaxpr) -> list[Equation]:
        found = []
        for outer, around, program in scoped(jaxpr, Scope()):
            if takes_data(outer):
                found.append(outer)
                if around.is_backward and not outer.params["check_vma"]:
                    self._find_shares(outer, program)
                for equation, scope, _ in scoped(outer.params["jaxpr"], around):
                    if DATA_AXIS in jaxprs.axis_names(equation):
                        self._read_collective(equation, scope)
        return found

    def _find_shares(self, outer: Equation, program: Jaxpr) -> None:
        pairs = zip(outer.invars, outer.params["in_specs"], strict=True)
        whole = jaxprs.variables(var for var, spec in pairs if DATA_AXIS not in axes_of(spec))
        for equation in program.eqns:
            is_own = equation.source_info.traceback == outer.source_info.traceback
            if equation.primitive.name == "div" and is_own and equation.outvars[0] in whole:
                self.shares[equation] = outer.params["mesh"].shape[DATA_AXIS]

    def _read_collective(self, equation: Equation, scope: Scope) -> None:
        """All others in a backward pass add up the parameters' gradients, of which we have one."""
        name = equation.primitive.name
        if lax.pmean.__code__ in equation.source_info.traceback.raw_frames()[0]:
            if name in ("psum", "pvary" if scope.is_backward else "psum_invariant"):
                self.means.add(equation)
        elif name not in ("pvary", "axis_index") and not scope.is_backward:
            raise UsageError(
                f"The jax.lax.{name.removesuffix('_invariant')} at {_line(equation)} runs over "
                f'"data" in a shard_map, which has the arrays of one replica alone. To stay within '
                'the replica, leave "data" out of it. To reach all replicas, write '
                "fnpar.REPLICA_AXES in its place, and give the shard_map check_vma=False."
            )


def needs_no_mesh(equation: Equation) -> UsageError:
    return UsageError(
        f"The shapes at {_line(equation)} depend on a shard_map that was given the mesh, and so "
        'splits one replica\'s arrays over "data" once more. Write jax.shard_map(f, in_specs=..., '
        "out_specs=...) without mesh=."
    )


def _compared(equation: Equation, twin: _Twin) -> Iterator[tuple[bool, bool, bool]]:
    """For each operand: whether "data" splits it, and whether the twin and its own body take it."""
    theirs, own = (_operand_shapes(equation, x) for x in (twin.body, equation.params["jaxpr"]))
    for i, (var, spec) in enumerate(zip(equation.invars, equation.params["in_specs"], strict=True)):
        if i not in twin.constants:
            yield DATA_AXIS in axes_of(spec), theirs[i] == var.aval.shape, own[i] == var.aval.shape


def _operand_shapes(equation: Equation, body: Jaxpr) -> list[tuple[int, ...]]:
    """Those that a body takes, if "data" splits nothing."""
    mesh, others = equation.params["mesh"], set(equation.params["newly_manual_axes"]) - {DATA_AXIS}
    shapes = []
    for var, spec in zip(body.invars, equation.params["in_specs"], strict=True):
        pairs = itertools.zip_longest(var.aval.shape, restricted(spec, others))
        shapes.append(tuple(length * ways(part, mesh) for length, part in pairs))
    return shapes


def _specs(equation: Equation) -> Any:
    return tuple(equation.params["in_specs"]), tuple(equation.params["out_specs"])


def _line(equation: Equation) -> str:
    return source_info_util.summarize(equation.source_info)
