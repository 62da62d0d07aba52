"""The decisions of a launch: when to start, whom to blame, and whether and how to start again."""

import collections
import dataclasses
import signal
import uuid
from typing import Any

from fnpar.cluster.addresses import free_port
from fnpar.cluster.launcher.messages import STRAGGLER_SECONDS, USAGE_CODE, Exit, Order, Report

# One failure sets off others within moments; this long is spent collecting them.
SETTLE_SECONDS = 0.4
# Ranks that stop together exit within this long; any still there has not heard of the stop.
UNAWARE_SECONDS = 5.0
# A launcher that has not reported for this long is left out of the next attempt.
FRESH_SECONDS = 3.0
STRIKES = 2


@dataclasses.dataclass
class Referee:
    """A state machine over the launchers' reports, with no clock or socket of its own.

    Attributes:
        nodes: The number of launchers.
        max_restarts: Attempts allowed after the first.
        min_processes: The fewest ranks to go on with; None never drops one.
        stall_timeout: The wait for a silent launcher while ranks run.
        join_timeout: The wait for an absent launcher before an attempt.
    """

    nodes: int
    max_restarts: int
    min_processes: int | None
    stall_timeout: float
    join_timeout: float
    order: Order = dataclasses.field(default_factory=Order)
    _reports: dict[int, Report] = dataclasses.field(default_factory=dict)
    _heard: dict[int, float] = dataclasses.field(default_factory=dict)
    _told_to_exit: set[int] = dataclasses.field(default_factory=set)
    _players: dict[int, str] = dataclasses.field(default_factory=dict)
    _strikes: collections.Counter[tuple[int, int]] = dataclasses.field(
        default_factory=collections.Counter
    )
    _replicas: tuple[int, int, int] | None = None
    _attempts: int = 0
    _since: float | None = None
    _deadline: float | None = None
    _signal: int | None = None

    def hear(self, now: float, report: Report) -> Order:
        """Takes one launcher's report, and answers with what all should be doing."""
        if refusal := self._refusal(now, report):
            return refusal
        self._reports[report.node], self._heard[report.node] = report, now
        self._signal = self._signal or report.signal
        if report.replicas and report.attempt == self.order.attempt:
            self._replicas = (*report.replicas, len(self.order.seats))
        if self.order.action == "wait":
            self._prepare(now)
        elif self.order.action != "exit":
            self._follow(now)
        if self.order.action == "exit":
            self._told_to_exit.add(report.node)
        return self.order

    def all_know(self, now: float) -> bool:
        """Whether every launcher still in touch has been told to exit."""
        return self._told_to_exit >= set(self._present(now))

    def _refusal(self, now: float, report: Report) -> Order | None:
        if report.nodes != self.nodes:
            problem = f"--nodes is {report.nodes} here, but {self.nodes} on node 0."
            return Order("exit", code=USAGE_CODE, news=[problem])
        known = self._reports.get(report.node)
        if known and known.identity != report.identity and report.node in self._present(now):
            return Order("taken")  # A rival, or a successor that has come very soon.
        return None

    def _present(self, now: float) -> list[int]:
        return sorted(node for node, heard in self._heard.items() if now - heard < FRESH_SECONDS)

    def _prepare(self, now: float) -> None:
        """Starts an attempt once every launcher is there and idle."""
        if self._since is None:
            self._since = now
        if self._signal:
            return self._exit(128 + self._signal, "Stopped on request.")
        present = self._present(now)
        if any(self._reports[node].running for node in present):
            return
        seats = [(node, slot) for node in present for slot in range(self._reports[node].slots)]
        if absent := [node for node in range(self.nodes) if node not in present]:
            enough = self.min_processes is not None and self._size_for(len(seats)) is not None
            patience = self.stall_timeout if enough and self._attempts else self.join_timeout
            if now - self._since < min(patience, self.join_timeout):
                return
            missing = f"No launcher for node {', '.join(map(str, absent))} has joined"
            if not enough or not self._attempts:
                return self._exit(1, f"{missing} in {self.join_timeout:g} s.")
            self._tell(f"{missing}; going on without.")
        if self.min_processes is not None:
            if not self._attempts and self.min_processes > len(seats):
                problem = f"--min-processes is {self.min_processes}, but the job has {len(seats)}."
                return self._exit(USAGE_CODE, problem)
            if self._attempts:
                seats = self._without_failing(seats)
        self._start(seats)

    def _without_failing(self, seats: list[tuple[int, int]]) -> list[tuple[int, int]]:
        sound = [seat for seat in seats if self._strikes[seat] < STRIKES]
        # JAX's coordinator must be on node 0, whose address is the only one that all know.
        if not (sound and sound[0][0] == 0 and self._size_for(len(sound))):
            sound = seats
        for rank, seat in enumerate(self.order.seats):
            if seat in seats and seat not in sound:
                self._tell(f"Dropping rank {rank}, which keeps failing.")
        return sound[: self._size_for(len(sound))]

    def _size_for(self, available: int) -> int | None:
        """The most processes, up to `available`, whose devices the replicas split over."""
        # With nothing declared, a size that divides the last one is known to be safe.
        replicas, devices, size = self._replicas or (len(self.order.seats), 1, 1)
        for count in range(available, (self.min_processes or 1) - 1, -1):
            if count * devices % size == 0 and replicas % (count * devices // size) == 0:
                return count
        return None

    def _start(self, seats: list[tuple[int, int]]) -> None:
        if self._attempts:
            count = f"{len(seats)} process{'es' if len(seats) > 1 else ''}"
            self._tell(f"Restart {self._attempts} of {self.max_restarts}, with {count}.")
        self._players = {node: self._reports[node].identity for node, _ in seats}
        self._since = self._deadline = None
        self._change(
            action="run",
            attempt=uuid.uuid4().hex,
            seats=seats,
            port=free_port(),
            restarts=self._attempts,
        )
        self._attempts += 1

    def _follow(self, now: float) -> None:
        """Ends the attempt when its ranks have ended, or when one has failed."""
        for node, identity in self._players.items():
            report, quiet = self._reports[node], now - self._heard[node]
            gave_up = report.cut_short and report.attempt == self.order.attempt
            # Later than the ranks' own watchdog, which can say more.
            silent = quiet > self.stall_timeout + FRESH_SECONDS
            if report.identity != identity or gave_up or silent:
                return self._fail(1, f"Lost the launcher of node {node}.", [])
        reports = [self._reports[node] for node in self._players]
        reports = [report for report in reports if report.attempt == self.order.attempt]
        exits = [
            dataclasses.replace(entry, age=entry.age + now - self._heard[report.node])
            for report in reports
            for entry in report.exits
        ]
        stops = [entry for entry in exits if entry.is_stop]
        if self._signal or any(entry.status < 0 or entry.age > UNAWARE_SECONDS for entry in stops):
            self._change(action="stop")
        stopping = self._signal or stops
        if stopping and self._deadline is None and any(report.ended for report in reports):
            self._deadline = now + STRAGGLER_SECONDS

        settled = [entry for entry in exits if entry.is_killed or entry.age >= SETTLE_SECONDS]
        failed = any(not entry.is_stop for entry in settled)
        over = len(reports) == len(self._players) and not any(r.running for r in reports)
        if not (failed or over or (self._deadline is not None and now > self._deadline)):
            return
        if not exits:
            return self._exit(0) if over else self._exit(1, "Some ranks did not stop.")
        first = min(exits, key=_suspicion)
        if first.is_stop:
            return self._exit(first.code, "Stopped on request.")
        self._signal = self._signal or (signal.SIGTERM if stopping else None)
        self._fail(first.code, str(first), [first.rank] if first.blamed is None else first.blamed)

    def _fail(self, code: int, cause: str, blamed: list[int]) -> None:
        if code == USAGE_CODE or self._signal or not self.max_restarts:
            return self._exit(code, cause)
        if self._attempts > self.max_restarts:
            return self._exit(code, cause, f"Giving up after {self._attempts} attempts.")
        self._strikes.update(seat for rank, seat in enumerate(self.order.seats) if rank in blamed)
        self._tell(cause)
        self._change(action="wait")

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
