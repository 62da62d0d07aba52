"""The secret that a job's launchers share: where it is kept, and how it comes to be."""

import contextlib
import dataclasses
import os
import secrets
import shlex
from collections.abc import Mapping
from pathlib import Path

from fnpar._errors import UsageError

VARIABLE = "FNPAR_SECRET"
_FILE_VARIABLE = "FNPAR_SECRET_FILE"
_USUAL_FILE = "~/.fnpar/secret"
_SHORTEST, _LONGEST = 16, 4096


@dataclasses.dataclass
class Secret:
    """Given in the environment, or else kept in a file that node 0 creates.

    Attributes:
        path: That file, or None if the secret was given.
    """

    path: Path | None
    _value: bytes | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def find(cls, env: Mapping[str, str], *, create: bool) -> "Secret":
        if VARIABLE in env:
            return cls(None, _checked(os.fsencode(env[VARIABLE]), VARIABLE))
        path = Path(os.path.expanduser(env.get(_FILE_VARIABLE) or _USUAL_FILE)).absolute()
        if create and not os.path.lexists(path):
            _create(path)
        return cls(path)

    def value(self) -> bytes | None:
        """The secret, or None while this host does not see its file."""
        if self._value is None and self.path:
            self._value = _read(self.path)
        return self._value

    def require(self) -> bytes:
        if (value := self.value()) is None:
            raise UsageError(f"The job's secret, {self.path}, is a link to nothing. Remove it.")
        return value

    @property
    def remedy(self) -> str:
        if self.path is None:
            return f"Give every host the same {VARIABLE}."
        return (
            f"Copy {self.path} from node 0, or on every host set {_FILE_VARIABLE} to one path in "
            f"a shared folder, or {VARIABLE} to the same random text."
        )


def _create(path: Path) -> None:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        handle = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with contextlib.ExitStack() as on_error:
            on_error.callback(path.unlink)  # An empty file would fail every later launch.
            with open(handle, "w") as file:
                file.write(f"{secrets.token_hex(32)}\n")
            on_error.pop_all()
    except OSError as error:
        if not os.path.isfile(path):  # Or else another job has just made it.
            raise UsageError(
                f"Cannot create the job's secret, {path}: {error.strerror}. "
                f"Set {_FILE_VARIABLE} to a path in a folder that all hosts share."
            ) from None


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            status, text = os.fstat(file.fileno()), file.read(_LONGEST + 1)
        # A folder's owner can replace the file anyway, and is who root becomes on NFS.
        owners = os.geteuid(), path.parent.stat().st_uid
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UsageError(
            f"Cannot read the job's secret, {path}: {error.strerror}. "
            f"Set {_FILE_VARIABLE} to a file of your own."
        ) from None
    if status.st_mode & 0o077 or status.st_uid not in owners:
        raise UsageError(
            f"The job's secret, {path}, must be yours alone. Run chmod 600 "
            f"{shlex.quote(str(path))}, or set {VARIABLE} if the file cannot be made private."
        )
    return _checked(text, str(path))


def _checked(text: bytes, source: str) -> bytes:
    if len(text.strip()) < _SHORTEST or len(text) > _LONGEST:
        raise UsageError(
            f"{source} must hold a secret of {_SHORTEST} to {_LONGEST:,} characters, "
            "such as the output of: openssl rand -hex 32"
        )
    return text.strip()
