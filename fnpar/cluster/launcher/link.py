"""How a launcher reaches the referee: directly on node 0, and by JSON over HTTP from the others."""

import contextlib
import dataclasses
import http.client
import http.server
import json
import signal
import socketserver
import threading
import time
from collections.abc import Iterator

from fnpar._errors import UsageError
from fnpar.cluster.addresses import Address
from fnpar.cluster.launcher.messages import USAGE_CODE, VERSION, Order, Report
from fnpar.cluster.launcher.referee import FRESH_SECONDS, Referee

_PATH = f"/fnpar/{VERSION}"
_LONGEST_REPORT = 1 << 20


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
    def serving(self, address: Address) -> Iterator[None]:
        """Answers the other nodes for the block's duration, and until they know the outcome."""
        try:
            server = _Server(address.resolved()[0], self)
        except OSError as error:
            raise UsageError(
                f"Cannot listen on --coordinator {address}: {error.strerror}. "
                "It must be a free port on the host with --node-rank 0."
            ) from None
        with server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            try:
                yield
                while self._referee.order.action == "exit" and not self._all_know():
                    time.sleep(self.interval)
                time.sleep(0.1)  # For the last answer to leave.
            finally:
                server.shutdown()

    def _all_know(self) -> bool:
        with self._lock:
            return self._referee.all_know(self._now())


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, address: Address, link: LocalLink) -> None:
        self.address_family, self.link = address.family, link
        super().__init__(address, _Handler)


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # The caller gave up, and will call again.
            super().handle()

    def do_POST(self) -> None:
        try:
            length = int(self.headers["Content-Length"])
            if not 0 <= length <= _LONGEST_REPORT:
                raise ValueError(length)
            body = self.rfile.read(length)
            report = Report.from_json(json.loads(body)) if self.path == _PATH else None
        except (KeyError, TypeError, ValueError):
            return self.send_error(http.HTTPStatus.BAD_REQUEST)
        if report is None:
            problem = "Node 0 runs another version of fnpar; install the same on every host."
            order = Order("exit", code=USAGE_CODE, news=[problem])
        else:
            order = self.server.link.exchange(report)
        self.send_response(http.HTTPStatus.OK)
        self.end_headers()
        self.wfile.write(json.dumps(dataclasses.asdict(order)).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


@dataclasses.dataclass
class RemoteLink:
    """Another node's link. While node 0 is out of reach it gives orders of its own."""

    address: Address
    stall_timeout: float
    join_timeout: float
    interval: float = 0.1
    _order: Order = dataclasses.field(default_factory=Order)
    _failing_since: float | None = None

    def exchange(self, report: Report) -> Order:
        try:
            order = self._post(report)
        except (OSError, http.client.HTTPException, TypeError, ValueError) as error:
            return self._alone(report, error)
        if order.action == "taken":
            if self._failing_for() < 2 * FRESH_SECONDS:
                return Order()
            problem = f"Another launcher has --node-rank {report.node}; give each host its own."
            return Order("exit", code=USAGE_CODE, news=[problem])
        self._order, self._failing_since = order, None
        return order

    def _post(self, report: Report) -> Order:
        connection = http.client.HTTPConnection(*self.address, timeout=FRESH_SECONDS)
        with contextlib.closing(connection):
            connection.request("POST", _PATH, json.dumps(dataclasses.asdict(report)).encode())
            return Order(**json.load(connection.getresponse()))

    def _failing_for(self) -> float:
        self._failing_since = self._failing_since or time.monotonic()
        return time.monotonic() - self._failing_since

    def _alone(self, report: Report, error: Exception) -> Order:
        lost, news = self._failing_for(), self._order.news
        if (report.signal or self._order.action == "stop") and not report.running:
            return Order("exit", code=128 + (report.signal or signal.SIGTERM), news=news)
        if report.running and lost < self.stall_timeout + FRESH_SECONDS:
            return self._order
        if lost < self.join_timeout:
            waiting = [f"Waiting for node 0 at {self.address}."] if lost > FRESH_SECONDS else []
            return Order(news=[*news, *waiting])
        problem = f"Node 0 has not answered at {self.address} for {self.join_timeout:g} s: {error}"
        return Order("exit", code=1, news=[*news, problem])
