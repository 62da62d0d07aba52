"""Running figures on how the replicas differ: orthogonality, the noise scale and outliers."""

from fnpar.insight.figures import Insight

__all__ = ["Insight", "figures"]
