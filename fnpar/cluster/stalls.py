"""Deciding from the ranks' reports whether a job has stalled, who is to blame, and when it ends."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

# Ranks read their data and build their models at different speeds.
PATIENCE_BEFORE_FIRST_STEP = 10
# Ranks that finish within this long of each other leave together.
PARTING_SECONDS = 2.0
REMEDY = "If this wait is normal, raise stall_timeout in fnpar.init(), or FNPAR_STALL_TIMEOUT."


class Pulse(NamedTuple):
    """One rank's report.

    Attributes:
        serial: Grows with every report, for as long as the process runs and can be reached.
        steps: Training steps dispatched.
        calls: Other calls that every rank makes in the same order.
        waiting: Whether it is in a call that needs the other ranks.
        excused: Whether it is compiling, saving or evaluating.
        finished: Whether its program has ended, and its devices have done all that it dispatched.
        place: The line that its main thread is at, if the judge has asked.
        running: Steps that it has dispatched and its devices have not finished.
        stopped: Whether it has taken part in a stop that all ranks agreed on.
    """

    serial: int = 0
    steps: int = 0
    calls: int = 0
    waiting: bool = False
    excused: bool = False
    finished: bool = False
    place: str = "an unknown place"
    running: int = 0
    stopped: bool = False

    @property
    def position(self) -> tuple[int, int, bool]:
        return self.steps, self.calls, self.waiting


class Verdict(NamedTuple):
    """Why the job cannot go on, and the ranks at fault if they are known."""

    cause: str
    blamed: list[int]


class Parting(NamedTuple):
    """The end of a job: the ranks that finished after the fewest steps, and that number."""

    ranks: list[int]
    steps: int

    def deserted(self, rank: int) -> Verdict:
        """The verdict of a rank that turns out to need them still."""
        return Verdict(
            f"Unequal step counts: {name_ranks(self.ranks)} finished after {self.steps} steps, but "
            f"rank {rank} went on. Every rank must take the same steps, and make the same calls.",
            self.ranks,
        )


def name_ranks(ranks: Iterable[int]) -> str:
    """Words such as "rank 3" or "ranks 0, 2", cut short for a large job."""
    names = [str(rank) for rank in ranks]
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return f"rank{'s' if len(names) > 1 else ''} {', '.join(names[:8])}{more}"


def silence(ranks: list[int], timeout: float) -> Verdict:
    return Verdict(
        f"No sign of life from {name_ranks(ranks)} for {timeout:g} s: "
        "the process is stopped or dead, or the link to it is cut.",
        ranks,
    )


@dataclasses.dataclass
class Judge:
    """Follows the ranks' reports over time.

    Attributes:
        size: The number of ranks.
        timeout: The wait for a silent or stuck rank.
        suspicious: Whether a stall is halfway to its verdict, which will need the ranks' places.
    """

    size: int
    timeout: float
    suspicious: bool = False
    _heard: dict[int, tuple[int, float]] = dataclasses.field(default_factory=dict)
    _positions: list[tuple[int, int, bool, int]] = dataclasses.field(default_factory=list)
    _moved: float = 0.0
    _first_finish: float | None = None

    def review(self, now: float, reports: dict[int, Pulse]) -> Verdict | Parting | None:
        """Takes each rank's latest report, and says if the job is lost, or at its end."""
        pulses = [reports.get(rank, Pulse()) for rank in range(self.size)]
        for rank, pulse in enumerate(pulses):
            if rank not in self._heard or self._heard[rank][0] != pulse.serial:
                self._heard[rank] = pulse.serial, now
        quiet = {rank: now - heard for rank, (_, heard) in self._heard.items()}
        if silent := [rank for rank in quiet if quiet[rank] >= self.timeout]:
            return silence(silent, self.timeout)
        if any(pulse.finished for pulse in pulses):
            # It takes every rank to part, so a silent one must come back or be found first.
            return self._parting(now, pulses) if max(quiet.values()) < PARTING_SECONDS else None

        positions = [(*pulse.position, pulse.running) for pulse in pulses]
        if positions != self._positions or _is_excused(pulses):
            self._positions, self._moved = positions, now
        started = any(pulse.steps for pulse in pulses)
        limit = self.timeout * (1 if started else PATIENCE_BEFORE_FIRST_STEP)
        self.suspicious = now - self._moved >= limit / 2 and _stuck(pulses, limit) is not None
        if now - self._moved < limit:
            return None
        # A rank's last report before it froze says nothing of where it is now.
        if max(quiet.values()) >= self.timeout / 2:
            return None
        return _stuck(pulses, limit)

    def _parting(self, now: float, pulses: list[Pulse]) -> Parting | None:
        if self._first_finish is None:
            self._first_finish = now
        steps = min(pulse.steps for pulse in pulses if pulse.finished)
        busy = any(not pulse.finished for pulse in pulses)
        overtaken = any(pulse.steps > steps for pulse in pulses)
        # After a stop ranks exit with 143, for which a starter would kill those still at work.
        linger = all(pulse.stopped and not pulse.waiting for pulse in pulses)
        if busy and not overtaken and (linger or now - self._first_finish < PARTING_SECONDS):
            return None
        return Parting([r for r, p in enumerate(pulses) if p.finished and p.steps == steps], steps)


def _is_excused(pulses: list[Pulse]) -> bool:
    # A rank that has run ahead into a save is waiting there, perhaps for one that is stuck.
    last = min((pulse.steps, pulse.calls) for pulse in pulses)
    return any(pulse.excused and (pulse.steps, pulse.calls) == last for pulse in pulses)


def _stuck(pulses: list[Pulse], limit: float) -> Verdict | None:
    last = min(pulse.position for pulse in pulses)
    behind = [rank for rank, pulse in enumerate(pulses) if pulse.position == last]
    first = pulses[behind[0]]
    if len(behind) < len(pulses):
        return Verdict(
            f"Stall: {name_ranks(behind)} made no progress for {limit:g} s after {first.steps} "
            f"steps, at {first.place}, and the others cannot go on. {REMEDY}",
            behind,
        )
    if first.waiting or any(pulse.running for pulse in pulses):
        return Verdict(
            f"Stall: every rank has waited for {limit:g} s after {first.steps} steps. A device "
            f"or a link between ranks has failed, or one step takes that long. {REMEDY}",
            [],
        )
    return None  # All are level, and none needs another: they are busy with something else.
