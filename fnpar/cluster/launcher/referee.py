"""The decisions of a launch: when to start, whom to blame, and whether and how to start again."""

import dataclasses
import signal
import uuid
from typing import Any

from fnpar.cluster.addresses import free_port
from fnpar.cluster.console import name_nodes
from fnpar.cluster.launcher.messages import (
    FRESH_SECONDS,
    STRAGGLER_SECONDS,
    USAGE_CODE,
    Exit,
    Order,
    Report,
)
from fnpar.cluster.launcher.roster import Roster
from fnpar.cluster.launcher.seating import Seat, Seating

# One failure sets off others within moments; this long is spent collecting them.
_SETTLE_SECONDS = 0.4
# Ranks that stop together exit within this long; any still there has not heard of the stop.
_UNAWARE_SECONDS = 5.0
# The job grows only when no host has come for this long, so that those who come together join
# together.
_GATHER_SECONDS = 3.5


@dataclasses.dataclass
class _Attempt:
    """What the referee knows of the latest attempt, beyond its order.

    Attributes:
        players: The identity of each launcher that has a rank in it.
        started: When it was ordered.
        grown: Whether it followed a pause.
        trial: Whether it has newcomers, and has not yet trained with them.
        grows_from: When it may be paused, once its ranks have said that they can be.
        deadline: When to give up on the ranks that outlive a stop.
        invited: The nodes for whose sake it was asked to pause.
        spares: The launchers that have been told that they are spares.
    """

    players: dict[int, str] = dataclasses.field(default_factory=dict)
    started: float = 0.0
    grown: bool = False
    trial: bool = False
    grows_from: float | None = None
    deadline: float | None = None
    invited: set[int] = dataclasses.field(default_factory=set)
    spares: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class Referee:
    """A state machine over the launchers' reports, with no clock or socket of its own.

    Attributes:
        nodes: The number of launchers to wait for at first.
        max_restarts: Attempts allowed after a failure. Those for the sake of a join are free.
        min_processes: The fewest ranks to go on with; None keeps the job at one size.
        stall_timeout: The wait for a silent launcher while ranks run.
        join_timeout: The wait for an absent launcher before an attempt.
    """

    nodes: int
    max_restarts: int
    min_processes: int | None
    stall_timeout: float
    join_timeout: float
    order: Order = dataclasses.field(default_factory=Order)
    _roster: Roster = dataclasses.field(default_factory=Roster)
    _attempt: _Attempt = dataclasses.field(default_factory=_Attempt)
    _told_to_exit: set[int] = dataclasses.field(default_factory=set)
    _attempts: int = 0
    _failures: int = 0
    _ending: str = ""  # How the last attempt ended: by "failure", "pause" or a failed "trial".
    _resumes: bool = False
    _since: float | None = None
    _signal: int | None = None

    def __post_init__(self) -> None:
        self._seating = Seating(self.min_processes or 1, first_wait=self.stall_timeout)

    def hear(self, now: float, report: Report) -> Order:
        """Takes one launcher's report, and answers with what all should be doing."""
        if refusal := self._refusal(now, report):
            return refusal
        if self._roster.is_new(report):
            self._seating.renew(report.node)
        self._roster.enter(now, report)
        self._signal = self._signal or report.signal
        # A newcomer may have another config, or another number of devices.
        if report.replicas and report.attempt == self.order.attempt and not self._attempt.trial:
            self._seating.fit = (*report.replicas, len(self.order.seats))
        if self.order.action == "wait":
            self._prepare(now)
        elif self.order.action != "exit":
            self._follow(now)
        if self.order.action == "run" and self.min_processes and report.node == 0:
            self._grow(now, report)
        if self.order.action == "exit":
            self._told_to_exit.add(report.node)
        return self.order

    def all_know(self, now: float) -> bool:
        """Whether every launcher still in touch has been told to exit."""
        return self._told_to_exit >= set(self._roster.present(now))

    def _refusal(self, now: float, report: Report) -> Order | None:
        is_further = report.node >= self.nodes
        if report.nodes != self.nodes and not (is_further and self.min_processes):
            problem = f"--nodes is {report.nodes} here, but {self.nodes} on node 0."
            remedy = " Only a job with --min-processes takes in further hosts." * is_further
            return Order("exit", code=USAGE_CODE, news=[problem + remedy])
        if self._roster.is_new(report) and self._roster.is_present(now, report.node):
            return Order("taken")  # A rival, or a successor that has come very soon.
        is_spare = self.min_processes and (is_further or self._attempts)
        if report.signal and is_spare and self._attempt.players.get(report.node) != report.identity:
            self._roster.remove(report.node)
            return Order("exit", code=128 + report.signal, news=["This host has left the job."])
        return None

    def _prepare(self, now: float) -> None:
        """Starts an attempt once the launchers that it needs are there and idle."""
        if self._since is None:
            self._since = now
        if self._signal:
            return self._exit(128 + self._signal, "Stopped on request.")
        roster, waited = self._roster, now - self._since
        present = [node for node in roster.present(now) if self._attempts or node < self.nodes]
        # One that has not reported since the last attempt may have gone with it.
        if any(roster.reports[n].running or roster.heard[n] < self._since for n in present):
            return
        available = roster.seats(present)
        expected = {n for n, _ in self._seating.members} if self._attempts else range(self.nodes)
        absent = [node for node in expected if node not in present]
        if self.min_processes and not self._attempts and 0 in present:
            full = len(available) + len(absent) * roster.reports[0].slots
            self._seating.fit = full, 1, 1
            if not absent and self.min_processes > full:
                problem = f"--min-processes is {self.min_processes}, but the job has {full}."
                return self._exit(USAGE_CODE, problem)
        if self.min_processes:
            seats = self._seating.choose(now, available)
        else:
            seats = [] if absent else available
        replaced = self._attempts and len(seats) >= len(self.order.seats)
        if not seats or (absent and not replaced):
            patience = self.stall_timeout if seats and self._attempts else self.join_timeout
            if waited < min(patience, self.join_timeout):
                return
            missing = f"No launcher for {name_nodes(absent or self._attempt.players)} has joined"
            if not seats:
                return self._exit(1, f"{missing} in {self.join_timeout:g} s.")
            self._tell(f"{missing}; going on without.")
        for node in absent:
            self._seating.lose(now, node)
        for node in self._attempt.invited - {*present, *absent}:
            self._seating.hold_back(now, node)
        self._start(now, seats)

    def _start(self, now: float, seats: list[Seat]) -> None:
        for rank, seat in enumerate(self.order.seats):
            if self._seating.keeps_failing(seat) and seat not in seats:
                self._tell(f"Dropping rank {rank}, which keeps failing.")
        size = _count_processes(len(seats))
        if self._ending == "failure":
            self._tell(f"Restart {self._failures} of {self.max_restarts}, with {size}.")
        elif self._ending:
            self._tell(f"Going on with {size}.")
        # Only a job that says when it trains can show that a trial has gone well.
        self._seating.seat(now, seats, trial=self._resumes)
        players = {node: self._roster.reports[node].identity for node, _ in seats}
        grown, trial = self._ending == "pause", bool(self._seating.on_trial)
        self._attempt, self._since = _Attempt(players, now, grown, trial), None
        self._change(
            action="run",
            attempt=uuid.uuid4().hex,
            seats=seats,
            port=free_port(),
            restarts=self._attempts,
            pause=False,
        )
        self._attempts += 1

    def _grow(self, now: float, first: Report) -> None:
        """Asks for a pause for as long as the hosts at hand allow a larger job."""
        attempt, roster, size = self._attempt, self._roster, len(self.order.seats)
        if first.can_pause and first.attempt == self.order.attempt and attempt.grows_from is None:
            self._seating.pass_trial()
            self._resumes, attempt.trial = True, False
            # A job that has just grown trains for at least as long as that has taken.
            attempt.grows_from = now + (now - attempt.started) * attempt.grown
        present = roster.present(now)
        seats = self._seating.choose(now, roster.seats(present))
        gathered = now - roster.last_arrival >= _GATHER_SECONDS
        due = attempt.grows_from is not None and now >= attempt.grows_from
        pause = len(seats) > size and (self.order.pause or (due and gathered))
        if pause and not self.order.pause:
            attempt.invited = {node for node, _ in seats}
            self._tell(f"Asking the ranks to save, to grow to {_count_processes(len(seats))}.")
        self._change(pause=pause)

        idle = {roster.reports[n].identity: n for n in present if n not in attempt.players}
        if gathered and not pause and (untold := idle.keys() - attempt.spares):
            attempt.spares |= untold
            if self._seating.size_for(len(roster.seats(present))) <= size and self._resumes:
                reason = "the replicas split over no larger job"
            elif attempt.grows_from is None:
                reason = "the job grows only once it trains in a loop that saves on request"
            else:
                reason = "the last join was too recent, or came to nothing"
            self._tell(f"Keeping {name_nodes(idle[x] for x in untold)} spare: {reason}.")

    def _follow(self, now: float) -> None:
        """Ends the attempt when its ranks have ended, or when one has failed."""
        attempt, roster = self._attempt, self._roster
        settled_nodes = {node for node, _ in self._seating.members}
        for node, identity in attempt.players.items():
            report, quiet = roster.reports.get(node), now - roster.heard.get(node, now)
            # Later than the ranks' own watchdog, which can say more. A newcomer is not waited for.
            patience = self.stall_timeout if node in settled_nodes else FRESH_SECONDS
            if (
                report is None
                or report.identity != identity
                or (report.cut_short and report.attempt == self.order.attempt)
                or quiet > patience + FRESH_SECONDS
            ):
                return self._fail(now, 1, f"Lost the launcher of node {node}.", [])
        reports = [roster.reports[node] for node in attempt.players]
        reports = [report for report in reports if report.attempt == self.order.attempt]
        exits = [
            dataclasses.replace(entry, age=entry.age + now - roster.heard[report.node])
            for report in reports
            for entry in report.exits
        ]
        stops = [entry for entry in exits if entry.is_stop]
        if self._signal or any(entry.status < 0 or entry.age > _UNAWARE_SECONDS for entry in stops):
            self._change(action="stop")
        stopping = self._signal or stops
        if stopping and attempt.deadline is None and any(report.ended for report in reports):
            attempt.deadline = now + STRAGGLER_SECONDS

        settled = [entry for entry in exits if entry.is_killed or entry.age >= _SETTLE_SECONDS]
        failed = any(not entry.is_stop for entry in settled)
        over = len(reports) == len(attempt.players) and not any(r.running for r in reports)
        if not (failed or over or (attempt.deadline is not None and now > attempt.deadline)):
            return
        if over and not exits and any(report.paused for report in reports):
            return self._wait("pause")
        if not exits:
            return self._exit(0) if over else self._exit(1, "Some ranks did not stop.")
        first = min(exits, key=_suspicion)
        if first.is_stop:
            return self._exit(first.code, "Stopped on request.")
        self._signal = self._signal or (signal.SIGTERM if stopping else None)
        blamed = [first.rank] if first.blamed is None else first.blamed
        self._fail(now, first.code, str(first), blamed)

    def _fail(self, now: float, code: int, cause: str, blamed: list[int]) -> None:
        if (newcomers := self._seating.on_trial) and not self._signal:
            self._tell(cause, f"The join of {name_nodes(n for n, _ in newcomers)} has failed.")
            self._seating.fail_trial(now, for_good=code == USAGE_CODE)
            return self._wait("trial")
        if code == USAGE_CODE or self._signal or not self.max_restarts:
            return self._exit(code, cause)
        self._failures += 1
        if self._failures > self.max_restarts:
            return self._exit(code, cause, f"Giving up after {self._failures} attempts.")
        self._seating.blame(seat for rank, seat in enumerate(self.order.seats) if rank in blamed)
        self._tell(cause)
        self._wait("failure")

    def _wait(self, ending: str) -> None:
        self._ending = ending
        self._change(action="wait", pause=False)

    def _exit(self, code: int, *news: str) -> None:
        self._tell(*news)
        self._change(action="exit", code=code)

    def _tell(self, *news: str) -> None:
        self._change(news=[*self.order.news, *news])

    def _change(self, **changes: Any) -> None:
        self.order = dataclasses.replace(self.order, **changes)


def _suspicion(entry: Exit) -> tuple[int, float]:
    """Sorts causes before their effects, which may be noticed first."""
    if entry.is_killed:
        kind = 1 if entry.is_stop else 0
    elif entry.code == USAGE_CODE:
        kind = 2
    elif entry.is_stop:
        kind = 5
    else:
        kind = 4 if entry.status == -signal.SIGABRT else 3
    return kind, -entry.age


def _count_processes(count: int) -> str:
    return f"{count} process{'es' if count > 1 else ''}"
