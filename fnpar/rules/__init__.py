"""Rules turn the replicas' trees into one tree.

`__all__` is for users. The other names here are for the layers above.
"""

from fnpar.rules._base import Rule, all_weights, inherit, ratio, require_rule
from fnpar.rules._dense import adasum, mean, sum
from fnpar.rules._power_sgd import power_sgd
from fnpar.rules._quantized import one_bit
from fnpar.rules._states import compressor_specs, name_of, numbered
from fnpar.rules._top_k import top_k
from fnpar.rules._two_level import two_level
from fnpar.rules._upgrading import upgraded

__all__ = ["Rule", "adasum", "mean", "one_bit", "power_sgd", "sum", "top_k", "two_level"]
