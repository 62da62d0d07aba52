"""One host's launcher: it reports on its ranks, and does as the referee orders."""

import contextlib
import dataclasses
import itertools
import os
import signal
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from fnpar.cluster.addresses import Address
from fnpar.cluster.job import say
from fnpar.cluster.launcher.link import LocalLink, RemoteLink
from fnpar.cluster.launcher.messages import STOP_SIGNALS, Order, Report
from fnpar.cluster.launcher.ranks import Rank

_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)


@dataclasses.dataclass
class Node:
    """Runs this host's share of a job.

    Attributes:
        command: What each rank runs.
        slots: For each process that this host can run, its own environment variables.
        node: This host's number.
        nodes: The number of hosts.
        host: Node 0's name or address.
        log_dir: Where the ranks' logs go.
    """

    command: Sequence[str]
    slots: list[dict[str, str]]
    node: int
    nodes: int
    host: str
    log_dir: Path
    _identity: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    _ranks: list[Rank] = dataclasses.field(default_factory=list)
    _attempt: str = ""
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
                    time.sleep(link.interval)
                return 128 + signal.SIGINT
            finally:
                self._kill()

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

    def _report(self) -> Report:
        ended = [rank for rank in self._ranks if not rank.is_running()]
        declared = (rank.notes for rank in self._ranks if "replicas" in rank.notes)
        return Report(
            node=self.node,
            nodes=self.nodes,
            slots=len(self.slots),
            identity=self._identity,
            attempt=self._attempt,
            running=len(ended) < len(self._ranks),
            exits=[failure for rank in self._ranks if (failure := rank.failure())],
            ended=any(not rank.has_stopped_with_all() for rank in ended),
            cut_short=any(rank.cut_short for rank in self._ranks),
            signal=self._signal,
            replicas=next(((notes["replicas"], notes["devices"]) for notes in declared), None),
        )

    def _start(self, order: Order) -> None:
        self._kill()
        self._ranks, self._attempt, self._asked_to_stop = [], order.attempt, False
        for number, (node, slot) in enumerate(order.seats):
            if node != self.node:
                continue
            env = {"PYTHONUNBUFFERED": "1", **os.environ, **self.slots[slot]} | {
                "FNPAR_COORDINATOR": str(Address(self.host, order.port)),
                "FNPAR_PROCESSES": str(len(order.seats)),
                "FNPAR_RANK": str(number),
                "FNPAR_LOCAL_RANK": str(slot),
                "FNPAR_RESTARTS": str(order.restarts),
            }
            self._ranks.append(Rank(number, self.command, env, self.log_dir, self._terminal))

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
