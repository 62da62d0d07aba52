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
from fnpar.checkpoints import arrays, checksums, paths
from fnpar.checkpoints.author import Author
from fnpar.checkpoints.contents import TABLES, Item
from fnpar.checkpoints.manifest import File, Manifest
from fnpar.checkpoints.sharing import Plan
from fnpar.checkpoints.store import Store
from fnpar.cluster import Job, say, together

# How long a process that is failing waits for the others to finish a save. They may be dead.
_PATIENCE_SECONDS = 2.0

_REMEDIES = {
    errno.ENOSPC: " Free some space, or keep fewer checkpoints.",
    errno.EDQUOT: " Free some space, or keep fewer checkpoints.",
    errno.EROFS: " Use a folder that you can write to.",
    errno.EACCES: " Use a folder that you can write to.",
}


@contextlib.contextmanager
def explained(store: Store, step: int | None) -> Iterator[None]:
    """Adds the folder and a remedy to an error in saving `step`, or in a trial."""
    try:
        yield
    except OSError as error:
        reason = f"{store.directory}: {error.strerror or error}."
        reason += _REMEDIES.get(error.errno or 0, "")
        message = f"Could not save step {step} in {reason} The earlier checkpoints are intact."
        message = f"Cannot save checkpoints in {reason}" if step is None else message
        raise OSError(error.errno or errno.EIO, message) from error


class Draft:
    """A step's files on their way into `folder`. The constructor copies to the host."""

    def __init__(self, folder: epath.Path, items: dict[str, Item], plan: Plan) -> None:
        self.folder = folder
        self._writers: list[arrays.Writer | arrays.PieceWriter] = []
        self._error: Exception | None = None
        try:
            for name, item in items.items():
                writer = arrays.PieceWriter if name == TABLES else plan.writer
                self._writers.append(writer(folder / name, item))
        except Exception as error:  # Whatever it is, the other processes have to hear of it.
            self._error = error

    def write(self) -> dict[str, File]:
        """Waits for this process's files, and gives their checksums."""
        files: dict[str, File] = {}
        for writer in self._writers:
            try:
                for own in writer.wait():
                    files |= {} if self._error else self._seal(own)
            except Exception as error:  # Raised below, when nothing is writing any more.
                self._error = self._error or error
        if self._error:
            raise self._error
        return files

    def complete(self, receipts: list[dict[str, File]], shared: dict[str, File]) -> dict[str, File]:
        """On process 0, given what `write` gave each process: the checksums of all files."""
        seen = dict(paths.entries(self.folder))
        for rank, receipt in enumerate(receipts):
            if not receipt.keys() <= seen.keys():
                raise OSError(
                    errno.ENOENT,
                    f"rank 0 cannot see what rank {rank} wrote; all hosts must share the folder",
                )
        for writer in self._writers:
            writer.finalize()
        files = {name: file for receipt in (*receipts, shared) for name, file in receipt.items()}
        return files | self._seal("", done=files)

    def _seal(self, within: str, done: Container[str] = ()) -> dict[str, File]:
        """Checksums the files under `within`, in the time that the disk takes to store them."""
        found = {n: size for n, size in paths.entries(self.folder, within) if n not in done}
        with ThreadPoolExecutor(1) as thread:
            flushed = thread.submit(paths.flush, [self.folder / name for name in found])
            files = checksums.measure(
                self.folder, {n: s for n, s in found.items() if s is not None}
            )
            flushed.result()
        return files


class Save:
    """Starts a draft and sees it through. Every process makes one, and all get the same outcome."""

    def __init__(
        self, author: Author, channel: str, about: Manifest, start: Callable[[], Draft]
    ) -> None:
        self.about = about
        self._store = author.store
        self._channel, self._given_up = f"checkpoint/{channel}", threading.Event()
        self.error: BaseException | None = None
        self.warning: str | None = None
        self.awaited = False
        self._author = author  # With its lock, even if the caller drops its Checkpointer.
        # Not `Thread.join`: before Python 3.13, Ctrl-C during one marks the thread as ended.
        self._done = threading.Event()
        with contextlib.ExitStack() as stack:
            stack.enter_context(arrays.unlogged())
            self._draft = start()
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
                    self._draft.write, self._commit, undo=self._discard, exchange=self._exchange
                )
        except BaseException as error:  # It is raised again on the thread that waits.
            self.error = error
        # The thread keeps this object for a moment yet, which must not keep the folder locked.
        del self._draft, self._author
        self._done.set()

    def _exchange(self, value: Any, reduce: Callable[[list[Any]], Any]) -> Any:
        """Meets the other processes' threads. A collective here would cross the training step's."""
        client = _compat.coordinator_client()
        job = Job(client, jax.process_index(), jax.process_count(), closed=self._given_up)

        def reduce_and_forget(values: list[Any]) -> Any:
            client.key_value_delete(f"fnpar/{self._channel}")
            return reduce(values)

        return job.gather(self._channel, value, reduce_and_forget)

    def _commit(self, receipts: list[dict[str, File]]) -> str | None:
        files = self._draft.complete(receipts, self.about.files)
        return self._author.commit(self._draft.folder, dataclasses.replace(self.about, files=files))

    def _discard(self) -> None:
        self._store.discard(self._draft.folder, self.about.step)


def _finish_at_exit(reference: weakref.ref[Save]) -> None:
    """Completes the save of a program that ends without `close`.

    Python 3.12.0 to 3.12.2 starts no thread at this point, so there it can only report the failure.
    """
    if (save := reference()) and not save.awaited:
        save.finish()
        if save.error:
            say(f"Step {save.about.step} was not saved: {save.error}")
