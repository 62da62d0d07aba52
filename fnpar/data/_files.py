"""Opening users' files, within limits, and turning their bytes into text."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np

from fnpar._errors import UsageError

PathLike = str | os.PathLike[str]

CHUNK_BYTES = 1 << 22
_PART_BYTES = 1 << 20
MAX_TEXT_BYTES = 1 << 30
_ALWAYS_UNPACKED = 1 << 25
_MAX_RATIO = 200
_MAX_UNPACKED = 1 << 32
_ENCODINGS = ("utf_8", "utf_16", "utf_32", "cp1252")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[io.BufferedIOBase]:
    """A regular file's content, which is unpacked on the way if it is compressed with gzip.

    Compression is recognized by content, since browsers often unpack a download and keep its name.
    """
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
            raise UsageError(f"{path} is not a regular file; save the data in one.")
        with path.open("rb") as file:
            if file.peek(3)[:3] != b"\x1f\x8b\x08":
                yield file
            else:
                with gzip.GzipFile(fileobj=file) as unpacked:
                    yield unpacked
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is a damaged archive ({error}); fetch it again.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None


def is_packed(path: Path) -> bool:
    with opened(path) as file:
        return isinstance(file, gzip.GzipFile)


def first_bytes(path: Path, count: int) -> bytes:
    with opened(path) as file:
        return file.read(count)


def check_unpacked(source: object, packed: int, unpacked: int, *, held: bool = True) -> None:
    """Refuses compressed data that would take far more room than its size suggests.

    What is `held` in memory has a fixed limit too.
    """
    limit = max(_ALWAYS_UNPACKED, _MAX_RATIO * packed)
    limit = min(limit, _MAX_UNPACKED) if held else limit
    if unpacked > max(limit, packed):
        raise UsageError(
            f"{source} unpacks to more than {limit:,} bytes, the limit for {packed:,} compressed "
            "bytes; if it is sound, save it without compression."
        )


def read_bytes(path: Path, *, remedy: str) -> bytearray:
    """All of a file, unpacked. `remedy` says what to do with one that is too large."""
    content = bytearray()
    with opened(path) as file:
        size = path.stat().st_size
        while max(size, len(content)) <= MAX_TEXT_BYTES:
            if not (chunk := file.read(CHUNK_BYTES)):
                return content
            content += chunk
            check_unpacked(path, size, len(content))
    raise UsageError(f"{path} holds over 1 GiB, the limit for text read into memory; {remedy}.")


def byte_parts(path: Path, advance: Callable[[int], None] = lambda _: None) -> Iterator[bytes]:
    """A file of any size, unpacked. `advance` is told of the stored bytes that are done."""
    with opened(path) as file:
        stored: Any = getattr(file, "fileobj", file)
        size, done = path.stat().st_size, 0
        while part := file.read(_PART_BYTES):
            check_unpacked(path, size, file.tell(), held=False)
            yield part
            advance(stored.tell() - done)
            done = stored.tell()


def text_parts(
    path: Path, advance: Callable[[int], None], *, encoding: str | None = None, **options: Any
) -> Iterator[str]:
    """What `decode` makes of a file of any size, in parts. Each is decoded up to a blank."""
    start = first_bytes(path, 1 << 16)
    if 0 in start:  # UTF-16 or UTF-32, whose later parts would lack the byte-order mark.
        text = decode(
            read_bytes(path, remedy="save it as UTF-8"), path, encoding=encoding, **options
        )
        yield from (text[i : i + _PART_BYTES] for i in range(0, len(text), _PART_BYTES))
        return
    encoding = "utf-8" if start.startswith(codecs.BOM_UTF8) else encoding
    held, line = bytearray(), 1
    for part in byte_parts(path, advance):
        held += part
        if end := part.rfind(b"\n") + 1 or part.rfind(b" ") + 1:
            end += len(held) - len(part)
            yield (text := decode(held[:end], path, encoding=encoding, line=line, **options))
            line += text.count("\n")
            del held[:end]
        elif len(held) > MAX_TEXT_BYTES:
            raise UsageError(f"{path} has over 1 GiB without a space or a line break; is it text?")
    yield decode(held, path, encoding=encoding, line=line, **options)


def mapped(path: Path) -> np.ndarray:
    """A file's bytes, memory-mapped unless they have to be unpacked."""
    with opened(path) as file:
        if path.stat().st_size and not isinstance(file, gzip.GzipFile):
            return np.asarray(np.memmap(path, np.uint8, "r"))
    return np.frombuffer(read_bytes(path, remedy="unpack it"), np.uint8)


def decode(
    content: bytes | bytearray,
    source: object,
    *,
    encoding: str | None = None,
    training: bool = False,
    hint: str = "",
    line: int = 1,
) -> str:
    """A file's text, with "\\n" at the end of each line.

    Args:
        content: The file's bytes.
        source: What to call the file.
        encoding: The one that the user named, which only a byte-order mark overrides.
        training: Whether the user can name an encoding for this very file. If not, `encoding` was
            named for another, so UTF-8 overrides it too.
        hint: What else to say of the option `encoding` in a message.
        line: The line of the file on which `content` starts.
    """
    # With no text to sample, it goes by the byte-order mark and by what is valid. Its judgement of
    # the letters would refuse some short files, and take others in UTF-8 for Windows-1252.
    found = charset_normalizer.from_bytes(
        content, steps=1, chunk_size=0, cp_isolation=list(_ENCODINGS), preemptive_behaviour=False
    ).best()
    # Nearly any bytes are Windows-1252, so UTF-8 that is damaged or cut short would be garbled.
    damaged = found and found.encoding == "cp1252" and not content.decode(errors="ignore").isascii()
    name = found.encoding if found and not damaged else "utf-8"
    overridden = found and (found.bom or (not training and name == "utf_8" and 0 not in content))
    name = encoding if encoding and not overridden else name
    remedy = "Save it as UTF-8" + (f", or set encoding{hint}." if training else ".")
    try:
        text = content.decode(name)
    except UnicodeDecodeError as error:
        line += content[: error.start].decode(name, "replace").count("\n")
        raise UsageError(
            f"{source} is not text in {name.upper()}: line {line} has the byte "
            f"{content[error.start]:#04x}. {remedy}"
        ) from None
    except (LookupError, ValueError):
        raise UsageError(
            f'There is no text encoding {name!r}; use a name such as "utf-8" or "cp1250".'
        ) from None
    if "\0" in text:
        line += text.count("\n", 0, text.index("\0"))
        raise UsageError(
            f"{source} is not text: line {line} has a NUL character, as in a binary file, or in "
            f"UTF-16 that is cut short or has no byte-order mark. {remedy}"
        )
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
