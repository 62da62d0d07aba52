"""Functional distributed training for JAX.

Names load on first use, so that importing the package, and with it the launcher, needs no JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fnpar import collectives, data, experimental, models, rules, sparse, strategies, testing
    from fnpar._errors import Diverged, UsageError
    from fnpar._trees import PerReplica
    from fnpar.checkpoints import Checkpointer, warm_start
    from fnpar.cluster import init, should_stop
    from fnpar.exporting import export
    from fnpar.loop import (
        AUC,
        BatchGrowth,
        EarlyStopping,
        StepReport,
        Stopped,
        evaluate,
        fit,
        global_batch,
        local_rows,
    )
    from fnpar.step import (
        REPLICA_AXES,
        Precision,
        TrainState,
        fully_sharded,
        gradients,
        make_mesh,
        parallelize,
        pipeline,
    )
    from fnpar.strategies import distributed_optimizer, state_specs

__version__ = "0.2.0"

__all__ = [
    "AUC",
    "REPLICA_AXES",
    "BatchGrowth",
    "Checkpointer",
    "Diverged",
    "EarlyStopping",
    "PerReplica",
    "Precision",
    "StepReport",
    "Stopped",
    "TrainState",
    "UsageError",
    "collectives",
    "data",
    "distributed_optimizer",
    "evaluate",
    "experimental",
    "export",
    "fit",
    "fully_sharded",
    "global_batch",
    "gradients",
    "init",
    "local_rows",
    "make_mesh",
    "models",
    "parallelize",
    "pipeline",
    "rules",
    "should_stop",
    "sparse",
    "state_specs",
    "strategies",
    "testing",
    "warm_start",
]

_HOMES = {
    "AUC": "loop",
    "REPLICA_AXES": "step",
    "BatchGrowth": "loop",
    "Checkpointer": "checkpoints",
    "Diverged": "_errors",
    "EarlyStopping": "loop",
    "PerReplica": "_trees",
    "Precision": "step",
    "StepReport": "loop",
    "Stopped": "loop",
    "TrainState": "step",
    "UsageError": "_errors",
    "distributed_optimizer": "strategies",
    "evaluate": "loop",
    "export": "exporting",
    "fit": "loop",
    "fully_sharded": "step",
    "global_batch": "loop",
    "gradients": "step",
    "init": "cluster",
    "local_rows": "loop",
    "make_mesh": "step",
    "parallelize": "step",
    "pipeline": "step",
    "should_stop": "cluster",
    "state_specs": "strategies",
    "warm_start": "checkpoints",
}


def _load(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"fnpar.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"fnpar.{name}")
    raise AttributeError(f"module 'fnpar' has no attribute {name!r}")


if not TYPE_CHECKING:  # Or type checkers would accept any name.
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
