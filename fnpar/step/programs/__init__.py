"""What is done to a traced step between the user's function and the devices.

`forms` traces it, and `translation` carries it to the step's mesh. `streams` and `weights` correct
what one replica's code cannot know, `sums` keeps integers from wrapping, `tables` gathers the
faults of lookups, `slices` shards the optimizer, and `replicas` and `operations` run it. All rest
on `jaxprs`.
"""

from fnpar.step.programs.bounds import bounds
from fnpar.step.programs.forms import Call, with_auto_axes
from fnpar.step.programs.jaxprs import everywhere
from fnpar.step.programs.program import Program
from fnpar.step.programs.replicas import may_differ
from fnpar.step.programs.streams import is_stream, salted, with_own_streams
from fnpar.step.programs.sums import has_wrapped, true_sum
from fnpar.step.programs.tables import strays_so_far
from fnpar.step.programs.weights import note_combined, weigh, weighed_alike, with_received

__all__ = [
    "Call",
    "Program",
    "bounds",
    "everywhere",
    "has_wrapped",
    "is_stream",
    "may_differ",
    "note_combined",
    "salted",
    "strays_so_far",
    "true_sum",
    "weigh",
    "weighed_alike",
    "with_auto_axes",
    "with_own_streams",
    "with_received",
]
