"""Makes the collectives in a loss right for replicas of unequal weights.

A strategy multiplies each replica's gradient by its weight w. What a collective's derivative sends
from replica s to replica r must then count w_s / w_r times, but JAX took the derivative before any
weight was known. So `factors` finds the weights in the traced program, and `correction` changes it.
`means` sees to means of means, and `idle` and `rows` to replicas of weight 0.
`combined` refuses a weight that comes too late.
"""

from fnpar.step.programs.weights.combined import note_combined, require_same_weights
from fnpar.step.programs.weights.correction import matter, run
from fnpar.step.programs.weights.factors import is_weighing, weigh, weighed_alike
from fnpar.step.programs.weights.rows import with_received

__all__ = [
    "is_weighing",
    "matter",
    "note_combined",
    "require_same_weights",
    "run",
    "weigh",
    "weighed_alike",
    "with_received",
]
