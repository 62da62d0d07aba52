"""Finding ranks that have stopped, got stuck or lost their link.

The training code only bumps counters. A thread on each rank posts them to the coordinator, rank 0
judges them (see `stalls`), and the other ranks watch rank 0 and its verdict. In a lone process
nothing reads the counters.
"""

import contextlib
import dataclasses
import time
import weakref
from collections.abc import Iterator
from typing import Any

from fnpar.cluster import exits, notes, threads, timeouts
from fnpar.cluster.console import say
from fnpar.cluster.job import Job
from fnpar.cluster.session import session
from fnpar.cluster.stalls import Judge, Parting, Pulse, Verdict, silence

_COMPILATION_EVENTS = "/jax/core/compile/"
_COMPILING = "compiling"


def beat(output: Any = None) -> None:
    """Counts a dispatched training step, which is running until the array `output` is ready."""
    session.progress.steps += 1
    if session.progress.steps == 2:  # By now the first has been compiled, and perhaps has run.
        notes.declare_training()
    if output is not None:
        session.progress.outputs.append(output)


def count_call() -> None:
    """Counts some other call that every rank makes, which shows who is behind within a step."""
    session.progress.calls += 1


def count_work() -> None:
    """Shows that long work advances. Ranks need not call it equally often."""
    session.progress.work += 1


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Marks a wait for the other ranks, so that a stall is blamed on those outside it."""
    session.progress.waits.append(None)
    try:
        yield
    except (RuntimeError, ValueError):  # JAX raises either for a failed collective.
        if session.job and (parting := session.ending.parting):  # That is why the wait failed.
            exits.abort(parting.deserted(session.job.rank))
        raise
    finally:
        session.progress.waits.pop()


@contextlib.contextmanager
def meeting() -> Iterator[None]:
    """Marks a wait for the other ranks that each of them must come to in turn.

    No excuse holds meanwhile: a rank that is late for a good reason has its own.
    """
    count_call()
    session.progress.meeting = True
    try:
        with waiting():
            yield
    finally:
        session.progress.meeting = False


@contextlib.contextmanager
def excused(reason: str) -> Iterator[None]:
    """Marks work that may take longer than the stall time-out. Nests, and works on any thread.

    A rank that stops or dies meanwhile is still found, and so is one stuck at an earlier point. One
    that keeps the others waiting has until the deadline, which `count_work` puts off.

    Args:
        reason: What the rank is doing, such as "saving a checkpoint".
    """
    session.progress.excuses.append(reason)
    try:
        yield
    finally:
        session.progress.excuses.remove(reason)


def start(job: Job, timeout: float) -> None:
    """Watches the job until it is closed."""
    _excuse_compilations()
    watch = _Watch(job, Judge(job.size, timeout, timeouts.deadline(timeout)))
    # Two threads, because a request to a frozen coordinator never returns.
    job.every_interval(watch.report)
    job.every_interval(watch.keep_time)
    job.every_interval(exits.end_if_failed)


def _excuse_compilations() -> None:
    """Covers every `jax.jit` of the user's: JAX announces when one starts and ends compiling."""
    import jax.monitoring

    def started(event: str, value: float, **_: Any) -> None:
        if event.startswith(_COMPILATION_EVENTS):
            session.progress.excuses.append(_COMPILING)

    def ended(event: str, duration_secs: float, **_: Any) -> None:
        if event.startswith(_COMPILATION_EVENTS):
            with contextlib.suppress(ValueError):
                session.progress.excuses.remove(_COMPILING)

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
    _last_idle: float = 0.0
    _sight: threads.Sight | None = None
    _looked: float = 0.0
    _awaited: list[weakref.ref[Any]] = dataclasses.field(default_factory=list)
    _pending: list[Any] = dataclasses.field(default_factory=list)

    def report(self) -> None:
        if session.ending.parting:
            return self._watch_alone(session.ending.parting)
        self._count += 1
        self.job.put(f"pulse/{self.job.rank}", self._pulse())
        if self.job.rank == 0:
            reports = {rank: Pulse(*row) for rank, row in self.job.peek_all("pulse").items()}
            verdict = self.judge.review(self._clock, reports)
            if self.judge.notice:
                say(self.judge.notice)
            parts = isinstance(verdict, Parting)
            self.job.put("verdict", (self._count, verdict, parts, self.judge.suspicious))
            fields: Any = verdict
        else:
            news = self.job.peek("verdict") or (0, None, False, False)
            count, fields, parts, self.judge.suspicious = news
            if count != self._leader_count:
                self._leader_count, self._leader_heard = count, self._clock
        if parts:
            exits.part(self.job, Parting(*fields))
            self._last_idle = self._clock
        elif fields:
            self._end(Verdict(*fields))

    def keep_time(self) -> None:
        # Time in which this process did not run is not counted, so that a job survives being
        # suspended and resumed as a whole.
        now = time.monotonic()
        self._clock += min(now - self._last_tick, 2 * self.job.interval)
        self._last_tick = now
        unheard = self._clock - self._leader_heard >= self.judge.timeout
        if unheard and self.job.rank != 0 and not session.ending.parting:
            self._end(silence([0], self.judge.timeout))

    def _pulse(self) -> Pulse:
        own = session.progress
        finished = own.finished  # First, so that the counts beside it are final.
        excuses = [] if own.meeting else list(own.excuses)
        doing = _COMPILING if _COMPILING in excuses else "".join(excuses[-1:])
        pulse = Pulse(
            self._count,
            own.steps,
            own.calls,
            waiting=bool(own.waits) and doing != _COMPILING,
            doing=doing,
            finished=finished,
            running=sum(not output.is_ready() for output in list(own.outputs)),
            stopped=session.stops.last_signal is not None,
            work=own.work,
        )
        if not self.judge.suspicious:
            self._sight, self._awaited = None, []
        elif self._sight is None or self._clock - self._looked >= self.judge.timeout / 2:
            self._sight, self._looked = threads.look(), self._clock
            if doing:
                self._count_finished_arrays()
        return pulse._replace(**self._sight._asdict()) if self._sight else pulse

    def _count_finished_arrays(self) -> None:
        """Work of the user's own, such as generating text, shows its progress in no other way."""
        unfinished = threads.unfinished_arrays()
        if {id(earlier()) for earlier in self._awaited} - set(map(id, unfinished)):
            count_work()
        self._awaited = list(map(weakref.ref, unfinished))

    def _watch_alone(self, parting: Parting) -> None:
        """An accelerator's collective may wait for ever for a rank that has left."""
        import jax

        # A CPU's fails by itself. Arrays that come and go are the rank's own work.
        pending = [] if jax.default_backend() == "cpu" else threads.unfinished_arrays()
        lasting = any(x is earlier for x in pending for earlier in self._pending)
        self._pending = pending
        if not session.progress.waits and not lasting:
            self._last_idle = self._clock
        stuck = self._clock - self._last_idle >= self.judge.timeout
        if stuck or session.progress.steps > parting.steps:
            exits.abort(parting.deserted(self.job.rank))

    def _end(self, verdict: Verdict) -> None:
        import jax

        if jax.distributed.is_initialized():  # Else the program has left the job by itself.
            exits.abort(verdict)
