"""One rank's process: starting it, relaying its output, and leaving nothing of it behind."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from fnpar._errors import UsageError
from fnpar.cluster import notes
from fnpar.cluster.launcher.messages import STOP_SIGNALS, STRAGGLER_SECONDS, Exit

# Stays behind in a new process group, and kills that group when its input closes. The launcher
# holds the other end, so that happens however the launcher ends, even by SIGKILL. The last line
# of that input may name one more group to kill.
_GUARD = """trap '' HUP INT QUIT TERM USR1 USR2; exec 3<&0
{ while read -r line <&3; do also=$line; done; kill -s KILL -- $also 0; } &"""

_LINE_END = re.compile(rb"\r\n|[\r\n]")
_CHUNK = 1 << 16


class Rank:
    """A command running in a process group of its own, with all that it starts.

    Whoever holds the `terminal` lock may write to the launcher's own output.
    """

    def __init__(
        self,
        number: int,
        command: Sequence[str],
        env: Mapping[str, str],
        log_dir: Path,
        terminal: threading.Lock,
    ) -> None:
        self.number = number
        self.notes: dict[str, Any] = {}
        self.notes_path = log_dir / f".rank-{number}.{os.getpid()}.notes"
        self._log_path = log_dir / f"rank-{number}.log"
        self._terminal, self._last_error = terminal, ""
        attempt = int(env["FNPAR_RESTARTS"]) + 1
        self._log(f"--- attempt {attempt}, {time.strftime('%F %T')} ---\n".encode())
        self._ended_at: float | None = None
        self._signalled = self._killed = self.cut_short = False
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={},
            process_group=0,
        )
        self._guard.wait()
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**env, notes.VARIABLE: str(self.notes_path)},
                process_group=self._guard.pid,
            )
        except OSError as error:
            self._release_guard()
            raise UsageError(f"Cannot run {command[0]!r}: {error.strerror}.") from None
        # A command may move to a group of its own, as `timeout` does.
        self._groups = [self._guard.pid, self._process.pid]
        self._tell_guard(f"-{self._process.pid}")
        self._relays = [
            threading.Thread(target=self._relay, args=pair, daemon=True)
            for pair in ((self._process.stdout, 1), (self._process.stderr, 2))
        ]
        for relay in self._relays:
            relay.start()

    def is_running(self) -> bool:
        if self._process.poll() is None:
            return True
        if self._ended_at is None:
            self._ended_at = time.time()
            self.notes = notes.take(self.notes_path)
            if not _signal_group(self._process.pid, 0):  # Its number may now go to a stranger.
                self._groups.pop()
                self._tell_guard("")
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
        """Signals the whole group, as a terminal or a scheduler would."""
        self._signalled = self._signalled or number not in (signal.SIGUSR1, signal.SIGUSR2)
        for group in self._groups:
            _signal_group(group, number)

    def kill(self) -> None:
        if not self._killed:
            self._killed, self.cut_short = True, self._process.poll() is None
            self.send(signal.SIGKILL)
            self._process.kill()  # In case it has joined some other group.
            self._release_guard()

    def drain(self, timeout: float) -> None:
        """Waits for a killed rank to go, and for the last of its output."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        for relay in self._relays:
            relay.join(timeout)
            while relay.is_alive() and self._terminal.locked():  # Whoever reads our output is slow.
                relay.join(timeout)
        self.is_running()

    def _tell_guard(self, line: str) -> None:
        if self._guard.stdin and not self._killed:
            with contextlib.suppress(BrokenPipeError):
                self._guard.stdin.write(f"{line}\n".encode())

    def _release_guard(self) -> None:
        if self._guard.stdin:
            self._guard.stdin.close()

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


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True
