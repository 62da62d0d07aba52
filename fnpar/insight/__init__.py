"""Running figures on how the replicas differ: orthogonality, the noise scale and outliers.

This package only watches. A step hands its call of the strategy to `observe`, which reads the
gradients and the `Outcome` and changes neither. Nothing below knows that it is being watched.
"""

from fnpar.insight.figures import Insight, resize, start
from fnpar.insight.observer import Step, observe

__all__ = ["Insight", "Step", "observe", "resize", "start"]
