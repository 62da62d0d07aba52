"""From files of text or of token numbers to one stream of tokens, in bounded memory."""

from __future__ import annotations

import codecs
import gzip
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._arrays import is_npy, is_npz, read_array
from fnpar.data._decoding import text_parts
from fnpar.data._files import CHUNK_BYTES, byte_parts, is_packed, opened
from fnpar.data._json_lines import is_json, keys_of, kind_of, read_records
from fnpar.data._labels import LEFT_OUT
from fnpar.data._text.cache import Advance, Build, digest_of, prepared
from fnpar.data._text.streams import Stream, Stretch
from fnpar.data._text.tokenizers import Tokenizer, pieces

_BATCH_CHARACTERS = 1 << 20
_CHECKED_AT_ONCE = 1 << 19


class Corpus(NamedTuple):
    """Tokens, a number that none exceeds, whether any is -100, and a digest of them."""

    stream: Stream
    largest: int
    leaves_out: bool
    digest: str | None = None


class TextOptions(NamedTuple):
    tokenizer: Tokenizer | None
    encoding: str | None
    field: str
    training: bool = True


def read_text(files: Sequence[Path], options: TextOptions) -> Corpus:
    tokenizer, several = options.tokenizer, len(files) > 1
    if options.encoding == "bytes" and not any(map(is_packed, files)):
        return Corpus(Stream([Stretch(x, 0, x.stat().st_size, "u1") for x in files]), 255, False)
    dtype = "u1" if not tokenizer else "<u2" if tokenizer.size <= 1 << 16 else "<u4"

    def build(group: Sequence[Path], out: BinaryIO, advance: Advance) -> Any:
        places = []
        for index, path in enumerate(group):
            if _is_clean(path, options):
                places.append([index, 0, path.stat().st_size, dtype])
            else:
                places.append(_written(_text_tokens(path, options, several, advance), dtype, out))
        return {"places": places, "largest": tokenizer.size - 1 if tokenizer else 255}

    settings = ["text", tokenizer and tokenizer.stored, *options[1:], several]
    return _corpus(files, settings, build, tokenizing=bool(tokenizer and options.training))


