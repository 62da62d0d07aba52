"""What launchers and their referee tell each other."""

import dataclasses
import signal
from typing import Any

USAGE_CODE = 2
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# After a stop, how long the last process may outlive the first.
STRAGGLER_SECONDS = 60.0
# A launcher that has not reported for this long is left out of the next attempt.
FRESH_SECONDS = 3.0


@dataclasses.dataclass(frozen=True)
class Exit:
    """How a rank ended.

    Attributes:
        rank: Its number in the job.
        status: Its exit code, or the negated signal that killed it.
        age: Seconds since it failed, or ended; ages can be compared between hosts, unlike times.
            It stays 0 after a stop that all ranks have agreed on.
        cause: Its own account, or else its last line on standard error.
        blamed: The ranks that it holds at fault, if not itself.
    """

    rank: int
    status: int
    age: float = 0.0
    cause: str = ""
    blamed: list[int] | None = None

    @property
    def code(self) -> int:
        """The status as a shell gives it."""
        return self.status if self.status >= 0 else 128 - self.status

    @property
    def is_stop(self) -> bool:
        """Whether it ended because someone asked it to."""
        return self.code - 128 in STOP_SIGNALS

    @property
    def is_killed(self) -> bool:
        """Whether a signal other than an abort killed it, which no other rank can have caused.

        JAX aborts a rank that loses its coordinator.
        """
        return self.status < 0 and self.status != -signal.SIGABRT

    def __str__(self) -> str:
        if self.status >= 0:
            cause = f": {self.cause}" if self.cause else "."
            return f"Rank {self.rank} exited with code {self.status}{cause}"
        names = {number.value: number.name for number in signal.Signals}
        killed = f"Rank {self.rank} was killed by {names.get(-self.status, -self.status)}"
        if self.status == -signal.SIGABRT and self.cause:
            return f"{killed}: {self.cause}"
        return f"{killed}."


@dataclasses.dataclass(frozen=True)
class Report:
    """A launcher's state.

    Attributes:
        node: Its `--node-rank`.
        nodes: Its `--nodes`.
        slots: Its `-n`.
        identity: Tells it from an earlier or a rival launcher of the same node.
        attempt: The last attempt that it was ordered to run.
        running: Whether any of that attempt's ranks still runs.
        exits: Those that have ended with an error, except the ones that it killed.
        ended: Whether any has ended, other than by a stop that all ranks have agreed on.
        cut_short: Whether it has killed any that was still running.
        signal: The signal by which it was asked to stop.
        replicas: The replicas and data-axis devices that its ranks declared.
        can_pause: Whether it has rank 0, which trains, and would save on request.
        paused: Whether any of its ranks has ended well for a pause.
    """

    node: int
    nodes: int
    slots: int
    identity: str
    attempt: str = ""
    running: bool = False
    exits: list[Exit] = dataclasses.field(default_factory=list)
    ended: bool = False
    cut_short: bool = False
    signal: int | None = None
    replicas: tuple[int, int] | None = None
    can_pause: bool = False
    paused: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Report":
        exits = [Exit(**entry) for entry in fields["exits"]]
        return dataclasses.replace(cls(**fields), exits=exits)


@dataclasses.dataclass(frozen=True)
class Order:
    """The referee's answer.

    Attributes:
        action: "wait" with no ranks running, "run", "stop" (pass on SIGTERM) or "exit".
        attempt: Names the attempt to run.
        seats: For each rank of the attempt, its node and its slot there.
        port: The port of the attempt's JAX coordinator.
        restarts: The attempts before this one.
        pause: Whether to ask rank 0 for a pause, after which the job is to grow.
        code: What to exit with.
        news: All that the referee has had to tell the user.
    """

    action: str = "wait"
    attempt: str = ""
    seats: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    port: int = 0
    restarts: int = 0
    pause: bool = False
    code: int = 0
    news: list[str] = dataclasses.field(default_factory=list)
