"""From the bytes of users' files to text."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from fnpar._errors import UsageError
from fnpar.data._files import MAX_TEXT_BYTES, PART_BYTES, byte_parts, first_bytes, read_bytes

_ENCODINGS = ("utf_8", "utf_16", "utf_32", "cp1252")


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


def text_parts(
    path: Path, advance: Callable[[int], None], *, encoding: str | None = None, **options: Any
) -> Iterator[str]:
    """What `decode` makes of a file of any size, in parts. Each is decoded up to a blank."""
    start = first_bytes(path, 1 << 16)
    if 0 in start:  # UTF-16 or UTF-32, whose later parts would lack the byte-order mark.
        text = decode(
            read_bytes(path, remedy="save it as UTF-8"), path, encoding=encoding, **options
        )
        yield from (text[i : i + PART_BYTES] for i in range(0, len(text), PART_BYTES))
        return
    encoding = "utf-8" if start.startswith(codecs.BOM_UTF8) else encoding
    held, line = bytearray(), 1
    for part in byte_parts(path, advance):
        # The last part stays whole, since a cut character on its own would pass for Windows-1252.
        if end := held.rfind(b"\n", -PART_BYTES) + 1 or held.rfind(b" ", -PART_BYTES) + 1:
            yield (text := decode(held[:end], path, encoding=encoding, line=line, **options))
            line += text.count("\n")
            del held[:end]
        elif len(held) > MAX_TEXT_BYTES:
            raise UsageError(f"{path} has over 1 GiB without a space or a line break; is it text?")
        held += part
    yield decode(held, path, encoding=encoding, line=line, **options)
