"""A batch that grows: `options` says how, `growing` sees to it, and `trials` finds out if it may.

A step always takes one batch of the feed, and the state gathers several steps for an update. So
the data, the logs and all intervals know nothing of growth.
"""

from fnpar.loop.growth.growing import Growth, Step
from fnpar.loop.growth.options import BatchGrowth, scheduled_lengths

__all__ = ["BatchGrowth", "Growth", "Step", "scheduled_lengths"]
