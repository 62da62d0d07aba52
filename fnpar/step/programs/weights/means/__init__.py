"""Finds `pmean(total / count)` before a gradient: a mean of means, where the mean of all is meant.

The two agree only for equal counts. Dividing by the replicas' mean count instead gives the mean
of all, and its derivative if the backward pass is changed alike. Only the `pmean` gets that twin
of the replica's mean, so whatever else uses the mean still has the replica's own.
"""

from fnpar.step.programs.weights.means.planning import Plan, plan

__all__ = ["Plan", "plan"]
