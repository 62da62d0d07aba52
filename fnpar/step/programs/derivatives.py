"""Reads from a traced program which of its equations a derivative has made."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax

from fnpar.step.programs import jaxprs
from fnpar.step.programs.jaxprs import Equation, Jaxpr
from fnpar.step.programs.replicas import is_over_replicas


class Scope(NamedTuple):
    """The names and transformations around an equation, such as "transpose(jvp(layer))"."""

    text: str = ""

    def of(self, equation: Equation) -> Scope:
        return Scope(f"{self.text}/{equation.source_info.name_stack}")

    @property
    def is_differentiated(self) -> bool:
        return "jvp(" in self.text or self.transpositions > 0

    @property
    def transpositions(self) -> int:
        return self.text.count("transpose(")

    @property
    def is_backward(self) -> bool:
        """Whether it carries cotangents, which what `jax.checkpoint` computes again does not."""
        return self.transpositions > self.text.count("rematted_computation")


def scoped(jaxpr: Jaxpr, outer: Scope) -> Iterator[tuple[Equation, Scope, Jaxpr]]:
    """Every equation at any depth, with its scope and the program that it is in."""
    for equation in jaxprs.opened(jaxpr).eqns:
        yield equation, (scope := outer.of(equation)), jaxprs.opened(jaxpr)
        for body in jaxprs.bodies(equation):
            yield from scoped(body, scope)


def is_collective_in_loss(equation: Equation, scope: Scope) -> bool:
    moves_values = is_over_replicas(equation) and bool(equation.invars)
    return moves_values and scope.is_differentiated


def site(equation: Equation) -> Hashable:
    """The user's calls that led to it. An operation and its derivative have the same."""
    traceback, home = equation.source_info.traceback, os.path.dirname(jax.__file__) + os.sep
    frames: Any = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    return tuple(frame for frame in frames if not frame[0].co_filename.startswith(home))
