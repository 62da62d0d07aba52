"""A command's output: a file that appears whole or not at all, or text for a pipe."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from fnpar._errors import UsageError
from fnpar.experiments import printable

_OPENING_BYTES = 1 << 16


def output_path(name: str, suffixes: Sequence[str]) -> Path:
    """The file that `--out` names. Its suffix keeps a slip from replacing another kind of file."""
    path = Path(name)
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"--out is {name!r}; give a name that ends in {' or '.join(suffixes)}.")
    if path.exists() and not path.is_file():
        raise UsageError(f"--out is {name!r}, which exists and is not a file; give another name.")
    return path


def require_replaceable(path: Path, is_ours: Callable[[bytes], bool]) -> None:
    """Refuses a file unless it is new, empty, or this command's by the look of its opening."""
    if not path.exists():
        return
    with path.open("rb") as file:
        opening = file.read(_OPENING_BYTES)
    if opening and not is_ours(opening):
        raise UsageError(
            f"{path} exists, and is not as this command writes it, so it is left as it is; give "
            "another name with --out."
        )


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` if the block ends well."""
    path = Path(os.path.realpath(path))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        drafts = tempfile.TemporaryDirectory(prefix=".fnpar-", dir=path.parent)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
    with drafts:  # A folder, since a temporary file would be readable by its owner alone.
        with open(Path(drafts.name, path.name), "wb") as file:
            yield file
        os.replace(file.name, path)


@contextlib.contextmanager
def keeping_output_clean() -> Iterator[None]:
    """What others print meanwhile, such as Gloo or a user's model, goes to standard error."""
    own = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(own, 1)
        os.close(own)


def print_all(pieces: Iterable[str]) -> None:
    """In UTF-8 whatever the locale. If the reader has gone, as `head` does, the command ends."""
    try:
        for text in pieces:
            if sys.stdout.isatty():  # Class names come from a file, and must not steer a terminal.
                text = printable(text)
            sys.stdout.buffer.write(text.encode(errors="replace"))
            sys.stdout.buffer.flush()
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:  # Or Python's last flush would complain.
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        raise SystemExit(128 + signal.SIGPIPE) from None  # As a shell has it for other programs.
