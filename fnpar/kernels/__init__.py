"""Adasum's arithmetic on one device: XLA custom calls and their portable twins."""

from fnpar.kernels.blocks import Block, sum_rows
from fnpar.kernels.choice import (
    KernelChoice,
    compiling_for,
    require_known,
    resolve,
    unavailable_reason,
)
from fnpar.kernels.cutting import cut
from fnpar.kernels.operations import adasum, gram, pair, solve, weighted_sum

__all__ = [
    "Block",
    "KernelChoice",
    "adasum",
    "compiling_for",
    "cut",
    "gram",
    "library",
    "one_bit",
    "pair",
    "require_known",
    "resolve",
    "solve",
    "sum_rows",
    "unavailable_reason",
    "weighted_sum",
]
