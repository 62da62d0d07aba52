"""One save: a copy to the host while the caller waits, and the rest in a thread."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import errno
import threading
import weakref
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from etils import epath

from fnpar import _compat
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
        channel: str,
        about: Manifest,
        items: dict[str, Item],
    ) -> None:
        self.about = about
        self._store, self._retention, self._draft = store, retention, draft
        self._channel, self._given_up = f"checkpoint/{channel}", threading.Event()
        self._writers: list[arrays.Writer] = []
        self.error: BaseException | None = None
        self.warning: str | None = None
        self.awaited = False
        self._lock = lock  # Held to the end, even if the caller drops its Checkpointer.
        # Not `Thread.join`: before Python 3.13, Ctrl-C during one marks the thread as ended.
        self._done = threading.Event()
        with contextlib.ExitStack() as stack:
            stack.enter_context(arrays.unlogged())
            try:
                for name, item in items.items():
                    self._writers.append(arrays.Writer(draft / name, item))
            except Exception as error:  # Whatever it is, the other processes have to hear of it.
                self.error = error
            self._meanwhile = stack.pop_all()
        # `atexit` comes after Python has shut down the thread pools that a save needs.
        getattr(threading, "_register_atexit", atexit.register)(_finish_at_exit, weakref.ref(self))
        threading.Thread(target=self._run, name="fnpar-checkpoint").start()

    def finish(self, *, failing: bool = False) -> None:
        """Waits until `error` and `warning` are final."""
        if failing:
            self._done.wait(_PATIENCE_SECONDS)
            self._given_up.set()
        self._done.wait()
        self.awaited = True

    def _run(self) -> None:
        try:
            with self._meanwhile, explained(self._store, self.about.step):
                self.warning = together(
                    self._write, self._commit, undo=self._store.sweep, exchange=self._exchange
                )
        except BaseException as error:  # It is raised again on the thread that waits.
            self.error = error
        # The thread keeps this object for a moment yet, which must not keep the folder locked.
        del self._writers, self._lock
        self._done.set()

    def _exchange(self, value: Any, reduce: Callable[[list[Any]], Any]) -> Any:
        """Meets the other processes' threads. A collective here would cross the training step's."""
        client = _compat.coordinator_client()
        job = Job(client, jax.process_index(), jax.process_count(), closed=self._given_up)

        def reduce_and_forget(values: list[Any]) -> Any:
            client.key_value_delete(f"fnpar/{self._channel}")
            return reduce(values)

        return job.gather(self._channel, value, reduce_and_forget)

    def _write(self) -> dict[str, File]:
        """Waits for this process's files, and gives their checksums."""
        files: dict[str, File] = {}
        for writer in self._writers:
            try:
                if (own := writer.wait()) and not self.error:
                    files |= self._seal(own)
            except Exception as error:  # Raised below, when nothing is writing any more.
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


def _finish_at_exit(reference: weakref.ref[Save]) -> None:
    """Completes the save of a program that ends without `close`.

    Python 3.12.0 to 3.12.2 starts no thread at this point, so there it can only report the failure.
    """
    if (save := reference()) and not save.awaited:
        save.finish()
        if save.error:
            say(f"Step {save.about.step} was not saved: {save.error}")
