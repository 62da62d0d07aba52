"""`fit` and `evaluate`: the loop around a step, with its data, logs and checkpoints.

`fitting` sets a run up, `identity` makes sure that it is the checkpoint's, and `running` takes its
steps. `feeds` gives them batches, `growth` makes those larger, and `logs` keeps what they report.
"""

from fnpar.loop.consistency import tree_sha256
from fnpar.loop.early_stopping import EarlyStopping
from fnpar.loop.evaluation import evaluate
from fnpar.loop.feeds import (
    Position,
    changed_fields,
    fingerprint,
    global_batch,
    local_rows,
    read_batches,
)
from fnpar.loop.fitting import fit
from fnpar.loop.growth import BatchGrowth, scheduled_lengths
from fnpar.loop.logs import (
    RunFolder,
    format_metrics,
    jsonable,
    not_ours,
    require_own_logs,
    write_atomically,
)
from fnpar.loop.ranking import AUC
from fnpar.loop.running import StepReport, Stopped

__all__ = [
    "AUC",
    "BatchGrowth",
    "EarlyStopping",
    "Position",
    "RunFolder",
    "StepReport",
    "Stopped",
    "changed_fields",
    "evaluate",
    "fingerprint",
    "fit",
    "format_metrics",
    "global_batch",
    "jsonable",
    "local_rows",
    "not_ours",
    "read_batches",
    "require_own_logs",
    "scheduled_lengths",
    "tree_sha256",
    "write_atomically",
]
