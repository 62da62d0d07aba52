"""A run's folder, and the way of its records to files, TensorBoard and the terminal.

The loop gives each step to the `Journal`, which passes it on when the devices have finished it.
"""

from fnpar.loop.logs.deferral import DeferredMetrics
from fnpar.loop.logs.events import Event
from fnpar.loop.logs.files import write_atomically
from fnpar.loop.logs.folder import RunFolder
from fnpar.loop.logs.gauges import LearningRate, Speed
from fnpar.loop.logs.journal import Journal
from fnpar.loop.logs.ownership import not_ours, require_own_logs
from fnpar.loop.logs.progress import format_metrics
from fnpar.loop.logs.records import jsonable, scalars
from fnpar.loop.logs.tensorboard import check_tensorboard

__all__ = [
    "DeferredMetrics",
    "Event",
    "Journal",
    "LearningRate",
    "RunFolder",
    "Speed",
    "check_tensorboard",
    "format_metrics",
    "jsonable",
    "not_ours",
    "require_own_logs",
    "scalars",
    "write_atomically",
]
