"""A run's folder, and the way of its records to files, TensorBoard and the terminal."""

from fnpar.loop.logs.deferral import DeferredMetrics, merged
from fnpar.loop.logs.events import Event
from fnpar.loop.logs.fields import read_fields
from fnpar.loop.logs.folder import RunFolder, write_atomically
from fnpar.loop.logs.journal import Journal
from fnpar.loop.logs.progress import describe
from fnpar.loop.logs.records import check_names, plain, readable, scalars
from fnpar.loop.logs.tensorboard import check_usable

__all__ = [
    "DeferredMetrics",
    "Event",
    "Journal",
    "RunFolder",
    "check_names",
    "check_usable",
    "describe",
    "merged",
    "plain",
    "read_fields",
    "readable",
    "scalars",
    "write_atomically",
]
