"""`fit` and `evaluate`: the loop around a step, with its data, logs and checkpoints.

`fitting` sets a run up and `running` takes its steps. `feeds` gives them batches, and `logs` keeps
what they report.
"""

from fnpar.loop.consistency import tree_sha256
from fnpar.loop.early_stopping import EarlyStopping
from fnpar.loop.evaluation import evaluate
from fnpar.loop.feeds import Position, global_batch, local_rows
from fnpar.loop.fitting import StepReport, Stopped, fit
from fnpar.loop.logs import RunFolder, describe, plain, write_atomically

__all__ = [
    "EarlyStopping",
    "Position",
    "RunFolder",
    "StepReport",
    "Stopped",
    "describe",
    "evaluate",
    "fit",
    "global_batch",
    "local_rows",
    "plain",
    "tree_sha256",
    "write_atomically",
]
