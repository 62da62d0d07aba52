"""Leaving a job without hanging.

At exit JAX waits for every other rank, for minutes, even when this one has failed and the others
are waiting for it in a collective. So a rank that fails skips that wait. A rank that succeeds
waits for as long as the others need, under the watchdog.
"""

import atexit
import contextlib
import functools
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn

from fnpar._errors import UsageError
from fnpar.cluster import notes, system_exit
from fnpar.cluster.job import Job, say

_CLEANUP_SECONDS = 2.0


def abort(job: Job, cause: str, *, blamed: list[int]) -> NoReturn:
    """Ends this process from any thread, whatever the main one is doing."""
    notes.declare_failure(cause, blamed=blamed)
    _end_soon(1)
    say(cause)
    _end(job, 1)


@functools.cache
def report_exceptions() -> None:
    """Makes an uncaught exception known to the launcher, and a `UsageError` exit with 2."""
    previous_hook = sys.excepthook

    def on_exception(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        notes.declare_failure(f"{kind.__name__}: {error}")
        previous_hook(kind, error, traceback)
        if not hasattr(sys, "ps1") and not sys.flags.inspect:
            raise SystemExit(_code_for(error))

    sys.excepthook = on_exception


def install(job: Job, *, finish: Callable[[], None], stop_code: Callable[[], int | None]) -> None:
    """Takes over how this process ends.

    Args:
        job: The job to leave.
        finish: Waits for the other ranks. Called after success.
        stop_code: The exit code of a stop that all ranks have agreed on, which is a success too.
    """
    failures: list[int] = []
    owner = os.getpid()

    def on_code(code: int) -> None:
        if code not in (0, stop_code()) and os.getpid() == owner:
            failures.append(code)
            _end_soon(code)  # Python joins threads before it calls `at_exit`.

    def at_exit() -> None:
        if os.getpid() != owner:
            return
        error = getattr(sys, "last_value", None)
        if error is not None and not failures:  # Another library's hook has replaced ours.
            on_code(_code_for(error))
        if failures:
            _end(job, failures[0])
        finish()
        job.close()

    system_exit.watch(on_code)
    atexit.register(at_exit)  # After JAX's own, so it runs before it.


def _code_for(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    return 2 if isinstance(error, UsageError) else 1


def _end_soon(code: int) -> None:
    timer = threading.Timer(_CLEANUP_SECONDS, os._exit, (code,))
    timer.daemon = True
    timer.start()


def _end(job: Job, code: int) -> NoReturn:
    for flush in (sys.stdout.flush, sys.stderr.flush, logging.shutdown):
        with contextlib.suppress(Exception):
            flush()
    if job.rank == 0:
        # When the coordinator goes, JAX aborts the others. Let them give their own reasons first.
        time.sleep(min(3 * job.interval, 1.0))
    os._exit(code)
