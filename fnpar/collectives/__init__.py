"""Collectives on pytrees, over the named axes of `shard_map`, `pmap` or `vmap`."""

from fnpar.collectives._adasum import adasum, adasum_stacked
from fnpar.collectives._linear import all_gather, broadcast, mean, sum

__all__ = ["adasum", "adasum_stacked", "all_gather", "broadcast", "mean", "sum"]
