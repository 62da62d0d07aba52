"""Stopping every rank at the same step after SIGTERM or Ctrl-C.

A rank that gets the signal posts a request. Each rank's background thread then holds its main
thread at the next `should_stop`, the ranks compare how many calls they have made, and all stop at
the call after the highest. Until then `should_stop` sends nothing.

A pause, by which the launcher makes room for another host, is such a stop without a signal. Rank 0
takes up the request only in a loop that saves and resumes, so no other program can lose work to it.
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

from fnpar.cluster import notes, watchdog
from fnpar.cluster.console import say
from fnpar.cluster.job import Job
from fnpar.cluster.session import session

# How long a request may go without a call of `should_stop` before the signal takes its course.
_GRACE_SECONDS = 60.0
# Stands for a pause where a signal's number would.
_PAUSE = -1
_SECONDS_BETWEEN_LOOKS = 0.25


def should_stop(step: SupportsInt) -> bool:
    """Tells whether to save and leave the loop, because some rank got SIGTERM or Ctrl-C.

    Call it once a step on every rank. It turns True at the same step on all of them, and stays
    so. It sends nothing and does not wait for the device. From the first call on, those signals no
    longer end the process by themselves. A second Ctrl-C does, and so does a signal that no call
    follows within a minute.

    If the program has restored from a `Checkpointer` that is still open, it also turns True when
    `fnpar launch` has another host to take in. The launcher then runs the program again.

    Args:
        step: The loop's counter, which must be equal on all ranks.

    Example:
        ```python
        for step in range(int(state.step), 10_000):
            state, metrics = train_step(state, batch_at(step))
            if fnpar.should_stop(step):
                break
        checkpoints.save(state)
        ```
    """
    stopping = is_stop_due(step, saves=bool(session.stops.resumed_from))
    if stopping:
        heed()
    return stopping


def is_stop_due(step: SupportsInt, *, saves: bool) -> bool:
    """`should_stop` for a loop that knows whether it `saves`, and calls `heed` if it does stop."""
    stops = session.stops
    if _is_foreign_job():
        return _ask_jax(int(step))
    if not stops.handlers:
        _install()
    watchdog.count_call()
    if stops.calls == 1 and session.progress.steps < 2:  # Else `beat` has done so.
        notes.declare_training()
    _look_for_pause(saves=saves)
    with stops.lock:
        stops.calls += 1
        if stops.received and (session.job is None or session.ending.parting):
            stops.agreed = stops.calls, stops.received
        if stops.agreed and stops.calls >= stops.agreed[0]:
            pause = stops.agreed[1] == _PAUSE
            if not pause or stops.can_pause:  # A loop that does not save may have begun since.
                stops.stopping, stops.pausing = True, pause
                stops.last_signal = signal.SIGTERM if pause else stops.agreed[1]
            if stops.stopping or stops.received == _PAUSE:
                stops.received = None
            stops.agreed = None  # After `received`, or it would be asked anew.
    stopping = stops.stopping
    if stopping and not stops.blocks and _is_interactive():
        _reset()  # The session goes on, and may run the loop again.
    return stopping


def heed() -> int:
    """Records that the loop ends for the stop. Returns 143 or 130, as a shell has the signal."""
    stops = session.stops
    if stops.pausing:
        stops.pausing = False
        notes.declare_paused()
    return 128 + (stops.last_signal or signal.SIGTERM)


def resumes_from(checkpointer: object, *, is_open: bool) -> None:
    """Records that a restart would resume from this checkpointer's folder, until it is closed."""
    known = session.stops.resumed_from
    (known.add if is_open else known.discard)(id(checkpointer))


def _look_for_pause(*, saves: bool) -> None:
    stops = session.stops
    if saves and stops.can_pause is None:
        notes.declare_can_pause()
    stops.can_pause = saves and stops.can_pause is not False
    is_first = session.job is None or session.job.rank == 0
    if stops.can_pause and is_first and time.monotonic() - stops.looked > _SECONDS_BETWEEN_LOOKS:
        stops.looked = time.monotonic()
        if notes.is_pause_wanted() and not (stops.received or stops.stopping):
            stops.received = _PAUSE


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
    notes.declare_signal(number)
    if stops.received not in (None, _PAUSE) or stops.stopping:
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
