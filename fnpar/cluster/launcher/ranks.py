"""One rank: relaying its output, and telling how it has ended."""

import contextlib
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from fnpar.cluster import notes
from fnpar.cluster.launcher.messages import STOP_SIGNALS, STRAGGLER_SECONDS, Exit
from fnpar.cluster.launcher.processes import Group

_LINE_END = re.compile(rb"\r\n|[\r\n]")
_CHUNK = 1 << 16


class Rank:
    """A process that `start` runs with the given variables, and all that it starts in turn.

    Whoever holds the `terminal` lock may write to the launcher's own output.
    """

    def __init__(
        self,
        number: int,
        start: Callable[[Mapping[str, str]], Group],
        variables: Mapping[str, str],
        log_dir: Path,
        terminal: threading.Lock,
    ) -> None:
        self.number = number
        self.notes: dict[str, Any] = {}
        self.notes_path = log_dir / f".rank-{number}.{os.getpid()}.notes"
        notes.take(self.notes_path)  # In a container, a killed launcher had the same process id.
        self._log_path = log_dir / f"rank-{number}.log"
        self._terminal, self._last_error = terminal, ""
        self._ended_at: float | None = None
        self._signalled = self._killed = self.cut_short = False
        self._group = start({**variables, notes.VARIABLE: str(self.notes_path)})
        self._process = self._group.process
        attempt, now = int(variables["FNPAR_RESTARTS"]) + 1, time.strftime("%F %T")
        self._log(f"--- attempt {attempt}, {now}, process {self._process.pid} ---\n".encode())
        self._relays = [
            threading.Thread(target=self._relay, args=pair, daemon=True)
            for pair in ((self._process.stdout, 1), (self._process.stderr, 2))
        ]
        for relay in self._relays:
            relay.start()

    def is_running(self) -> bool:
        if not self._group.has_ended():
            return True
        if self._ended_at is None:
            self._ended_at = time.time()
            self.notes = notes.take(self.notes_path)
        if self._killed or not any(relay.is_alive() for relay in self._relays):
            return False
        # Output is still on its way. After a signal that may be from a program that is saving,
        # under a shell that has died; otherwise, before long, only from something left behind.
        saving = self._signalled and self._process.returncode < 0
        return time.time() - self._ended_at < (STRAGGLER_SECONDS if saving else 0.5)

    def has_stopped_with_all(self) -> bool:
        """Whether it ended well after a stop that the others know of, and so need no hurrying."""
        status = self._process.returncode
        return "agreed_stop" in self.notes and (status == 0 or status - 128 in STOP_SIGNALS)

    def failure(self) -> Exit | None:
        """How it ended, if badly and by itself."""
        if self.cut_short or self.is_running() or not self._process.returncode:
            return None
        status, failed_at = self._process.returncode, self.notes.get("time", self._ended_at or 0.0)
        return Exit(
            self.number,
            self.notes.get("code", 1) if status == 1 else status,  # Python's, for any exception.
            age=0.0 if self.has_stopped_with_all() else time.time() - failed_at,
            cause=" ".join(self.notes.get("cause", self._last_error).split())[:1000],
            blamed=self.notes.get("blamed"),
        )

    def send(self, number: int) -> None:
        self._signalled = self._signalled or number not in (signal.SIGUSR1, signal.SIGUSR2)
        self._group.send(number)

    def kill(self) -> None:
        if not self._killed:
            self._killed, self.cut_short = True, not self._group.has_ended()
            self._group.kill()

    def drain(self, timeout: float) -> None:
        """Waits for a killed rank to go, and for the last of its output."""
        self._group.wait(timeout)
        for relay in self._relays:
            relay.join(timeout)
            while relay.is_alive() and self._terminal.locked():  # Whoever reads our output is slow.
                relay.join(timeout)
        self.is_running()

    def _relay(self, source: IO[bytes], target: int) -> None:
        """Copies a stream to the log as it is, and to ours in whole, prefixed lines."""
        pending = b""
        with source:
            while chunk := os.read(source.fileno(), _CHUNK):
                self._log(chunk)
                *lines, pending = _LINE_END.split(pending + chunk)
                if len(pending) > 16 * _CHUNK:
                    lines, pending = [*lines, pending], b""
                self._show(lines, target)
        self._show([pending] if pending else [], target)

    def _log(self, text: bytes) -> None:
        """A full disk is for the job to report, and must not block its output."""
        with contextlib.suppress(OSError), self._log_path.open("ab") as log:
            log.write(text)

    def _show(self, lines: list[bytes], target: int) -> None:
        for line in lines:
            # Not the indented lines and banners of a stack trace, which follow what went wrong.
            if target == 2 and line[:1].strip() and not line.startswith(b"***"):
                self._last_error = line.decode(errors="replace")
        text = b"".join(b"[rank %d] %s\n" % (self.number, line) for line in lines)
        with self._terminal, contextlib.suppress(OSError):  # The job outlives a closed terminal.
            while text:
                text = text[os.write(target, text) :]
