"""`fnpar launch`, which imports no JAX.

Each host's launcher (`node`) runs its `ranks` and reports to one `referee`, which lives in node
0's launcher and decides when all start, stop and start again. It keeps a `roster` of the
hosts, and a `seating` chooses among them. Other hosts reach it by a `link`, through a `door` that
opens to those who prove the job's `secret` on the `wire`. A restart promotes `standbys`, which
have done their imports.
"""

from fnpar.cluster.launcher.launching import launch

__all__ = ["launch"]
