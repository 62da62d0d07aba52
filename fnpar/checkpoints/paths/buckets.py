"""Paths in Google Cloud Storage, as several processes that share a bucket need them.

etils would keep every listing for ever, so that a reader never saw a new step, and would go through
TensorFlow where that is installed, whose errors are no `OSError`s. Orbax uses these paths too.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any, Self

from etils.epath import gpath, stat_utils


@contextlib.contextmanager
def _client() -> Iterator[Any]:
    """gcsfs, which takes a second to import. It keeps one instance for equal options."""
    import aiohttp
    import gcsfs
    from google.api_core.exceptions import GoogleAPIError
    from google.auth.exceptions import GoogleAuthError

    try:
        yield gcsfs.GCSFileSystem(use_listings_cache=False, finalize_on_close=True)
    except (gcsfs.retry.HttpError, aiohttp.ClientError, GoogleAPIError, GoogleAuthError) as error:
        raise OSError(errno.EIO, f"Google Cloud Storage: {error}") from error


class BucketPath(gpath.PosixGPath):
    """A `gs://` path. A folder exists as long as there is an object in it."""

    def info(self) -> dict[str, Any]:
        with _client() as client:
            return client.info(os.fspath(self))

    def resolve(self, strict: bool = False) -> Self:
        return self

    def exists(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(self.info())
        return False

    def is_dir(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self.stat().is_directory
        return False

    def stat(self) -> stat_utils.StatResult:
        info = self.info()
        return stat_utils.StatResult(info["type"] == "directory", info["size"], mtime=0)

    def objects(self) -> dict[str, dict[str, Any]]:
        """What the bucket says of each object below this folder, by relative name."""
        with _client() as client:
            found = client.find(f"{self}/", detail=True)
        start = f"{self}/".removeprefix("gs://")
        return {
            name.removeprefix(start): info
            for name, info in found.items()
            if name.startswith(start) and not name.endswith("/")  # Or it stands for a folder.
        }

    def iterdir(self) -> Iterator[Self]:
        with _client() as client:
            names = [name.rstrip("/") for name in client.ls(os.fspath(self), detail=False)]
        paths = (type(self)(f"gs://{name}") for name in dict.fromkeys(names))
        return (path for path in paths if path != self)

    def glob(self, pattern: str) -> Iterator[Self]:
        with _client() as client:
            return (type(self)(f"gs://{name}") for name in client.glob(f"{self}/{pattern}"))

    @contextlib.contextmanager
    def open(self, mode: str = "r", *, encoding: str | None = None) -> Any:
        with (
            _client() as client,
            client.open(os.fspath(self), mode, encoding="utf-8", cache_type="none") as file,
        ):
            yield file

    def read_bytes(self) -> bytes:
        with _client() as client:
            return client.cat_file(os.fspath(self))

    def write_bytes(self, data: bytes) -> int:
        with _client() as client:
            client.pipe_file(os.fspath(self), data)
        return len(data)

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        """There is nothing to make. gcsfs would create a bucket whose name is misspelt."""

    def copy(self, dst: Any, overwrite: bool = True) -> Self:
        """Copies an object within the service, without downloading it."""
        with _client() as client:
            client.cp_file(os.fspath(self), os.fspath(dst))
        return dst

    def replace(self, target: Any) -> Self:
        self.copy(target)
        self.unlink()
        return target

    def unlink(self, missing_ok: bool = False) -> None:
        with _client() as client, contextlib.suppress(*[FileNotFoundError] * missing_ok):
            client.rm_file(os.fspath(self))

    def rmtree(self, missing_ok: bool = True) -> None:
        with _client() as client, contextlib.suppress(FileNotFoundError):
            client.rm(os.fspath(self), recursive=True)
