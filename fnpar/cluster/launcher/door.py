"""Node 0's port, which strangers may reach.

A stranger gets one thread and one socket, for a few seconds, among a bounded number. When all are
taken, the host that holds the most loses its oldest, so that no queue of strangers can form.
"""

import collections
import contextlib
import dataclasses
import socket
import threading
import time
from collections.abc import Callable, Iterator

from fnpar.cluster.console import say
from fnpar.cluster.launcher.wire import Call, Unproven

MOST_UNPROVEN = 128
_CALL_SECONDS = 5.0


@dataclasses.dataclass
class Door:
    """Lets in the callers that prove the secret.

    Attributes:
        server: The listening socket.
        secret: The job's.
        respond: Gives the order for a caller's report.
    """

    server: socket.socket
    secret: bytes = dataclasses.field(repr=False)
    respond: Callable[[bytes], bytes]
    _unproven: dict[socket.socket, str] = dataclasses.field(default_factory=dict)
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    _closed: threading.Event = dataclasses.field(default_factory=threading.Event)
    _warned: bool = False

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        self.server.settimeout(0.05)
        porter = threading.Thread(target=self._accept, daemon=True)
        porter.start()
        try:
            yield
        finally:
            self._closed.set()
            porter.join()

    def _accept(self) -> None:
        port = self.server.getsockname()[1]
        while not self._closed.is_set():
            try:
                line, (host, *_) = self.server.accept()
            except OSError:  # Nobody called, the caller has gone, or descriptors have run out.
                time.sleep(0.001)
                continue
            with self._lock:
                if len(self._unproven) >= MOST_UNPROVEN:
                    self._make_room()
                self._unproven[line] = host
            call = Call(line, port, time.monotonic() + _CALL_SECONDS)
            threading.Thread(target=self._take, args=(call, host), daemon=True).start()

    def _make_room(self) -> None:
        ((busiest, _),) = collections.Counter(self._unproven.values()).most_common(1)
        oldest = next(line for line, host in self._unproven.items() if host == busiest)
        del self._unproven[oldest]
        with contextlib.suppress(OSError):
            oldest.shutdown(socket.SHUT_RDWR)  # Its thread wakes, and closes it.

    def _take(self, call: Call, host: str) -> None:
        with call.line, contextlib.suppress(OSError):  # A launcher will call again.
            try:
                call.answer(self.secret)
            except Unproven:
                if not self._warned:  # Only once, or a stranger could fill the log.
                    self._warned = True
                    say(f"Turned away a caller at {host}, which did not prove the job's secret.")
                return
            finally:
                with self._lock:
                    self._unproven.pop(call.line, None)
            call.send(b"order", self.respond(call.receive(b"report")))
