"""One replica's function, traced once and ready to run on a device."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from fnpar._trees import PyTree
from fnpar.step.layout import Layout
from fnpar.step.programs import forms, jaxprs, operations, streams, translation, weights
from fnpar.step.programs.jaxprs import Equation, Handler, Jaxpr, Run
from fnpar.step.programs.replicas import Replicas


@dataclasses.dataclass(frozen=True)
class Program:
    jaxpr: Jaxpr
    structure: Any
    """That of its results."""
    layout: Layout
    axes: Mapping[str, int]
    """The sizes of the axes that its collectives may name."""

    @classmethod
    def trace(
        cls,
        function: Callable[..., PyTree],
        shapes: Sequence[PyTree],
        specs: Sequence[PartitionSpec],
        layout: Layout,
        axes: Mapping[str, int],
    ) -> Program:
        jaxpr, structure, mesh = forms.trace(function, shapes, specs, layout, axes)
        program = cls(jaxpr, structure, layout, axes)
        if mesh != layout.inner_mesh or any(map(translation.is_foreign, jaxprs.everywhere(jaxpr))):
            program = program.rewritten(jaxprs.rewriter(translation.Translation()))
        if weights.matter(program.jaxpr):
            program = program.rewritten(jaxprs.rewriter(_inline)).rewritten(weights.run)
        return program

    def with_own_streams(self, salts: Sequence[int], fixed: Sequence[int]) -> Program:
        """Stored streams get the inputs at `salts` folded in. Those at `fixed` are no streams."""
        if not streams.are_drawn(self.jaxpr):
            return self

        def run(jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
            return streams.run(jaxpr, args, [args[i] for i in salts], fixed)

        return self.rewritten(run)

    def rewritten(self, run: Run) -> Program:
        shapes = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
            for x in self.jaxpr.in_avals
        ]
        with jaxprs.under_mesh(self.layout.inner_mesh):
            function = functools.partial(run, self.jaxpr)
            jaxpr = jax.make_jaxpr(function, axis_env=list(self.axes.items()))(shapes)
        return dataclasses.replace(self, jaxpr=jaxpr)

    def __call__(self, args: PyTree, *, is_batched: bool) -> PyTree:
        """Inside the `shard_map` and the `vmap`: one replica's results."""
        replicas = Replicas(self.layout.per_device, is_batched)

        def rule(equation: Equation) -> Handler | None:
            return replicas.handler(equation) or operations.handler(equation, self.layout)

        return self.structure.unflatten(jaxprs.rewriter(rule)(self.jaxpr, jax.tree.leaves(args)))


def _inline(equation: Equation) -> Handler | None:
    return jaxprs.descend if equation.primitive.name == "jit" else None
