"""One host's launcher: it reports on its ranks, and does as the referee orders."""

import contextlib
import dataclasses
import functools
import itertools
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fnpar.cluster import notes
from fnpar.cluster.addresses import Address
from fnpar.cluster.console import say
from fnpar.cluster.launcher.link import LocalLink, RemoteLink
from fnpar.cluster.launcher.messages import STOP_SIGNALS, Order, Report
from fnpar.cluster.launcher.ranks import Rank
from fnpar.cluster.launcher.standbys import Standbys

_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)


@dataclasses.dataclass
class Node:
    """Runs this host's share of a job.

    Attributes:
        standbys: Starts the process of each of this host's slots.
        node: This host's number.
        nodes: The number of hosts.
        host: Node 0's name or address.
        log_dir: Where the ranks' logs go.
    """

    standbys: Standbys
    node: int
    nodes: int
    host: str
    log_dir: Path
    _identity: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    _ranks: list[Rank] = dataclasses.field(default_factory=list)
    _attempt: str = ""
    _declared: dict[str, Any] = dataclasses.field(default_factory=dict)
    _next_reading: float = 0.0
    _asked_for_pause: bool = False
    _inbox: list[int] = dataclasses.field(default_factory=list)
    _signal: int | None = None
    _asked_to_stop: bool = False
    _news: list[str] = dataclasses.field(default_factory=list)
    _terminal: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def run(self, link: LocalLink | RemoteLink) -> int:
        """Supervises until the job is over, and returns the code to exit with."""
        with self._collecting_signals():
            try:
                while self._pass_on_signals():
                    order = link.exchange(self._report())
                    if order.action in ("wait", "exit"):
                        self._kill()
                    self._tell(order.news)
                    if order.action == "exit":
                        return order.code
                    if order.action == "run" and order.attempt != self._attempt:
                        self._start(order)
                    elif order.action == "stop":
                        self._attempt = order.attempt
                        if not self._asked_to_stop:
                            self._stop(signal.SIGTERM)
                    self._follow_rank_0(pause=order.pause)
                    if not self._asked_to_stop:
                        self.standbys.tend()
                    time.sleep(link.interval)
                return 128 + signal.SIGINT
            finally:
                self._kill()
                self.standbys.close()

    @contextlib.contextmanager
    def _collecting_signals(self) -> Iterator[None]:
        numbers = {*STOP_SIGNALS, *_PASSED_ON}
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
            numbers.remove(signal.SIGHUP)
        previous = {n: signal.signal(n, lambda n, _: self._inbox.append(n)) for n in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _pass_on_signals(self) -> bool:
        """Returns False on a Ctrl-C that follows a request to stop."""
        while self._inbox:
            number = self._inbox.pop(0)
            if number in _PASSED_ON:
                for rank in self._ranks:
                    rank.send(number)
            elif self._signal is None:
                self._signal = number
                hint = " Press Ctrl-C again to kill them." if number == signal.SIGINT else ""
                say(f"Got {signal.Signals(number).name}; asking the ranks to stop.{hint}")
                self._stop(signal.SIGTERM if number == signal.SIGHUP else number)
            elif number == signal.SIGINT:
                return False
        return True

    def _stop(self, number: int) -> None:
        self._asked_to_stop = True
        for rank in self._ranks:
            rank.send(number)

    def _follow_rank_0(self, *, pause: bool) -> None:
        """Learns whether the job can grow, and passes on the request to pause for that."""
        if self.node or self.nodes == 1 or not self._ranks:
            return
        path = self._ranks[0].notes_path
        if "can_pause" not in self._declared and time.monotonic() > self._next_reading:
            self._declared, self._next_reading = notes.read(path), time.monotonic() + 0.25
        if pause != self._asked_for_pause:
            self._asked_for_pause = pause
            notes.ask_for_pause(path, wanted=pause)

    def _report(self) -> Report:
        ended = [rank for rank in self._ranks if not rank.is_running()]
        paused = [rank for rank in ended if _has_paused(rank)]
        failures = (rank.failure() for rank in ended if rank not in paused)
        signals = (rank.notes["signal"] for rank in paused if "signal" in rank.notes)
        all_notes = (self._declared, *(rank.notes for rank in self._ranks))
        declared = (found for found in all_notes if "replicas" in found)
        return Report(
            node=self.node,
            nodes=self.nodes,
            slots=len(self.standbys.slots),
            identity=self._identity,
            attempt=self._attempt,
            running=len(ended) < len(self._ranks),
            exits=list(filter(None, failures)),
            ended=any(not rank.has_stopped_with_all() for rank in ended),
            cut_short=any(rank.cut_short for rank in self._ranks),
            signal=self._signal or next(signals, None),
            replicas=next(((found["replicas"], found["devices"]) for found in declared), None),
            can_pause="can_pause" in self._declared,
            paused=bool(paused),
        )

    def _start(self, order: Order) -> None:
        self._kill()
        self._ranks, self._attempt, self._asked_to_stop = [], order.attempt, False
        self._declared, self._asked_for_pause = {}, False
        for number, (node, slot) in enumerate(order.seats):
            if node != self.node:
                continue
            variables = {
                "FNPAR_COORDINATOR": str(Address(self.host, order.port)),
                "FNPAR_PROCESSES": str(len(order.seats)),
                "FNPAR_RANK": str(number),
                "FNPAR_LOCAL_RANK": str(slot),
                "FNPAR_RESTARTS": str(order.restarts),
            }
            start = functools.partial(self.standbys.start, slot)
            self._ranks.append(Rank(number, start, variables, self.log_dir, self._terminal))

    def _kill(self) -> None:
        for rank in self._ranks:
            rank.kill()
        for rank in self._ranks:
            rank.drain(timeout=1.0)

    def _tell(self, news: list[str]) -> None:
        for line, told in itertools.zip_longest(news, self._news):
            if line and line != told:
                say(line)
        self._news = news


def _has_paused(rank: Rank) -> bool:
    """Whether a rank that has ended did so for a pause, as it would after SIGTERM."""
    failure = rank.failure()
    ended_well = failure is None or failure.status == 128 + signal.SIGTERM
    return "paused" in rank.notes and ended_well and not rank.cut_short
