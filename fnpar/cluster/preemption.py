"""Stopping every rank at the same step after SIGTERM or Ctrl-C.

A rank that gets the signal posts a request. Each rank's background thread then holds its main
thread at the next `should_stop`, the ranks compare how many calls they have made, and all stop at
the call after the highest. Until then `should_stop` sends nothing.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import SupportsInt

from fnpar.cluster import watchdog
from fnpar.cluster.job import Job, say
from fnpar.cluster.session import session

# How long a request may go without a call of `should_stop` before the signal takes its course.
_GRACE_SECONDS = 60.0


def should_stop(step: SupportsInt) -> bool:
    """Tells whether to save and leave the loop, because some rank got SIGTERM or Ctrl-C.

    Call it once a step on every rank. It turns True at the same step on all of them, and stays
    so. It sends nothing and does not wait for the device. From the first call on, those signals no
    longer end the process by themselves. A second Ctrl-C does, and so does a signal that no call
    follows within a minute.

    Args:
        step: The loop's counter, which must be equal on all ranks.

    Example:
        Your own loop needs only the `if`. The `with` hands the signals back after the example.

        >>> import signal, fnpar
        >>> with fnpar.cluster.preemption.catching():
        ...     for step in range(10_000):
        ...         if step == 3:
        ...             signal.raise_signal(signal.SIGTERM)  # As a scheduler would.
        ...         if fnpar.should_stop(step):
        ...             print("Save step", step)
        ...             break
        Save step 3
    """
    stops = session.stops
    if _is_foreign_job():
        return _ask_jax(int(step))
    if not stops.handlers:
        _install()
    watchdog.count_call()
    with stops.lock:
        stops.calls += 1
        if stops.received and (session.job is None or session.ending.parting):
            stops.agreed = stops.calls, stops.received
        if stops.agreed and stops.calls >= stops.agreed[0]:
            stops.stopping, stops.last_signal = True, stops.agreed[1]
            stops.received = stops.agreed = None  # In this order, or it would be asked anew.
    stopping = stops.stopping
    if stopping and not stops.blocks and _is_interactive():
        _reset()  # The session goes on, and may run the loop again.
    return stopping


@contextlib.contextmanager
def catching() -> Iterator[None]:
    """Within the block the signals only ask for a stop; after it, all is as it was before."""
    stops = session.stops
    installed = not stops.handlers and not _is_foreign_job() and _install()
    stops.blocks += 1
    try:
        yield
    finally:
        stops.blocks -= 1
        if installed:
            _reset()
        elif not stops.handlers:
            stops.stopping = False  # Off the main thread, stopped by another rank's signal.


def exit_code() -> int:
    """What to exit with after a stop: 143 for SIGTERM or 130 for Ctrl-C, as shells have it."""
    return 128 + (session.stops.last_signal or signal.SIGTERM)


def start(job: Job) -> None:
    """Listens for any rank's request until the job is closed."""
    stops = session.stops

    def agree_on_stop() -> None:
        key = f"stop/{stops.rounds}"
        if stops.agreed:
            return
        if received := stops.received:
            job.put(key, received)
        if number := job.peek(key):
            with stops.lock:
                call, number = job.gather("stop-at", (stops.calls + 1, number), max)
                stops.agreed = call, number
                stops.rounds += 1

    job.every_interval(agree_on_stop, times=4)


def _install() -> bool:
    if threading.current_thread() is not threading.main_thread():
        return False
    session.stops.owner = os.getpid()
    for number in (signal.SIGTERM, signal.SIGINT):
        session.stops.handlers[number] = signal.signal(number, _on_signal)
    return True


def _reset() -> None:
    stops = session.stops
    while stops.handlers:
        number, handler = stops.handlers.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
    stops.received, stops.stopping = None, False


def _on_signal(number: int, frame: FrameType | None) -> None:
    stops = session.stops
    if os.getpid() != stops.owner:  # A forked worker, with nothing to save.
        if number == signal.SIGTERM:
            os._exit(128 + number)
        return
    if number == signal.SIGINT:
        # The system's own action needs no help from Python, which may be stuck in a collective.
        signal.signal(number, signal.default_int_handler if _is_interactive() else signal.SIG_DFL)
    if stops.received or stops.stopping:
        return
    stops.received = number
    hint = " Press Ctrl-C again to quit at once." if number == signal.SIGINT else ""
    say(f"Got {signal.Signals(number).name}; stopping at the next step.{hint}")
    if not stops.blocks and not _is_interactive():
        threading.Thread(target=_end_if_unheeded, args=(number,), daemon=True).start()


def _end_if_unheeded(number: int) -> None:
    stops, calls = session.stops, -1
    while stops.received and not stops.blocks:
        if calls == stops.calls:
            say("The program no longer calls should_stop(); ending it.")
            os._exit(128 + number)
        calls = stops.calls
        time.sleep(_GRACE_SECONDS)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def _is_foreign_job() -> bool:
    """Whether the program started `jax.distributed` itself, which then has SIGTERM."""
    jax = sys.modules.get("jax")
    return session.job is None and jax is not None and jax.distributed.is_initialized()


def _ask_jax(step: int) -> bool:
    from jax.experimental.multihost_utils import reached_preemption_sync_point

    session.stops.stopping = session.stops.stopping or reached_preemption_sync_point(step)
    return session.stops.stopping
