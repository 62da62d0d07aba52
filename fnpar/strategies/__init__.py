"""Strategies say where a rule meets an Optax optimizer."""

from fnpar.strategies._base import Outcome, Strategy
from fnpar.strategies._local import local
from fnpar.strategies._named import adasum, mean
from fnpar.strategies._synchronous import synchronous

__all__ = ["Outcome", "Strategy", "adasum", "local", "mean", "synchronous"]
