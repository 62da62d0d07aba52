"""Stopping every rank at the same step after SIGTERM or Ctrl-C.

A rank that gets the signal posts a request. Each rank's background thread then holds its main
thread at the next `should_stop`, the ranks compare how many calls they have made, and all stop at
the call after the highest. Until then `should_stop` sends nothing.
"""

import contextlib
import dataclasses
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any, SupportsInt

from fnpar.cluster import job, watchdog

# How long a request may go without a call of `should_stop` before the signal takes its course.
_GRACE_SECONDS = 60.0


@dataclasses.dataclass
class _State:
    """What this process knows of stops.

    Attributes:
        handlers: The handlers that ours replaced; empty while ours are not installed.
        owner: The process that installed them.
        blocks: How many `catching` blocks are open.
        calls: Calls of `should_stop` so far.
        received: The signal that this process got and has not yet stopped for.
        agreed: The call at which all ranks stop, and the signal behind it.
        stopping: Whether `should_stop` has returned True.
        last_signal: The signal behind the latest stop.
        rounds: Stops that the ranks have agreed on so far.
    """

    handlers: dict[int, Any] = dataclasses.field(default_factory=dict)
    owner: int = 0
    blocks: int = 0
    calls: int = 0
    received: int | None = None
    agreed: tuple[int, int] | None = None
    stopping: bool = False
    last_signal: int | None = None
    rounds: int = 0
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


_state = _State()


def should_stop(step: SupportsInt) -> bool:
    """Whether to save and leave the loop, because some rank got SIGTERM or Ctrl-C.

    Call it once a step on every rank. It turns True at the same step on all of them, and stays
    so. From the first call on, those signals no longer end the process by themselves; a second
    Ctrl-C does, and so does a signal that no call follows within a minute.

    Example:
        >>> for step in range(int(state.step), 10_000):  # doctest: +SKIP
        ...     state, metrics = train_step(state, batch_at(step))
        ...     if fnpar.should_stop(step):
        ...         checkpoints.save(state)
        ...         break

    Args:
        step: The loop's counter, equal on all ranks.
    """
    if job.current is None and _is_foreign_job():
        return _ask_jax(int(step))
    if not _state.handlers:
        _install()
    watchdog.count_call()
    with _state.lock:
        _state.calls += 1
        if job.current is None and _state.received:
            _state.agreed = _state.calls, _state.received
        if _state.agreed and _state.calls >= _state.agreed[0]:
            _state.stopping, _state.last_signal = True, _state.agreed[1]
            _state.received = _state.agreed = None  # In this order, or it would be asked anew.
    stopping = _state.stopping
    if stopping and not _state.blocks and _is_interactive():
        _reset()  # The session goes on, and may run the loop again.
    return stopping


@contextlib.contextmanager
def catching() -> Iterator[None]:
    """Within the block the signals only ask for a stop; after it, all is as it was before."""
    installed = not _state.handlers and not (job.current is None and _is_foreign_job())
    installed = installed and _install()
    _state.blocks += 1
    try:
        yield
    finally:
        _state.blocks -= 1
        if installed:
            _reset()
        elif not _state.handlers:
            _state.stopping = False  # Off the main thread, stopped by another rank's signal.


def exit_code() -> int:
    """What to exit with after a stop: 143 for SIGTERM or 130 for Ctrl-C, as shells have it."""
    return stop_code() or 128 + signal.SIGTERM


def stop_code() -> int | None:
    """`exit_code()` if there has been a stop."""
    return _state.last_signal and 128 + _state.last_signal


def start(current: job.Job) -> None:
    """Listens for any rank's request until the job is closed."""

    def agree_on_stop() -> None:
        key = f"stop/{_state.rounds}"
        if _state.agreed:
            return
        if received := _state.received:
            current.put(key, received)
        if number := current.peek(key):
            with _state.lock:
                call, number = current.gather("stop-at", (_state.calls + 1, number), max)
                _state.agreed = call, number
                _state.rounds += 1

    current.every_interval(agree_on_stop, times=4)


def _install() -> bool:
    if threading.current_thread() is not threading.main_thread():
        return False
    _state.owner = os.getpid()
    for number in (signal.SIGTERM, signal.SIGINT):
        _state.handlers[number] = signal.signal(number, _on_signal)
    return True


def _reset() -> None:
    while _state.handlers:
        number, handler = _state.handlers.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
    _state.received, _state.stopping = None, False


def _on_signal(number: int, frame: FrameType | None) -> None:
    if os.getpid() != _state.owner:  # A forked worker, with nothing to save.
        if number == signal.SIGTERM:
            os._exit(128 + number)
        return
    if number == signal.SIGINT:
        # The system's own action needs no help from Python, which may be stuck in a collective.
        signal.signal(number, signal.default_int_handler if _is_interactive() else signal.SIG_DFL)
    if _state.received or _state.stopping:
        return
    _state.received = number
    hint = " Press Ctrl-C again to quit at once." if number == signal.SIGINT else ""
    job.say(f"Got {signal.Signals(number).name}; stopping at the next step.{hint}")
    if not _state.blocks and not _is_interactive():
        threading.Thread(target=_end_if_unheeded, args=(number,), daemon=True).start()


def _end_if_unheeded(number: int) -> None:
    calls = -1
    while _state.received and not _state.blocks:
        if calls == _state.calls:
            job.say("The program no longer calls should_stop(); ending it.")
            os._exit(128 + number)
        calls = _state.calls
        time.sleep(_GRACE_SECONDS)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def _is_foreign_job() -> bool:
    """Whether the program started `jax.distributed` itself, which then has SIGTERM."""
    jax = sys.modules.get("jax")
    return jax is not None and jax.distributed.is_initialized()


def _ask_jax(step: int) -> bool:
    from jax.experimental.multihost_utils import reached_preemption_sync_point

    _state.stopping = _state.stopping or reached_preemption_sync_point(step)
    return _state.stopping
