"""Collectives on pytrees, over the named axes of `shard_map`, `pmap` or `vmap`.

`__all__` is for users. The other names here are for the layers above.
"""

from fnpar.collectives._adasum import adasum, adasum_of_leaves, adasum_stacked
from fnpar.collectives._axes import (
    DATA_AXIS,
    REPLICA_AXES,
    STEP_AXES,
    Axes,
    AxisName,
    is_bound,
    naming,
    split_like,
)
from fnpar.collectives._buckets import (
    default_bucket_bytes,
    from_wire,
    on_cpu,
    split_columns,
    to_wire,
)
from fnpar.collectives._counts import Counts, scale
from fnpar.collectives._devices import Devices
from fnpar.collectives._layers import Mask, Names, Part, count_layers, stacked_leaves
from fnpar.collectives._leaves import require_floats, require_groups
from fnpar.collectives._linear import ASSUMED_WEIGHT, all_gather, broadcast, mean, sum
from fnpar.collectives._order import find_orders, in_orders
from fnpar.collectives._schedule import plan
from fnpar.collectives._shards import (
    STATE_THEM,
    WHOLE_LEAVES,
    Shard,
    any_shard,
    axes_of,
    dividing,
    holding,
    holding_parts,
    parts_of,
    sum_over_layers,
    sum_over_shards,
    typed_like,
    varying_on_shards,
)
from fnpar.collectives._slices import Reducer
from fnpar.collectives._stacks import unstack
from fnpar.collectives._traffic import Traffic, count_traffic
from fnpar.collectives._varying import varying_axes

__all__ = ["adasum", "adasum_stacked", "all_gather", "broadcast", "mean", "sum"]
