"""Finding ranks that have stopped, got stuck or lost their link.

The training code only bumps counters. A thread on each rank posts them to the coordinator, rank 0
judges them (see `stalls`), and the other ranks watch rank 0 and its verdict. In a lone process
nothing reads the counters.
"""

import collections
import contextlib
import dataclasses
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from fnpar.cluster import exits
from fnpar.cluster.job import Job
from fnpar.cluster.stalls import Judge, Pulse, Verdict, silence

_COMPILATION_EVENTS = "/jax/core/compile/"
_LIBRARIES = {"fnpar", "jax", "jaxlib", "orbax", "numpy", "contextlib", "threading", "queue"}


@dataclasses.dataclass
class _Progress:
    steps: int = 0
    calls: int = 0
    finished: bool = False
    meeting: bool = False
    # Lists, because threads can append and remove without a lock.
    waits: list[None] = dataclasses.field(default_factory=list)
    excuses: list[str] = dataclasses.field(default_factory=list)


_progress = _Progress()
_outputs: collections.deque[Any] = collections.deque(maxlen=16)


def beat(output: Any = None) -> None:
    """Counts a dispatched training step, which is running until the array `output` is ready."""
    _progress.steps += 1
    if output is not None:
        _outputs.append(output)


def count_call() -> None:
    """Counts some other call that every rank makes, which shows who is behind within a step."""
    _progress.calls += 1


def finish() -> None:
    """Records that this rank's program has ended."""
    _progress.finished = True


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Marks a wait for the other ranks, so that a stall is blamed on those outside it."""
    _progress.waits.append(None)
    try:
        yield
    finally:
        _progress.waits.pop()


@contextlib.contextmanager
def meeting() -> Iterator[None]:
    """Marks a wait for the other ranks that each of them must come to in turn.

    No excuse holds meanwhile: a rank that is late for a good reason has its own.
    """
    count_call()
    _progress.meeting = True
    try:
        with waiting():
            yield
    finally:
        _progress.meeting = False


@contextlib.contextmanager
def excused(reason: str) -> Iterator[None]:
    """Marks work that may take longer than the stall time-out. Nests, and works on any thread.

    A rank that stops or dies meanwhile is still found, and so is one stuck at an earlier point.
    """
    _progress.excuses.append(reason)
    try:
        yield
    finally:
        _progress.excuses.remove(reason)


def start(job: Job, timeout: float) -> None:
    """Watches the job until it is closed."""
    _excuse_compilations()
    watch = _Watch(job, Judge(job.size, timeout))
    # Two threads, because a request to a frozen coordinator never returns.
    job.every_interval(watch.report)
    job.every_interval(watch.keep_time)


def _excuse_compilations() -> None:
    """Covers every `jax.jit` of the user's: JAX announces when one starts and ends compiling."""
    import jax.monitoring

    def started(event: str, value: float, **_: Any) -> None:
        if event.startswith(_COMPILATION_EVENTS):
            _progress.excuses.append(event)

    def ended(event: str, duration_secs: float, **_: Any) -> None:
        with contextlib.suppress(ValueError):
            _progress.excuses.remove(event)

    jax.monitoring.register_scalar_listener(started)
    jax.monitoring.register_event_duration_secs_listener(ended)


@dataclasses.dataclass
class _Watch:
    job: Job
    judge: Judge
    _count: int = 0
    _clock: float = 0.0
    _last_tick: float = dataclasses.field(default_factory=time.monotonic)
    _leader_count: int = 0
    _leader_heard: float = 0.0

    def report(self) -> None:
        self._count += 1
        # `finished` is read first, so that the counts beside it are final.
        finished, steps, calls = _progress.finished, _progress.steps, _progress.calls
        waits, excused = bool(_progress.waits), bool(_progress.excuses) and not _progress.meeting
        running = sum(not output.is_ready() for output in list(_outputs))
        pulse = Pulse(self._count, steps, calls, waits, excused, finished, _place(), running)
        self.job.put(f"pulse/{self.job.rank}", pulse)
        if self.job.rank == 0:
            reports = {rank: Pulse(*row) for rank, row in self.job.peek_all("pulse").items()}
            verdict = self.judge.review(self._clock, reports)
            self.job.put("verdict", (self._count, verdict))
        else:
            count, verdict = self.job.peek("verdict") or (0, None)
            if count != self._leader_count:
                self._leader_count, self._leader_heard = count, self._clock
        if verdict:
            self._end(Verdict(*verdict))

    def keep_time(self) -> None:
        # Time in which this process did not run is not counted, so that a job survives being
        # suspended and resumed as a whole.
        now = time.monotonic()
        self._clock += min(now - self._last_tick, 2 * self.job.interval)
        self._last_tick = now
        if self.job.rank != 0 and self._clock - self._leader_heard >= self.judge.timeout:
            self._end(silence([0], self.judge.timeout))

    def _end(self, verdict: Verdict) -> None:
        import jax

        if jax.distributed.is_initialized():  # Else the program has left the job by itself.
            exits.abort(self.job, verdict.cause, blamed=verdict.blamed)


def _place() -> str:
    """The main thread's innermost line outside the libraries, or else its innermost."""
    innermost = frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    frame = frame or innermost
    if frame is None:
        return "the end of its program"
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
