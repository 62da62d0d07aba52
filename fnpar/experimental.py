"""What works and is tested, but may change or go in any release.

A strategy that fits neither shape is a `fnpar.strategies.Strategy` built from your own functions,
whose `update` returns an `Outcome`. That constructor is experimental too.
"""

from fnpar.strategies import Exchange, Outcome, Progress

__all__ = ["Exchange", "Outcome", "Progress"]
