"""`fnpar launch`, which imports no JAX.

Each host's launcher (`node`) runs its `ranks` and reports to one `referee`, which lives in node
0's launcher and decides when all start, stop and start again. Other hosts reach it by a `link`.
"""

from fnpar.cluster.launcher.launching import launch

__all__ = ["launch"]
