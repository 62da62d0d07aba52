"""One save: a copy to the host while the caller waits, and the rest in a thread."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import errno
import functools
import itertools
import threading
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from etils import epath

from fnpar._errors import UsageError
from fnpar.checkpoints import arrays, checksums, manifest
from fnpar.checkpoints.contents import Item
from fnpar.checkpoints.lock import FolderLock
from fnpar.checkpoints.manifest import File, Manifest
from fnpar.checkpoints.retention import Retention
from fnpar.checkpoints.store import Store
from fnpar.cluster import Job, say, together

# How long a process that is failing waits for the others to finish a save. They may be dead.
_PATIENCE_SECONDS = 2.0
_numbers = itertools.count()
_running: set[Save] = set()

_REMEDIES = {
    errno.ENOSPC: "Free some space, or keep fewer checkpoints. ",
    errno.EDQUOT: "Free some space, or keep fewer checkpoints. ",
    errno.EROFS: "Use a folder that you can write to. ",
    errno.EACCES: "Use a folder that you can write to. ",
}


@contextlib.contextmanager
def explained(store: Store, step: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno or errno.EIO,
            f"Could not save step {step} in {store.directory}: {error.strerror or error}. "
            f"{_REMEDIES.get(error.errno or 0, '')}The earlier checkpoints are intact.",
        ) from error


class Save:
    """Starts writing `items` in `draft`. Every process makes one, and all get the same outcome."""

    def __init__(
        self,
        store: Store,
        retention: Retention,
        lock: FolderLock,
        draft: epath.Path,
        about: Manifest,
        items: dict[str, Item],
    ) -> None:
        self.about = about
        self._lock = lock  # Held to the end, even if the caller drops its Checkpointer.
        self._store, self._retention, self._draft = store, retention, draft
        self._channel, self._given_up = f"checkpoint/{next(_numbers)}", threading.Event()
        self._writers: list[arrays.Writer] = []
        self.error: BaseException | None = None
        self.warning: str | None = None
        try:
            for name, item in items.items():
                self._writers.append(arrays.Writer(draft / name, item))
        except Exception as error:  # The other processes have to hear of it.
            self.error = error
        # Not `Thread.join`: before Python 3.13, Ctrl-C during one marks the thread as ended.
        self._done = threading.Event()
        _finish_at_exit()
        _running.add(self)
        threading.Thread(target=self._run, name="fnpar-checkpoint").start()

    def finish(self, *, failing: bool = False) -> None:
        """Waits until `error` and `warning` are final."""
        if failing:
            self._done.wait(_PATIENCE_SECONDS)
            self._given_up.set()
        self._done.wait()

    def _run(self) -> None:
        try:
            with explained(self._store, self.about.step):
                self.warning = together(
                    self._write, self._commit, undo=self._store.sweep, exchange=self._exchange
                )
        except BaseException as error:
            self.error = error
        # The thread keeps this object for a moment yet, which must not keep the folder locked.
        del self._writers, self._lock
        _running.discard(self)
        self._done.set()

    def _exchange(self, value: Any, reduce: Callable[[list[Any]], Any]) -> Any:
        """Meets the other processes' threads. A collective here would cross the training step's."""
        client = arrays.coordinator_client()
        job = Job(client, jax.process_index(), jax.process_count(), closed=self._given_up)

        def reduce_and_forget(values: list[Any]) -> Any:
            client.key_value_delete(f"fnpar/{self._channel}")
            return reduce(values)

        return job.gather(self._channel, value, reduce_and_forget)

    def _write(self) -> dict[str, File]:
        """Waits for this process's files, and gives their checksums."""
        files: dict[str, File] = {}
        for writer in self._writers:
            try:  # Even after a failure, so that nothing is still writing when we clean up.
                if (own := writer.wait()) and not self.error:
                    files |= self._seal(own)
            except Exception as error:
                self.error = self.error or error
        if self.error:
            raise self.error
        return files

    def _commit(self, receipts: list[dict[str, File]]) -> str | None:
        files = {name: file for receipt in receipts for name, file in receipt.items()}
        for rank, receipt in enumerate(receipts):
            if receipt and not (self._draft / next(iter(receipt))).exists():
                raise OSError(
                    errno.ENOENT,
                    f"rank 0 cannot see what rank {rank} wrote; all hosts must share the folder",
                )
        for writer in self._writers:
            writer.finalize()
        files |= self._seal("", done=files)
        (self._draft / manifest.FILE).write_bytes(
            dataclasses.replace(self.about, files=files).encode()
        )
        self._store.commit(self._draft, self.about.step)
        try:
            self._retention.apply(self._store)
        except (OSError, UsageError) as error:
            return f"Step {self.about.step} is saved, but older ones were not deleted: {error}"
        return None

    def _seal(self, within: str, done: Container[str] = ()) -> dict[str, File]:
        """Checksums the files under `within`, in the time that the disk takes to store them."""
        found = {n: size for n, size in checksums.entries(self._draft, within) if n not in done}
        with ThreadPoolExecutor(1) as thread:
            flushed = thread.submit(self._store.flush, [self._draft / name for name in found])
            files = checksums.measure(
                self._draft, {n: s for n, s in found.items() if s is not None}
            )
            flushed.result()
        return files


@functools.cache
def _finish_at_exit() -> None:
    """Completes the saves of a program that ends without `close`.

    `atexit` would be too late: by then Python has shut down the thread pools that a save needs.
    Python 3.12.0 to 3.12.2 starts no thread even at this point, so there we can only report it.
    """

    def finish_all() -> None:
        for save in list(_running):
            save.finish()
            if save.error:
                say(f"Step {save.about.step} was not saved: {save.error}")

    getattr(threading, "_register_atexit", atexit.register)(finish_all)
