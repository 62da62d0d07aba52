"""Along which of the replicas' axes a value may differ. In doubt, it does."""

from __future__ import annotations

from collections.abc import Sequence

from jax import lax

from fnpar.collectives import STEP_AXES
from fnpar.step.programs.jaxprs import Equation
from fnpar.step.programs.replicas import results_differ

Varies = frozenset[str]

SAME: Varies = frozenset()


def everywhere() -> Varies:
    """A lone device is left out, since an exchange has no collective over it."""
    return frozenset(STEP_AXES[lax.axis_size(STEP_AXES[0]) == 1 :])


def of_results(equation: Equation, given: Sequence[Varies]) -> list[Varies]:
    found = {
        axis: iter(results_differ(equation, [axis in x for x in given], axis))
        for axis in everywhere()
    }
    return [
        frozenset(axis for axis, flags in found.items() if next(flags)) for _ in equation.outvars
    ]
