"""How a launcher reaches the referee: directly on node 0, and by its `door` from the others."""

import contextlib
import dataclasses
import json
import signal
import socket
import threading
import time
from collections.abc import Iterator

from fnpar.cluster.addresses import Address
from fnpar.cluster.launcher.door import Door
from fnpar.cluster.launcher.messages import FRESH_SECONDS, USAGE_CODE, Order, Report
from fnpar.cluster.launcher.referee import Referee
from fnpar.cluster.launcher.secret import Secret
from fnpar.cluster.launcher.wire import Call, OtherVersion, Unproven

_OTHER_VERSION = "Node 0 runs another version of fnpar; install the same on every host."


class LocalLink:
    """Node 0's link, which holds the referee."""

    interval = 0.02  # Seconds between reports.

    def __init__(self, referee: Referee) -> None:
        self._referee = referee
        self._lock = threading.Lock()
        self._clock, self._last = 0.0, time.monotonic()

    def exchange(self, report: Report) -> Order:
        with self._lock:
            return self._referee.hear(self._now(), report)

    def _now(self) -> float:
        """A clock that stands still while this launcher is suspended."""
        now = time.monotonic()
        self._clock += min(now - self._last, 1.0)
        self._last = now
        return self._clock

    @contextlib.contextmanager
    def serving(self, server: socket.socket, secret: bytes) -> Iterator[None]:
        """Answers the other nodes for the block's duration, and until they know the outcome."""
        with Door(server, secret, self._respond).open():
            yield
            while self._referee.order.action == "exit" and not self._all_know():
                time.sleep(self.interval)
            time.sleep(0.1)  # For the last answer to leave.

    def _respond(self, message: bytes) -> bytes:
        try:
            report = Report.from_json(json.loads(message))
        except (KeyError, TypeError, ValueError):
            return _encoded(Order("exit", code=USAGE_CODE, news=[_OTHER_VERSION]))
        return _encoded(self.exchange(report))

    def _all_know(self) -> bool:
        with self._lock:
            return self._referee.all_know(self._now())


class _NoSecret(ConnectionError):
    """Node 0 is there, but this host does not see the file that it has made."""


@dataclasses.dataclass
class RemoteLink:
    """Another node's link. While node 0 is out of reach it gives orders of its own."""

    address: Address
    secret: Secret
    stall_timeout: float
    join_timeout: float
    interval: float = 0.1
    _order: Order | None = None
    _failing_since: float | None = None

    def exchange(self, report: Report) -> Order:
        try:
            order = self._call(report)
        except OSError as error:
            return self._refused(error) or self._alone(report, error)
        if order.action == "taken":
            if self._failing_for() < 2 * FRESH_SECONDS:
                return Order()
            problem = f"Another launcher has --node-rank {report.node}; give each host its own."
            return Order("exit", code=USAGE_CODE, news=[problem])
        self._order, self._failing_since = order, None
        return order

    def _call(self, report: Report) -> Order:
        with self.address.call(FRESH_SECONDS) as line:
            call = Call(line, self.address.port, time.monotonic() + FRESH_SECONDS)
            call.hear_greeting()
            if (secret := self.secret.value()) is None:
                raise _NoSecret(f"This host lacks the job's secret. {self.secret.remedy}")
            call.prove(secret)
            call.send(b"report", _encoded(report))
            try:
                return Order(**json.loads(call.receive(b"order")))
            except (TypeError, ValueError):
                raise OtherVersion from None

    def _refused(self, error: OSError) -> Order | None:
        """Once this launcher is in the job, no word of an unproven peer can end it."""
        if self._order or not isinstance(error, Unproven | OtherVersion):
            return None
        differs = f"Node 0 at {self.address} has another secret. {self.secret.remedy}"
        problem = differs if isinstance(error, Unproven) else _OTHER_VERSION
        return Order("exit", code=USAGE_CODE, news=[problem])

    def _failing_for(self) -> float:
        self._failing_since = self._failing_since or time.monotonic()
        return time.monotonic() - self._failing_since

    def _alone(self, report: Report, error: OSError) -> Order:
        lost, last = self._failing_for(), self._order or Order()
        if (report.signal or last.action == "stop") and not report.running:
            return Order("exit", code=128 + (report.signal or signal.SIGTERM), news=last.news)
        if report.running and lost < self.stall_timeout + FRESH_SECONDS:
            return last
        if isinstance(error, _NoSecret):  # It may yet appear: NFS remembers an absence for a while.
            action = "wait" if lost < self.join_timeout else "exit"
            return Order(action, code=USAGE_CODE, news=[str(error)])
        if lost < self.join_timeout:
            waiting = [f"Waiting for node 0 at {self.address}."] if lost > FRESH_SECONDS else []
            return Order(news=[*last.news, *waiting])
        problem = f"Node 0 has not answered at {self.address} for {self.join_timeout:g} s: {error}"
        return Order("exit", code=1, news=[*last.news, problem])


def _encoded(message: Report | Order) -> bytes:
    return json.dumps(dataclasses.asdict(message)).encode()
