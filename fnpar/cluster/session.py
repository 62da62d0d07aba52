"""What this process knows of its job. A process has at most one, so there is one `session`.

It is the package's only state that outlives a call. The modules that act on each part are named
beside it.
"""

import collections
import dataclasses
import threading
from typing import Any

from fnpar.cluster.job import Job
from fnpar.cluster.stalls import Parting


@dataclasses.dataclass
class Progress:
    """How far the program has come, which `watchdog` records. See `stalls.Pulse`."""

    steps: int = 0
    calls: int = 0
    work: int = 0
    finished: bool = False
    meeting: bool = False
    # Lists, because threads can append and remove without a lock.
    waits: list[None] = dataclasses.field(default_factory=list)
    excuses: list[str] = dataclasses.field(default_factory=list)
    outputs: collections.deque[Any] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=16)
    )


@dataclasses.dataclass
class Stops:
    """Requests to stop, which `preemption` handles.

    Attributes:
        handlers: The signal handlers that ours replaced; empty while ours are not installed.
        owner: The process that installed them.
        blocks: How many `catching` blocks are open.
        calls: Calls of `should_stop` so far.
        received: The signal that this process got and has not yet stopped for.
        agreed: The call at which all ranks stop, and the signal behind it.
        stopping: Whether `should_stop` has returned True.
        last_signal: The signal behind the latest stop.
        rounds: Stops that the ranks have agreed on so far.
        pausing: Whether the latest stop is the launcher's request for a pause.
        resumed_from: The identities of the open checkpointers that the program has restored from.
        can_pause: Whether a restart could resume all steps so far; None before the first.
        looked: When this rank last looked for a request to pause, on the monotonic clock.
    """

    handlers: dict[int, Any] = dataclasses.field(default_factory=dict)
    owner: int = 0
    blocks: int = 0
    calls: int = 0
    received: int | None = None
    agreed: tuple[int, int] | None = None
    stopping: bool = False
    last_signal: int | None = None
    rounds: int = 0
    pausing: bool = False
    resumed_from: set[int] = dataclasses.field(default_factory=set)
    can_pause: bool | None = None
    looked: float = 0.0
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


@dataclasses.dataclass
class Ending:
    """How this rank leaves, which `exits` decides.

    Attributes:
        parting: The ranks whose programs ended first, once all ranks disconnect for their sake.
        parted_at: When this rank heard of that, on the monotonic clock.
        released: Set when this rank has disconnected, and may exit as any process does.
        failing: Held, and never released, by the thread that ends the process with an error.
    """

    parting: Parting | None = None
    parted_at: float = 0.0
    released: threading.Event = dataclasses.field(default_factory=threading.Event)
    failing: threading.Lock = dataclasses.field(default_factory=threading.Lock)


@dataclasses.dataclass
class Session:
    """This process's part in a job, or its life alone.

    Attributes:
        started: Whether `fnpar.init` has run to its end.
        job: The job of several processes that `fnpar.init` has joined.
        meetings: The same job, or the program's own, with the ranks numbered as JAX's processes.
    """

    started: bool = False
    job: Job | None = None
    meetings: Job | None = None
    progress: Progress = dataclasses.field(default_factory=Progress)
    stops: Stops = dataclasses.field(default_factory=Stops)
    ending: Ending = dataclasses.field(default_factory=Ending)


session = Session()
