"""One replica's function, traced once and ready to run on a device."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax

from fnpar import collectives, sparse
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.collectives import DATA_AXIS
from fnpar.step.layout import Layout
from fnpar.step.programs import (
    forms,
    jaxprs,
    operations,
    slices,
    streams,
    sums,
    tables,
    translation,
    weights,
)
from fnpar.step.programs.inner_maps import InnerMaps
from fnpar.step.programs.jaxprs import Equation, Handler, Jaxpr, Run
from fnpar.step.programs.replicas import Replicas
from fnpar.step.sharding import Cut, Sliced


@dataclasses.dataclass(frozen=True)
class Program:
    jaxpr: Jaxpr
    structure: Any
    """That of its results."""
    layout: Layout
    call: forms.Call

    @classmethod
    def trace(cls, call: forms.Call, layout: Layout) -> Program:
        jaxpr, structure, mesh = forms.trace(call, layout)
        with jaxprs.under_mesh(layout.inner_mesh):
            overlaps = layout.devices > 2 and not collectives.on_cpu()
        if overlaps and (orders := collectives.find_orders(jaxpr)):
            with collectives.in_orders(orders):
                jaxpr, structure, mesh = forms.trace(call, layout)
        if any(isinstance(var.aval, jax.ref.AbstractRef) for var in jaxprs.opened(jaxpr).constvars):
            raise UsageError(
                "A step cannot close over a jax.Ref, which all replicas would write to. Keep its "
                "value in the state's extras, and make a ref of that inside the step."
            )
        weights.require_same_weights(jaxpr)
        program = cls(jaxpr, structure, layout, call)
        if mesh != layout.inner_mesh or any(map(translation.is_foreign, jaxprs.everywhere(jaxpr))):
            maps = InnerMaps(jaxpr, lambda: call.trace(mesh, mesh.shape[DATA_AXIS])[0])
            program = program.rewritten(jaxprs.rewriter(translation.Translation(maps)))
        if tables.matter(program.jaxpr):
            program = program.rewritten(tables.run)
        if weights.matter(program.jaxpr):
            corrected = functools.partial(weights.run, shared=call.shared)
            program = program.rewritten(jaxprs.rewriter(_inline)).rewritten(corrected)
        if sums.matter(program.jaxpr):
            program = program.rewritten(sums.run)
        return program

    def with_own_streams(self, salts: Sequence[int], fixed: Collection[int]) -> Program:
        """Stored streams get the inputs at `salts` folded in. Those at `fixed` are no streams."""
        if not streams.are_drawn(self.jaxpr):
            return self

        def run(jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
            return streams.run(jaxpr, args, [args[i] for i in salts], fixed)

        return self.rewritten(run)

    def in_slices(
        self, shared: Collection[int], inputs: Mapping[int, Sliced], outputs: Mapping[int, Sliced]
    ) -> Program:
        """The program that takes and gives a sharded optimizer's leaves as one device has them."""
        if not (inputs or outputs or slices.has_marks(self.jaxpr)):
            return self
        places: dict[str, Any] = {"shared": shared, "inputs": inputs, "outputs": outputs}
        run = functools.partial(slices.run, layout=self.layout, **places)
        return self.rewritten(run, {i: own.cut for i, own in inputs.items()})

    def rewritten(self, run: Run, cuts: Mapping[int, Cut] | None = None) -> Program:
        shapes = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
            for x in self.jaxpr.in_avals
        ]
        for i, cut in (cuts or {}).items():
            shapes[i] = shapes[i].update(shape=cut.of(shapes[i].shape))
        with jaxprs.under_mesh(self.layout.inner_mesh):
            function = functools.partial(run, self.jaxpr)
            jaxpr = jax.make_jaxpr(function, axis_env=list(self.call.axes.items()))(shapes)
        return dataclasses.replace(self, jaxpr=jaxpr)

    def __call__(self, args: PyTree, *, is_batched: bool) -> PyTree:
        """Inside the `shard_map` and the `vmap`: one replica's results."""
        replicas = Replicas(self.layout.per_device, is_batched)

        def rule(equation: Equation) -> Handler | None:
            if sparse.is_operation(equation):
                return sparse.carry_out
            return replicas.handler(equation) or operations.handler(equation, self.layout)

        def for_each_replica(equation: Equation, values: jaxprs.Values, _: Run) -> jaxprs.Values:
            """The host may answer each in another way, even if they ask the same."""
            handle, run = rule(equation) or jaxprs.bind, jaxprs.rewriter(rule)
            ask = jax.custom_batching.sequential_vmap(lambda _, *x: handle(equation, list(x), run))
            return ask(replicas.index, *values)

        def outer_rule(equation: Equation) -> Handler | None:
            return for_each_replica if operations.asks_the_host(equation) else rule(equation)

        results = jaxprs.rewriter(outer_rule)(self.jaxpr, jax.tree.leaves(args))
        return self.structure.unflatten(results)


def _inline(equation: Equation) -> Handler | None:
    return jaxprs.descend if equation.primitive.name == "jit" else None
