"""Leaving a job promptly, with the right exit code, and without harm to the other ranks.

At exit JAX waits for every other rank, for minutes, even when they are waiting for this one. And
when rank 0 goes without that wait, JAX aborts the others. There are two ways round this.

- A rank that is known to have failed, by an uncaught exception or a stall, skips the wait.
- Python shows the code of a `SystemExit` to no hook, so a rank cannot tell `sys.exit(3)` from
  success, and treats both alike. It says that it has finished, and all ranks `part`: they
  disconnect from the coordinator, so that each can exit when it likes. The starter sees the true
  code. The others go on with work of their own, and fail if they need the rank that has left.
  After an agreed stop the code is known to be no failure, so ranks part only when all are done.
"""

import atexit
import contextlib
import faulthandler
import logging
import os
import signal
import sys
import time
from typing import NoReturn

from fnpar._errors import UsageError
from fnpar.cluster import notes
from fnpar.cluster.console import name_ranks, say
from fnpar.cluster.job import Job
from fnpar.cluster.session import session
from fnpar.cluster.stalls import Parting, Verdict

# How long a failing rank may spend on its threads, and then on its last output.
_CLEANUP_SECONDS = 2.0
# A starter reports the first error code that it sees, which should be that of a rank that left.
_PRECEDENCE_SECONDS = 5.0


def report_at_exit() -> None:
    """Makes an uncaught exception known to the launcher, if there is one."""
    atexit.register(_report, os.getpid())


def leave_at_exit() -> None:
    """Takes over how this rank ends. Call it after importing JAX, to come before JAX's wait."""
    atexit.register(_leave, os.getpid())


def part(job: Job, parting: Parting) -> None:
    """Disconnects from the coordinator, as every other rank does at the same time."""
    ending = session.ending
    ending.parted_at, ending.parting = time.monotonic(), parting
    with contextlib.suppress(RuntimeError):  # The program is disconnecting by itself.
        job.client.shutdown()
    ending.released.set()


def abort(verdict: Verdict) -> NoReturn:
    """Ends this process from any thread, whatever the main one is doing."""
    session.ending.failing.acquire()
    notes.declare_failure(verdict.cause, blamed=verdict.blamed)
    _end(1, verdict.cause)


def end_if_failed() -> None:
    """Covers an uncaught exception after which Python waits for threads that never end."""
    if error := _uncaught():
        _declare(error)
        time.sleep(_CLEANUP_SECONDS)
        _fail(error)


def _uncaught() -> BaseException | None:
    """The exception that has ended the program. Consoles and test runners record theirs too."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or traceback.tb_frame.f_back or hasattr(sys, "ps1") or sys.flags.inspect:
        return None
    return sys.last_value


def _report(owner: int) -> None:
    if os.getpid() == owner and (error := _uncaught()):
        _declare(error)


def _leave(owner: int) -> None:
    import jax

    if os.getpid() != owner:
        return
    if error := _uncaught():
        _fail(error)
    if (job := session.job) is None:
        return
    try:
        if jax.distributed.is_initialized():
            _finish_computing()
            session.progress.finished = True
            session.ending.released.wait()
    except KeyboardInterrupt as interrupt:
        _fail(interrupt)
    if (parting := session.ending.parting) and session.progress.steps > parting.steps:
        abort(parting.deserted(job.rank))
    if session.stops.last_signal:
        notes.declare_agreed_stop()
    job.close()


def _finish_computing() -> None:
    """Other ranks may need what this one has dispatched. A device runs its programs in order."""
    import jax

    mesh = jax.sharding.Mesh(jax.local_devices(), "devices")
    everywhere = jax.NamedSharding(mesh, jax.sharding.PartitionSpec())
    # An error of an earlier program is for the ranks that read its result.
    with contextlib.suppress(jax.errors.JaxRuntimeError), jax.set_mesh(mesh):
        jax.jit(lambda x: x + 1)(jax.device_put(0, everywhere)).block_until_ready()


def _declare(error: BaseException) -> int:
    """Tells the launcher of an uncaught exception, and returns its exit code."""
    code = 2 if isinstance(error, UsageError) else 1
    code = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else code
    notes.declare_failure(f"{type(error).__name__}: {error}", code=code)
    return code


def _fail(error: BaseException) -> NoReturn:
    session.ending.failing.acquire()
    parting = session.ending.parting
    _end(_declare(error), f"By then {name_ranks(parting.ranks)} had finished." if parting else "")


def _end(code: int, last_words: str = "") -> NoReturn:
    job, ending, pause = session.job, session.ending, 0.0
    if ending.parting:
        pause = max(0.0, ending.parted_at + _PRECEDENCE_SECONDS - time.monotonic())
    elif job and job.rank == 0:
        # When the coordinator goes, JAX aborts the others. Let them give their own reasons first.
        pause = min(3 * job.interval, 1.0)
    try:
        # Output can block for ever. Unlike a thread, this timer can start while Python is exiting.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        faulthandler.dump_traceback_later(pause + _CLEANUP_SECONDS, exit=True, file=nowhere)
        if last_words:
            say(last_words)
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError, ValueError):  # It is closed.
                stream.flush()
        logging.shutdown()
        time.sleep(pause)
    finally:
        os._exit(code)
