"""Small messages between the ranks of a job.

Messages go through the key-value store of the `jax.distributed` coordinator, as JSON. Unlike a
collective, the store works from any thread, compiles nothing, and answers while a step is stuck.
"""

import collections
import dataclasses
import json
import threading
from collections.abc import Callable
from typing import Any


class JobClosed(Exception):
    """The process is leaving the job, so a wait for other ranks was given up."""


@dataclasses.dataclass
class Job:
    """One rank's view of the job.

    Attributes:
        client: This process's connection to the coordinator.
        rank: This process's number.
        size: The number of processes.
        closed: Set when the background threads should end.
    """

    client: Any
    rank: int
    size: int
    closed: threading.Event = dataclasses.field(default_factory=threading.Event)
    _rounds: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    _threads: list[threading.Thread] = dataclasses.field(default_factory=list)

    @property
    def interval(self) -> float:
        """Seconds between polls of the store; longer in a large job, to spare the coordinator."""
        return max(0.2, self.size / 250)

    def put(self, key: str, value: Any) -> None:
        self.client.key_value_set(f"fnpar/{key}", json.dumps(value), allow_overwrite=True)

    def peek(self, key: str) -> Any:
        """The value under `key`, or None if there is none yet."""
        try:
            return json.loads(self.client.key_value_try_get(f"fnpar/{key}"))
        except RuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise

    def peek_all(self, folder: str) -> dict[int, Any]:
        """What the ranks have put under `folder/RANK`."""
        entries = self.client.key_value_dir_get(f"fnpar/{folder}/")
        return {int(key.rpartition("/")[2]): json.loads(value) for key, value in entries}

    def wait(self, key: str) -> Any:
        """Blocks until `key` has a value. It is the watchdog that gives up on an absent rank."""
        while not self.closed.is_set():
            try:  # In short spells, between which Python can run signal handlers.
                return json.loads(self.client.blocking_key_value_get(f"fnpar/{key}", 1000))
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
        raise JobClosed

    def gather(self, channel: str, value: Any, reduce: Callable[[list[Any]], Any] = list) -> Any:
        """Gives every rank `reduce` of all ranks' values, which rank 0 computes.

        The n-th call on a channel meets the other ranks' n-th, so a channel belongs to one thread.
        """
        number = self._rounds[channel]
        self.put(f"{channel}/{number}/{self.rank}", value)
        self._rounds[channel] += 1
        if self.rank == 0:
            values = [self.wait(f"{channel}/{number}/{rank}") for rank in range(self.size)]
            if number:  # Everyone is here, so everyone has read the last result.
                self.client.key_value_delete(f"fnpar/{channel}/{number - 1}")
            self.put(f"{channel}/{number}/result", reduce(values))
        return self.wait(f"{channel}/{number}/result")

    def every_interval(self, action: Callable[[], None], *, times: int = 1) -> None:
        """Repeats `action` so many `times` an interval, on a thread, until the job is closed."""

        def repeat() -> None:
            while not self.closed.wait(self.interval / times):
                try:
                    action()
                except (RuntimeError, JobClosed):
                    continue  # The coordinator is out of reach: the watchdog's business.

        thread = threading.Thread(target=repeat, name=f"fnpar-{action.__name__}", daemon=True)
        self._threads.append(thread)
        thread.start()

    def close(self) -> None:
        """Ends the threads, which would abort the process if jaxlib held them at Python's exit."""
        self.closed.set()
        for thread in self._threads:
            thread.join(timeout=5)
