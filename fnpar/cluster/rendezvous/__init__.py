"""How a process finds the others of its job, before JAX has a back end.

The environment gives its `placement`. It is then `connecting` to rank 0, and the ranks of one host
share out its `gpus`.
"""

from fnpar.cluster.rendezvous.connecting import connect, keep_nccl_on_loopback
from fnpar.cluster.rendezvous.gpus import take_own_gpus
from fnpar.cluster.rendezvous.placement import Placement, detect

__all__ = ["Placement", "connect", "detect", "keep_nccl_on_loopback", "take_own_gpus"]
