"""Deciding from the ranks' reports whether a job has stalled, who is to blame, and when it ends."""

import collections
import dataclasses
from typing import NamedTuple

from fnpar.cluster.console import name_ranks

# Ranks read their data and build their models at different speeds.
_PATIENCE_BEFORE_FIRST_STEP = 10
# Ranks that finish within this long of each other leave together.
PARTING_SECONDS = 2.0
_REMEDY = "If this wait is normal, raise stall_timeout in fnpar.init(), or FNPAR_STALL_TIMEOUT."
_DEADLINE_REMEDY = "If this wait is normal, raise FNPAR_STALL_DEADLINE."

# What a look at a rank's threads shows, the likeliest cause of a stall first.
IN_CALLBACK, UNKNOWN, BLOCKED = range(3)


class Pulse(NamedTuple):
    """One rank's report.

    Attributes:
        serial: Grows with every report, for as long as the process runs and can be reached.
        steps: Training steps dispatched.
        calls: Other calls that every rank makes in the same order.
        waiting: Whether it is in a call that needs the other ranks.
        doing: Its work that may take long, such as "saving a checkpoint", if any.
        finished: Whether its program has ended, and its devices have done all that it dispatched.
        place: The line that its main thread is at, if the judge has asked.
        running: Steps that it has dispatched and its devices have not finished.
        stopped: Whether it has taken part in a stop that all ranks agreed on.
        work: Grows as long work advances. Unlike the counts above, it differs between ranks.
        spot: With `place`, the innermost line, in words that are the same on every host.
        looks: With `place`, whether its device waits for a Python callback, or it for the others.
    """

    serial: int = 0
    steps: int = 0
    calls: int = 0
    waiting: bool = False
    doing: str = ""
    finished: bool = False
    place: str = "an unknown place"
    running: int = 0
    stopped: bool = False
    work: int = 0
    spot: str = ""
    looks: int = UNKNOWN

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
        deadline: The wait for a rank that is late with work that may take long.
        suspicious: Whether a stall is halfway to its time-out, which will need the ranks' places.
        notice: What to tell the user of a wait that has reached another time-out.
    """

    size: int
    timeout: float
    deadline: float
    suspicious: bool = False
    notice: str | None = None
    _heard: dict[int, tuple[int, float]] = dataclasses.field(default_factory=dict)
    _positions: list[tuple[int, int, bool, int, int, str]] = dataclasses.field(default_factory=list)
    _moved: float = 0.0
    _notices: int = 0
    _spots: list[str] = dataclasses.field(default_factory=list)
    _stirred: float = 0.0
    _looked_alike: float = 0.0
    _first_finish: float | None = None

    def review(self, now: float, reports: dict[int, Pulse]) -> Verdict | Parting | None:
        """Takes each rank's latest report, and says if the job is lost, or at its end."""
        self.notice = None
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

        positions = [(*pulse.position, pulse.running, pulse.work, pulse.doing) for pulse in pulses]
        if positions != self._positions:
            self._positions, self._moved, self._notices = positions, now, 0
        if (spots := [pulse.spot for pulse in pulses]) != self._spots:
            self._spots, self._stirred = spots, now
        if len({pulse.looks for pulse in pulses}) == 1:
            self._looked_alike = now
        waited, excused = now - self._moved, _is_excused(pulses)
        self.suspicious = waited >= self.timeout / 2 and (excused or _is_stuck(pulses))
        # A rank's last report before it froze says nothing of where it is now.
        if not self.suspicious or max(quiet.values()) >= self.timeout / 2:
            return None
        return self._weigh(pulses, now, excused=excused)

    def _weigh(self, pulses: list[Pulse], now: float, *, excused: bool) -> Verdict | None:
        waited, started = now - self._moved, any(pulse.steps for pulse in pulses)
        limit = self.timeout * (1 if started else _PATIENCE_BEFORE_FIRST_STEP)
        limit = self.deadline if excused else limit
        motionless, unlike = (now - x >= limit / 2 for x in (self._stirred, self._looked_alike))
        lost = not excused or _is_hung(pulses, motionless=motionless, unlike=unlike)
        if lost and waited >= limit:
            cause, blamed = _describe(pulses, limit)
            return Verdict(f"Stall: {cause} {_DEADLINE_REMEDY if excused else _REMEDY}", blamed)
        if waited >= (self._notices + 1) * self.timeout:
            self._notices = int(waited // self.timeout)
            cause, blamed = _describe(pulses, self._notices * self.timeout)
            ending = f" The job gives up after {limit:g} s." if blamed else ""
            self.notice = f"Still waiting: {cause}{ending}"
        return None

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
    return any(pulse.doing and (pulse.steps, pulse.calls) == last for pulse in pulses)


def _is_stuck(pulses: list[Pulse]) -> bool:
    """If all are level and none needs another, they are busy with something else."""
    level = len({pulse.position for pulse in pulses}) == 1
    return not level or any(pulse.waiting or pulse.running for pulse in pulses)


def _is_hung(pulses: list[Pulse], *, motionless: bool, unlike: bool) -> bool:
    """Whether long work is more than slow on all ranks alike.

    Args:
        pulses: The ranks' reports.
        motionless: Whether each main thread has long been at one line.
        unlike: Whether their looks have differed for long. Those are taken at different instants,
            so they differ now and then between ranks that do the same work.
    """
    if unlike or len({pulse.position for pulse in pulses}) > 1:
        return True
    if pulses[0].waiting:
        return all(pulse.looks != IN_CALLBACK for pulse in pulses)
    # A collective of the user's own may not show, but those who wait in it are at another line.
    apart = len({pulse.spot for pulse in pulses}) > 1
    return apart and motionless and all(pulse.doing for pulse in pulses)


def _describe(pulses: list[Pulse], seconds: float) -> Verdict:
    last = min((pulse.position, pulse.looks) for pulse in pulses)
    late = [rank for rank, pulse in enumerate(pulses) if (pulse.position, pulse.looks) == last]
    first = pulses[late[0]]
    doing = next((f" while {pulses[rank].doing}" for rank in late if pulses[rank].doing), "")
    wait = f"for {seconds:g} s after {first.steps} steps{doing}"
    if len(late) < len(pulses):
        return Verdict(
            f"{name_ranks(late)} made no progress {wait}, at {first.place}, and the others cannot "
            "go on.",
            late,
        )
    if first.waiting or any(pulse.running for pulse in pulses):
        return Verdict(
            f"every rank has waited {wait}. A device or a link between ranks has failed, or one "
            "step takes that long.",
            [],
        )
    ranks_at = collections.defaultdict(list)
    for rank, pulse in enumerate(pulses):
        ranks_at[pulse.place].append(rank)
    rarest = sorted(ranks_at, key=lambda place: len(ranks_at[place]))[:3]
    places = ", and ".join(f"{name_ranks(ranks_at[place])} at {place}" for place in rarest)
    return Verdict(f"no rank has moved on {wait}, with {places}.", [])
