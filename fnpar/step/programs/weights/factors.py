"""Finds the weight with which each part of a backward pass ends up in an update.

That is the weight given to `apply_gradients`, times any number that the gradients are scaled by on
their way there, such as a microbatch's count. The program is read backwards from `weigh`'s mark.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, Primitive, Var
from jax.interpreters import ad, batching, mlir

from fnpar import _compat
from fnpar._trees import PyTree
from fnpar.step.programs import jaxprs
from fnpar.step.programs.derivatives import Scope, scoped
from fnpar.step.programs.jaxprs import Equation

Product = tuple[tuple[Var | None, int], ...]
"""Variables with their powers, of which one that is 0 makes the whole 0 at any power.

None among them is the weight outside this program.
"""

OUTER: Product = ((None, 1),)
UNCLEAR: Product = ((None, 0),)

_NORMS = ("sqrt", "rsqrt", "reduce_max")
_ALIKE = "fnpar_weighed_alike"
_weigh_p = Primitive("fnpar_weigh")
_weigh_p.multiple_results = True
_weigh_p.def_abstract_eval(lambda *_, **params: [])
mlir.register_lowering(_weigh_p, lambda *_, **params: [])
ad.primitive_jvps[_weigh_p] = lambda primals, _, **params: (_weigh_p.bind(*primals, **params), [])
batching.fancy_primitive_batchers[_weigh_p] = lambda _, x, dims, **params: (
    _weigh_p.bind(*x, **params),
    [],
)


def weigh(grads: PyTree, weight: Any, of_rows: PyTree = None) -> PyTree:
    """Notes in the traced program that these gradients count by `weight`, or else all alike.

    So do those `of_rows` of sparse tables, which stand for other rows on each replica.
    """
    weight = weight if isinstance(weight, jax.core.Tracer) else None  # A constant is alike on all.
    leaves = jax.tree.leaves((weight, grads))
    operands = map(jnp.asarray, leaves + jax.tree.leaves(of_rows))
    _weigh_p.bind(*operands, weighted=weight is not None, dense=len(leaves))
    return grads


def weighed_alike(loss: Callable[..., Any]) -> Callable[..., Any]:
    """Notes that the gradients of `loss`, whoever takes them, count as those last weighed do."""
    return jax.named_scope(_ALIKE)(loss)


def is_weighed_alike(scope: Scope) -> bool:
    return _ALIKE in scope.text


def is_weighing(equation: Equation) -> bool:
    return equation.primitive is _weigh_p


def gives_weight(equation: Equation) -> bool:
    return equation.primitive is _weigh_p and equation.params["weighted"]


def dense_operands(equation: Equation) -> Sequence[Any]:
    """Those of `weigh`'s mark, without the rows' gradients."""
    return equation.invars[: equation.params["dense"]]


class Factors:
    """Those of a program without jitted functions, whose results at `outputs` weigh `OUTER`.

    The inputs at `shared` are the same on all replicas, so what they scale keeps its weight. The
    results at `of_rows` lead only to the gradients of a sparse table's rows.
    """

    def __init__(
        self,
        jaxpr: Any,
        scope: Scope,
        outputs: Collection[int],
        shared: Collection[int] = (),
        of_rows: Collection[int] = (),
    ) -> None:
        self.of: dict[Equation, Product | None] = {}
        """None where an equation leads to no gradient that has a weight."""
        self.ahead: dict[Equation, Product | None] = {}
        """For what a backward pass follows, the weight of that pass."""
        self._jaxpr, self.scope = jaxpr, scope
        self._reached: dict[Var, Product | None] = {}
        self._dense = set(jaxprs.variables(jaxpr.outvars[i] for i in outputs if i not in of_rows))
        self.makers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
        self.given: dict[Equation, Product | None] = {}
        """The weight that was last given before each equation."""
        given: Product | None = OUTER
        for equation in jaxpr.eqns:
            self.given[equation] = given = self._weight(equation, given)
        self._differing = {var for i, var in enumerate(jaxpr.invars) if i not in shared}
        if scope.is_differentiated:
            self.of = self.ahead = dict.fromkeys(jaxpr.eqns, OUTER)
            return
        self._from_gradients = self._find_derived()
        for equation in jaxpr.eqns:
            operands = jaxprs.variables(equation.invars)
            if self._differing.intersection(operands) or equation.primitive.name == "axis_index":
                self._differing.update(equation.outvars)
        self._reach([jaxpr.outvars[i] for i in outputs], OUTER)
        backward = None if _has_backward_pass(jaxpr, scope) else OUTER
        for equation in reversed(jaxpr.eqns):
            is_norm = equation.primitive.name in _NORMS  # It only scales, as in clipping.
            if equation.primitive is _weigh_p:
                self._dense.update(jaxprs.variables(dense_operands(equation)))
            elif self._dense.intersection(equation.outvars) and not is_norm:
                self._dense.update(jaxprs.variables(equation.invars))
            own = scope.of(equation)
            if own.transpositions or not own.is_differentiated:
                self._visit(equation, own)
            inside = any(_has_backward_pass(body, own) for body in jaxprs.bodies(equation))
            if not inside:
                self._weighed_inside(equation, own)
            if equation.primitive is _weigh_p:
                backward = None
            elif (own.transpositions or inside) and self.outputs(equation):
                backward = self.of[equation]
            self.ahead[equation] = backward

    def outputs(self, equation: Equation) -> list[int]:
        """Which of its results lead to a gradient."""
        return [i for i, var in enumerate(equation.outvars) if var in self._reached]

    def leads_to_gradient(self, var: Var) -> bool:
        """To that of a parameter, which all replicas share."""
        return var in self._reached and var in self._dense

    def _weight(self, equation: Equation, before: Product | None) -> Product | None:
        if not gives_weight(equation):
            return None if equation.primitive is _weigh_p else before
        weights = jaxprs.variables([self._root(equation.invars[0])])
        # A `vmap` of the user's own may have made several of it.
        return UNCLEAR if any(_size(x) > 1 for x in weights) else tuple((x, 1) for x in weights)

    def _reach(self, atoms: Sequence[Any], product: Product | None) -> None:
        for var in jaxprs.variables(atoms):
            is_new = self._reached.get(var, product) == product
            self._reached[var] = product if is_new else UNCLEAR

    def _visit(self, equation: Equation, scope: Scope) -> None:
        name, operands = equation.primitive.name, equation.invars
        found = {self._reached[equation.outvars[i]] for i in self.outputs(equation)}
        self.of[equation] = product = UNCLEAR if len(found) > 1 else next(iter(found), None)
        if equation.primitive is _weigh_p:
            # What has reached these gradients came through the parameters that they changed.
            grads = jaxprs.variables(operands[equation.params["weighted"] :])
            self._reached |= dict.fromkeys(grads, self.given[equation])
        if not found:
            return
        if product is not None and not scope.is_differentiated:
            if name in ("mul", "div", "dot_general"):
                # If both could be the factor, it is the second: `grads * count`.
                for i in (1,) if name == "div" else (1, 0):
                    if self.is_alike(operands[i]):
                        operands = [operands[1 - i]]
                        break
                    if factor := self._factor(operands[i], operands[1 - i]):
                        power, is_number = -1 if name == "div" else 1, _size(factor) == 1
                        product = _times(product, factor, power) if is_number else UNCLEAR
                        operands = [operands[1 - i]]
                        break
            elif name == "select_n":
                operands = operands[1:]
            elif jaxprs.bodies(equation) and self._scales_inside(equation, scope):
                product = UNCLEAR
        self._reach(operands, product)

    def _weighed_inside(self, equation: Equation, scope: Scope) -> None:
        """Reaches the gradients that a branch is given and applies. In a loop they are unclear."""
        found: dict[Var, Product | None] = {}
        for body in jaxprs.bodies(equation):
            if not any(map(gives_weight, jaxprs.everywhere(body))):
                continue
            inner = Factors(body, scope, ())
            outside: dict[Any, Any] = dict(
                zip(body.invars[::-1], equation.invars[::-1], strict=False)
            )
            for var, product in inner._reached.items():
                if not isinstance(atom := outside.get(var), Var):
                    continue
                if product:
                    roots = [(self._root(outside.get(x)), power) for x, power in product]
                    is_known = all(isinstance(x, Var) for x, _ in roots)
                    product = (
                        tuple(roots) if is_known and equation.primitive.name == "cond" else UNCLEAR
                    )
                found[atom] = product if found.get(atom, product) == product else UNCLEAR
                self._dense.update([atom] if var in inner._dense else [])
        self._reached |= found

    def _scales_inside(self, equation: Equation, scope: Scope) -> bool:
        """Whether a branch or a loop scales what it is given. A loop must only add up its own."""
        outputs, scaled = self.outputs(equation), False
        for body in jaxprs.bodies(equation):
            if len(body.outvars) == len(equation.outvars):
                reached = Factors(body, scope, outputs)._reached
                changed = [reached.get(var, OUTER) != OUTER for var in body.invars]
                scaled |= any(changed)
                first, count = len(body.invars) - len(body.outvars), len(body.outvars)
                if equation.primitive.name == "scan":
                    first, count = _compat.scan_operands(equation.params)
                is_loop = equation.primitive.name in ("scan", "while")
                if is_loop and any(changed[first + i] for i in outputs if i < count):
                    self.of[equation] = UNCLEAR
        return scaled

    def _find_derived(self) -> set[Var]:
        """The gradients and what is made from them. A loop's single numbers are its counts."""
        derived: set[Var] = set()
        for equation in self._jaxpr.eqns:
            scope = self.scope.of(equation)
            if scope.is_backward:
                derived.update(equation.outvars)
            elif any(_has_backward_pass(body, scope) for body in jaxprs.bodies(equation)):
                derived.update(var for var in equation.outvars if _size(var) > 1)
            elif derived.intersection(jaxprs.variables(equation.invars)):
                derived.update(equation.outvars)
        return derived

    def is_alike(self, atom: Any) -> bool:
        return not isinstance(atom, Var) or atom not in self._differing

    def is_number(self, atom: Any) -> bool:
        return _size(self._root(atom)) == 1

    def _factor(self, atom: Any, other: Any) -> Var | None:
        """What `atom` repeats, unless it is the gradient itself or a clipping factor."""
        root = self._root(atom)
        if not isinstance(root, Var) or root in self._from_gradients:
            return None
        scales = isinstance(other, Var) and other in self._from_gradients
        return root if _size(root) == 1 or scales else None

    def _root(self, atom: Any) -> Any:
        """The number behind casts, broadcasts and the usual guards against a division by 0."""
        maker = self.makers.get(atom) if isinstance(atom, Var) else None
        name = maker.primitive.name if maker else None
        if name in jaxprs.CASTS:
            return self._root(maker.invars[0])  # type: ignore[union-attr]
        if maker and name in ("max", "add", "select_n"):
            roots = [self._root(x) for x in maker.invars[name == "select_n" :]]
            others = jaxprs.variables(roots)
            most = 1e-5 if name == "add" else 1
            is_guard = len(others) == 1 and all(x is others[0] or 0 <= x.val <= most for x in roots)
            if is_guard and (
                name != "select_n" or self._compares_with_zero(maker.invars[0], others[0])
            ):
                return others[0]
        return atom

    def _compares_with_zero(self, flag: Any, var: Var) -> bool:
        root = self._root(flag)
        maker = self.makers.get(root) if isinstance(root, Var) else None
        if not maker or maker.primitive.name not in ("gt", "ne", "eq"):
            return False
        left, right = map(self._root, maker.invars)
        return left is var and isinstance(right, Literal) and right.val == 0


def _has_backward_pass(jaxpr: Any, outer: Scope) -> bool:
    return any(scope.is_backward for _, scope, _ in scoped(jaxpr, outer))


def _size(var: Var) -> int:
    return getattr(var.aval, "size", 0)


def _times(product: Product, var: Var, power: int) -> Product:
    if product == UNCLEAR:
        return product
    powers = collections.Counter(dict(product))
    powers[var] += power
    return tuple(powers.items())
