"""Strategies say where a rule meets an Optax optimizer.

`__all__` is for users. The other names here are for the layers above.
"""

from fnpar.strategies._adascale import adascale
from fnpar.strategies._base import (
    Exchange,
    Outcome,
    Progress,
    Strategy,
    Update,
    all_finite,
    check_inputs,
    is_schedule,
    require_strategy,
    select,
)
from fnpar.strategies._consensus import consensus, distance, offset
from fnpar.strategies._local import at_fixed_rate, forgetting, local, unguarded
from fnpar.strategies._named import (
    adasum,
    bmuf,
    dgc,
    diloco,
    local_sgd,
    mean,
    one_bit_sgd,
    power_sgd,
    sparse_loco,
)
from fnpar.strategies._optax import distributed_optimizer, state_specs
from fnpar.strategies._probes import copy_leaves, shifted
from fnpar.strategies._rescaling import rescaled
from fnpar.strategies._sharded import AGREED, MARKS, SUMMED, agreed, is_linear, summed
from fnpar.strategies._synchronous import synchronous

__all__ = [
    "Strategy",
    "adascale",
    "adasum",
    "bmuf",
    "dgc",
    "diloco",
    "local",
    "local_sgd",
    "mean",
    "one_bit_sgd",
    "power_sgd",
    "sparse_loco",
    "synchronous",
]
