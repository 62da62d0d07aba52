"""What can be told about any optimizer, a user's too, by tracing it.

`flow` follows values through a traced program. Each other module asks it one question.
"""

from fnpar.strategies._probes.bounds import Bounds, find_bounds, within_bounds
from fnpar.strategies._probes.copies import Copy, copy_leaves, find_copies, shifted, unread_leaves
from fnpar.strategies._probes.flow import TracedStep, without_arguments
from fnpar.strategies._probes.ranges import safe_size
from fnpar.strategies._probes.scaling import find_scaling
from fnpar.strategies._probes.shards import first_partial_result

__all__ = [
    "Bounds",
    "Copy",
    "TracedStep",
    "copy_leaves",
    "find_bounds",
    "find_copies",
    "find_scaling",
    "first_partial_result",
    "safe_size",
    "shifted",
    "unread_leaves",
    "within_bounds",
    "without_arguments",
]
