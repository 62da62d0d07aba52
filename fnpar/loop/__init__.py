"""`fit` and `evaluate`: the loop around a step, with its data, logs and checkpoints.

`fitting` sets a run up and `running` takes its steps. `feeds` gives them batches, and `logs` keeps
what they report.
"""

from fnpar.loop.consistency import tree_sha256
from fnpar.loop.early_stopping import EarlyStopping
from fnpar.loop.evaluation import evaluate
from fnpar.loop.feeds import Position, global_batch, local_rows
from fnpar.loop.fitting import fit
from fnpar.loop.logs import RunFolder, format_metrics, jsonable, write_atomically
from fnpar.loop.running import StepReport, Stopped

__all__ = [
    "EarlyStopping",
    "Position",
    "RunFolder",
    "StepReport",
    "Stopped",
    "evaluate",
    "fit",
    "format_metrics",
    "global_batch",
    "jsonable",
    "local_rows",
    "tree_sha256",
    "write_atomically",
]
