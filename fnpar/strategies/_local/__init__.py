"""The shape in which replicas step their own optimizers and combine how far they moved.

`shape` says what happens when, `stepping` takes one replica's step, and `syncing` combines them.
"""

from fnpar.strategies._local.outer import at_fixed_rate, diloco_outer
from fnpar.strategies._local.period import Period
from fnpar.strategies._local.safeguard import Safeguard
from fnpar.strategies._local.shape import build, local
from fnpar.strategies._local.state import forgetting, unguarded

__all__ = [
    "Period",
    "Safeguard",
    "at_fixed_rate",
    "build",
    "diloco_outer",
    "forgetting",
    "local",
    "unguarded",
]