def read_tokens(files: Sequence[Path], dtype: str | None, classes: int) -> Corpus:
    raw = {
        x.name.removesuffix(".gz").rpartition(".")[2].strip("0123456789"): x
        for x in files
        if x.suffix
    }
    if dtype and len(others := [x for x in raw.values() if not is_array(x)]) > 1:
        raise UsageError(
            f"{others[0]} and {others[1]} seem to be files of different kinds, but both would be "
            'read as raw tokens; name the shards by a pattern such as "*.bin".'
        )

    def build(group: Sequence[Path], out: BinaryIO, advance: Advance) -> Any:
        facts: dict[str, Any] = {"places": [], "largest": 0, "leaves_out": False}
        for index, path in enumerate(group):
            place = _token_place(path, index, dtype, out)
            out.flush()
            stream = Stream([Stretch(Path(out.name) if place[0] is None else path, *place[1:])])
            for start in range(0, len(stream), _CHECKED_AT_ONCE):
                part = stream.read(
                    start, np.empty(min(_CHECKED_AT_ONCE, len(stream) - start), place[3])
                )
                check_tokens(part, classes, path, start)
                facts["largest"] = max(facts["largest"], int(part.max()))
                facts["leaves_out"] |= bool(part.min() < 0)
                advance(path.stat().st_size * len(part) // len(stream))
            facts["places"].append(place)
        return facts

    return _corpus(files, ["tokens", dtype, classes], build, tokenizing=False)


def is_array(path: Path) -> bool:
    return is_npy(path) or (path.suffix.lower() == ".npz" and is_npz(path))


def token_array(path: Path, dimensions: int) -> np.ndarray:
    values = read_array(path, remedy="save the tokens alone, with numpy.save")
    if values.dtype.kind not in "iu" or not 1 <= values.ndim <= dimensions:
        raise UsageError(
            f"{path} holds {values.dtype} values of shape {values.shape}, but should hold one "
            "vector of integers; save `tokens.ravel()`."
        )
    return values


def check_tokens(values: np.ndarray, classes: int, source: Path, start: int = 0) -> None:
    if values.size and not 0 <= values.min() <= values.max() < classes:
        bad = np.flatnonzero(((values < 0) & (values != LEFT_OUT)) | (values >= classes))
        if bad.size:
            raise UsageError(
                f"Token {start + bad[0]:,} of {source} is {values.flat[bad[0]]}, but must be from "
                f"0 to {classes - 1:,}; check classes and dtype."
            )


def _corpus(files: Sequence[Path], settings: Any, build: Build, *, tokenizing: bool) -> Corpus:
    """`build` gives "places": stretches in a file of its group, or for None in what it wrote."""
    with prepared(files, settings, build, tokenizing=tokenizing) as entries:
        stretches = [
            Stretch(entry.made if index is None else entry.files[index], *place)
            for entry in entries
            for index, *place in entry.facts["places"]
        ]
        # Files that are read in place count by their own content.
        digests = [
            x.digests[all(place[0] is None for place in x.facts["places"]) :] for x in entries
        ]
        return Corpus(
            Stream(stretches, keeping=[entry.made for entry in entries]),
            max(entry.facts["largest"] for entry in entries),
            any(entry.facts.get("leaves_out") for entry in entries),
            digest_of(digests),
        )


def _written(parts: Iterable[np.ndarray], dtype: str, out: BinaryIO) -> list[Any]:
    offset = out.tell()
    for part in parts:
        out.write(part.astype(dtype, copy=False).tobytes())
    return [None, offset, (out.tell() - offset) // np.dtype(dtype).itemsize, dtype]


def _token_place(path: Path, index: int, dtype: str | None, out: BinaryIO) -> list[Any]:
    size = path.stat().st_size
    if is_array(path):
        values = token_array(path, 1)
        if is_npy(path) and not is_packed(path):
            return [index, size - values.nbytes, len(values), values.dtype.str]
        return _written(
            np.array_split(values, values.nbytes // CHUNK_BYTES + 1), values.dtype.str, out
        )
    if is_json(path):
        raise UsageError(f"{path} is JSON, and not token numbers; read it as text, or as chat.")
    if dtype is None:
        raise UsageError(
            f"{path} is not a .npy file, and so does not say how wide its integers are; use a .npy "
            'file, or set dtype for training, such as "uint16".'
        )
    place: list[Any] = [index, 0]
    if is_packed(path):
        *place, size, _ = _written((np.frombuffer(x, "u1") for x in byte_parts(path)), "u1", out)
    if size % np.dtype(dtype).itemsize:
        raise UsageError(
            f"{path} has {size:,} bytes, which is not a whole number of {dtype} values; check "
            "dtype, or fetch the file again."
        )
    return [*place, size // np.dtype(dtype).itemsize, np.dtype(dtype).newbyteorder("<").str]


def _is_clean(path: Path, options: TextOptions) -> bool:
    """Whether the file's bytes are its tokens."""
    utf8 = not options.training or options.encoding in (None, "utf-8")
    if options.tokenizer or not utf8 or is_json(path):
        return False
    with opened(path) as file:
        if isinstance(file, gzip.GzipFile) or file.read(3) == codecs.BOM_UTF8:
            return False
        file.seek(0)
        parts = codecs.iterdecode(iter(lambda: file.read(CHUNK_BYTES), b""), "utf-8")
        try:
            return not any("\0" in part or "\r" in part for part in parts)
        except UnicodeDecodeError:
            return False


def _text_tokens(
    path: Path, options: TextOptions, several: bool, advance: Advance
) -> Iterator[np.ndarray]:
    """An object of JSON Lines is a document, and for a tokenizer so is a file among `several`."""
    tokenizer, encoding, field, training = options
    if encoding == "bytes":
        return (np.frombuffer(part, "u1") for part in byte_parts(path, advance))
    hint = "" if tokenizer else ' ("bytes" takes the file as it is)'
    parts = text_parts(path, advance, encoding=encoding, training=training, hint=hint)
    documents: Iterable[Iterable[str]] = [parts]
    if objects := is_json(path):
        documents = ([text] for text in _fields(parts, path, field) if text)
    if not tokenizer:
        texts = (x for document in documents for x in itertools.chain(document, "\n" * objects))
        return (np.frombuffer(text.encode(errors="replace"), "u1") for text in texts)
    before: list[int] = []
    after: list[int | str] = []
    if objects or several:
        before = [] if tokenizer.begin is None else [tokenizer.begin]
        after = ["\n" if tokenizer.end is None else tokenizer.end]
    items = (x for document in documents for x in itertools.chain(before, pieces(document), after))
    return _encoded(items, tokenizer, path)


def _fields(parts: Iterable[str], path: Path, field: str) -> Iterator[str]:
    for line, record in read_records(parts, path):
        if field not in record:
            remedy = 'read it as "chat"' if {"messages", "prompt"} & {*record} else "set field"
            raise UsageError(
                f"{path}, line {line}: this JSON object has no {field!r}, but {keys_of(record)}; "
                f"{remedy}, or correct the line."
            )
        if not isinstance(text := record[field], str):
            raise UsageError(
                f"{path}, line {line}: {field!r} is {kind_of(text)}, but must be a JSON string."
            )
        yield text


def _encoded(items: Iterable[str | int], tokenizer: Tokenizer, path: Path) -> Iterator[np.ndarray]:
    """Texts are tokenized in batches, and numbers are tokens already."""

    def encoded(batch: list[str | int]) -> Iterator[np.ndarray]:
        texts = iter(tokenizer.encode_each((x for x in batch if isinstance(x, str)), path))
        return (next(texts) if isinstance(x, str) else np.array([x]) for x in batch)

    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + (len(item) if isinstance(item, str) else 64)) >= _BATCH_CHARACTERS:
            yield from encoded(batch)
            batch, size = [], 0
    yield from encoded(batch)
