"""A command in a process group of its own, of which nothing outlives the launcher."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from fnpar._errors import UsageError

# Stays behind in a new process group, and kills that group when its input closes. The launcher
# holds the other end, so that happens however the launcher ends, even by SIGKILL. The last line
# of that input may name one more group to kill.
_GUARD = """trap '' HUP INT QUIT TERM USR1 USR2; exec 3<&0
{ while read -r line <&3; do also=$line; done; kill -s KILL -- $also 0; } &"""


class Group:
    """Starts `command`, and reaches all that it starts in turn.

    Attributes:
        process: The command's own process, with pipes for its output.
    """

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        *,
        stdin: int = subprocess.DEVNULL,
        pass_fds: Sequence[int] = (),
    ) -> None:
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
            self.process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=env,
                pass_fds=pass_fds,
                process_group=self._guard.pid,
            )
        except OSError as error:
            self._release_guard()
            raise UsageError(f"Cannot run {command[0]!r}: {error.strerror}.") from None
        # A command may move to a group of its own, as `timeout` does.
        self._groups = [self._guard.pid, self.process.pid]
        self._tell_guard(f"-{self.process.pid}")

    def has_ended(self) -> bool:
        if self.process.returncode is None and self.process.poll() is not None:
            self._forget_number()
        return self.process.returncode is not None

    def wait(self, timeout: float) -> None:
        if not self.has_ended():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout)
                self._forget_number()

    def send(self, number: int) -> None:
        """Signals the whole group, as a terminal or a scheduler would."""
        for group in self._groups:
            _signal_group(group, number)

    def kill(self) -> None:
        self.send(signal.SIGKILL)
        self.process.kill()  # In case it has joined some other group.
        self._release_guard()
        self._groups = []

    def _forget_number(self) -> None:
        """Once the process is gone, its number may go to a stranger."""
        if self._groups and not _signal_group(self.process.pid, 0):
            self._groups.pop()
            self._tell_guard("")

    def _tell_guard(self, line: str) -> None:
        if self._guard.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._guard.stdin.write(f"{line}\n".encode())

    def _release_guard(self) -> None:
        if self._guard.stdin:
            self._guard.stdin.close()


def _signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True
