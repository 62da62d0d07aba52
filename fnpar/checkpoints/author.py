"""What the one run that writes in a folder does to it, before and after each step's files."""

from __future__ import annotations

import contextlib
import secrets

import jax
from etils import epath

from fnpar._errors import UsageError
from fnpar.checkpoints import manifest, sharing
from fnpar.checkpoints.lock import FolderLock
from fnpar.checkpoints.manifest import File, Manifest
from fnpar.checkpoints.retention import History, Retention
from fnpar.checkpoints.store import Store


class Author:
    """Holds the folder's lock. All processes make one together, and process 0's does the work."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._lock = FolderLock(store.directory).__enter__()
        self._history = History(store)
        self._base: sharing.Base | None = None
        self._rewound_to: int | None = None
        self._retention: Retention
        self._tidy()

    def close(self) -> None:
        self._tidy()  # Writes of a failed save can land after its own clean-up.
        self._lock.__exit__()

    def go_on_from(self, restored: Manifest) -> None:
        self._history, self._rewound_to = History(self.store, restored=True), restored.step
        if jax.process_index() == 0:
            self._base = sharing.Base(self.store.folder(restored.step), restored)

    def begin(
        self, step: int, steady: list[tuple[str, dict[str, str]]], retention: Retention
    ) -> tuple[str, str, sharing.Parts]:
        """Opens `step` as the newest: gives its draft, a channel, and the parts that it shares."""
        self.store.require_no_foreign(since=step)
        existing = self.store.steps()
        if self._rewound_to is not None and step > self._rewound_to:
            # The oldest goes first, so that a kill in between leaves the newest to resume from.
            for later in existing:
                if later > self._rewound_to and not self.store.is_foreign(later):
                    self.store.set_aside(later, "superseded")
        elif existing and step <= existing[-1]:
            raise UsageError(
                f"Cannot save step {step} in {self.store.directory}, which already has step "
                f"{existing[-1]}. Call `restore` first to continue that run, or use another folder."
            )
        draft, self._rewound_to, self._retention = self.store.begin(step), None, retention
        shared = self._base.share(draft, steady) if self._base else {}
        return str(draft), secrets.token_hex(8), shared

    def files_of(self, shared: sharing.Parts) -> dict[str, File]:
        return self._base.about.files_of(shared) if self._base else {}

    def commit(self, draft: epath.Path, about: Manifest) -> str | None:
        """Makes the draft a step, and deletes what is no longer kept. May give a warning."""
        about = self._history.marked(about, self._retention)
        (draft / manifest.FILE).write_bytes(about.encode())
        self.store.commit(draft, about.step)
        self._base = sharing.Base(self.store.folder(about.step), about)
        try:
            self._history.thin(about)
        except (OSError, UsageError) as error:
            return f"Step {about.step} is saved, but older ones were not deleted: {error}"
        return None

    def _tidy(self) -> None:
        """Without a lock that all hosts honour, an unfinished step may be a live run's."""
        with contextlib.suppress(OSError):
            if self._lock.is_held and self.store.renames:
                self.store.sweep()
