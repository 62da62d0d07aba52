"""Processes that have done a rank's imports, and wait to take its place.

A standby is the user's own command, which Python holds up before its first line, in
`site/sitecustomize.py`. That module also watches the ranks that start afresh, and notes the
variables under which they import each library. So a standby is made only for a command that has
been seen to run it, and imports just as that command does.
"""

import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fnpar._errors import UsageError
from fnpar.cluster import notes
from fnpar.cluster.launcher.processes import Group

_SITE = Path(__file__).with_name("site")
_VARIABLE = "FNPAR_HOOK"
_PYTHON = re.compile(r"python[\d.]*t?|fnpar")
_SECONDS_BETWEEN_LOOKS = 0.25
# A program whose steps fnpar does not see is taken to be training after this long.
_SETTLED_SECONDS = 60.0


@dataclasses.dataclass
class Standbys:
    """Starts a host's ranks, and keeps one standby for each of its slots.

    Attributes:
        command: What each rank runs.
        slots: For each process that this host can run, its own environment variables.
        wanted: Whether the job can start again at all.
    """

    command: Sequence[str]
    slots: list[dict[str, str]]
    wanted: bool
    _waiting: dict[int, Group] = dataclasses.field(default_factory=dict)
    _plans: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    _starting: dict[int, tuple[Group, Path]] = dataclasses.field(default_factory=dict)
    _started_at: float = 0.0
    _looked_at: float = 0.0
    _reports_steps: bool = False

    def __post_init__(self) -> None:
        is_python = bool(_PYTHON.fullmatch(os.path.basename(self.command[0])))
        self.wanted = self.wanted and is_python and os.environ.get("FNPAR_STANDBYS") != "0"

    def start(self, slot: int, variables: Mapping[str, str]) -> Group:
        """Runs the command with these further variables, in the slot's standby if that lives."""
        group = self._promote(slot, variables) or Group(
            self.command, self._env(slot, plan=None) | dict(variables)
        )
        self._starting = {n: x for n, x in self._starting.items() if not x[0].has_ended()}
        self._starting[slot] = group, Path(variables[notes.VARIABLE])
        self._started_at = time.monotonic()
        return group

    def tend(self) -> None:
        """Makes the standbys once the ranks train, since before that they would slow them down."""
        now = time.monotonic()
        if not (self.wanted and self._starting) or now - self._looked_at < _SECONDS_BETWEEN_LOOKS:
            return
        self._looked_at = now
        if any(group.has_ended() for group, _ in self._starting.values()):
            return self._starting.clear()
        found = {slot: notes.read(path) for slot, (_, path) in self._starting.items()}
        if any("imports_vary" in told for told in found.values()):
            self.wanted = False
            return self.close()
        training = all("modules" in told for told in found.values())
        self._reports_steps = self._reports_steps or training
        if not training and (self._reports_steps or now - self._started_at < _SETTLED_SECONDS):
            return
        self._starting.clear()
        for slot, told in found.items():
            if "import jax" in told:  # Only a rank that started afresh can tell.
                self._plans[slot] = told
            if slot in self._plans:
                with contextlib.suppress(OSError, UsageError):  # The restart will only be slower.
                    self._waiting[slot] = self._make(slot)

    def close(self) -> None:
        while self._waiting:
            _dismiss(self._waiting.popitem()[1])

    def _make(self, slot: int) -> Group:
        with tempfile.TemporaryFile() as file:
            file.write(json.dumps(self._plans[slot]).encode())
            file.seek(0)
            env = self._env(slot, plan=file.fileno())
            return Group(self.command, env, stdin=subprocess.PIPE, pass_fds=[file.fileno()])

    def _promote(self, slot: int, variables: Mapping[str, str]) -> Group | None:
        if (group := self._waiting.pop(slot, None)) is None:
            return None
        if group.process.stdin and not group.has_ended():
            with contextlib.suppress(BrokenPipeError), group.process.stdin as pipe:
                pipe.write(json.dumps(variables).encode())
                group.send(signal.SIGCONT)
                return group
        _dismiss(group)
        return None

    def _env(self, slot: int, *, plan: int | None) -> dict[str, str]:
        env = {"PYTHONUNBUFFERED": "1", **os.environ, **self.slots[slot]}
        if self.wanted:
            own = env.get("PYTHONPATH")
            env[_VARIABLE] = json.dumps({"launcher": os.getpid(), "path": own, "plan": plan})
            env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(_SITE), own)))
        return env


def _dismiss(group: Group) -> None:
    group.kill()
    group.wait(1.0)
    for pipe in filter(None, (group.process.stdin, group.process.stdout, group.process.stderr)):
        pipe.close()
