"""Rules turn the replicas' trees into one tree."""

from fnpar.rules._base import Rule
from fnpar.rules._dense import adasum, mean, sum

__all__ = ["Rule", "adasum", "mean", "sum"]
