"""Jobs of several processes: start-up, agreement, stops, stalls and the launcher.

Importing it loads no JAX, so that the launcher starts at once.
"""

from fnpar.cluster.console import say
from fnpar.cluster.job import Job
from fnpar.cluster.outcomes import on_first_process, together
from fnpar.cluster.preemption import should_stop
from fnpar.cluster.startup import init

__all__ = [
    "Job",
    "agreement",
    "init",
    "launcher",
    "memory",
    "notes",
    "on_first_process",
    "preemption",
    "say",
    "should_stop",
    "together",
    "watchdog",
]
