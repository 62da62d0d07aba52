"""Text and token files as language-modelling tasks."""

from __future__ import annotations

import math
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from fnpar._checks import check_choice
from fnpar._errors import UsageError
from fnpar.data._dataset import Dataset
from fnpar.data._files import PathLike
from fnpar.data._json_lines import is_json
from fnpar.data._labels import LEFT_OUT
from fnpar.data._rows import Array, Rows, Summary, select
from fnpar.data._splits import check_fraction
from fnpar.data._text import corpora
from fnpar.data._text.corpora import Corpus, TextOptions
from fnpar.data._text.shards import Paths, find_shards, list_files, name_of
from fnpar.data._text.tokenizers import load_tokenizer, stored_tokenizer

_MAX_VOCABULARY = 1 << 24
_LOADED_TOKENS = 1 << 20


def text(
    *,
    path: Paths | None = None,
    context: int = 128,
    tokenizer: PathLike | None = None,
    field: str = "text",
    encoding: str | None = None,
    validation_fraction: float = 0.05,
    validation_path: Paths | None = None,
) -> Dataset:
    """Cuts a text into rows of tokens, and labels each token with the one that follows it.

    Without a tokenizer the tokens are the text's bytes in UTF-8, in 256 classes. The text is read
    from disk row by row, and may exceed the memory. Rows do not overlap, and no token is in both
    splits.

    In JSON Lines each line is a document, and for a tokenizer so is each of several files. A
    document is followed by the end token, or by a line break if there is none.

    Args:
        path: A file of text or JSON Lines, a folder, a pattern such as `"books/*.txt"`, or a list
            of them. The default is the topics of Python's own `help()`, which come with Python.
        context: The number of tokens in a row.
        tokenizer: A `tokenizer.json`, its folder, or the name of a model on Hugging Face. The
            classes are then its vocabulary. It needs the extra `pretrained`.
        field: The key of the text in JSON Lines.
        encoding: The encoding of a file that has no byte-order mark, such as `"cp1250"`. By default
            such a file is read as UTF-8, or else as Windows-1252. `"bytes"` takes any file as it
            is.
        validation_fraction: The share of the text, at its end, that is held out; at least one row.
        validation_path: Files to hold out instead.
    """
    if tokenizer is not None and encoding == "bytes":
        raise UsageError('A tokenizer needs text, but encoding is "bytes"; remove one of them.')
    if path is None:
        path = Path(sysconfig.get_path("stdlib"), "pydoc_data", "topics.py")
    shards = find_shards(path, validation_path)
    splitter = None if tokenizer is None else load_tokenizer(tokenizer)
    train, validation = _split(
        lambda files: corpora.read_text(files, TextOptions(splitter, encoding, field)),
        shards,
        context,
        validation_fraction,
        unit="tokens" if splitter else "bytes",
    )
    stored = splitter.stored if splitter else {"tokenizer": None}
    dtype = np.int32 if splitter else np.uint8
    return Dataset(
        train=train.rows(context, dtype),
        validation=validation.rows(context, dtype),
        classes=splitter.size if splitter else 256,
        preprocessing={"kind": "text", "encoding": encoding, **stored}
        | ({} if field == "text" else {"field": field}),
    )


def tokens(
    *,
    path: Paths,
    classes: int | None = None,
    context: int = 128,
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None,
    validation_fraction: float = 0.05,
    validation_path: Paths | None = None,
) -> Dataset:
    """Cuts files of token numbers into rows, and labels each token with the one that follows it.

    The files are joined as they are and read row by row, so they may exceed the memory. The token
    -100 is left out as a label, and is 0 as an input.

    Args:
        path: A file, a folder, a pattern such as `"shards/*.bin"`, or a list of them. Each is a
            `.npy` file with one vector of integers, or raw little-endian integers.
        classes: The size of the vocabulary. By default, the largest token plus one.
        context: The number of tokens in a row.
        dtype: The integers' type, which a raw file needs.
        validation_fraction: The share of the tokens, at their end, that is held out; at least one
            row.
        validation_path: Files to hold out instead.
    """
    check_choice("dtype", dtype, "uint8", "uint16", "uint32", "int32", "int64", None)
    if classes is not None and not 1 < classes <= _MAX_VOCABULARY:
        raise UsageError(f"classes is {classes}, but must be from 2 to {_MAX_VOCABULARY:,}.")
    train, validation = _split(
        lambda files: corpora.read_tokens(files, dtype, classes or _MAX_VOCABULARY),
        find_shards(path, validation_path),
        context,
        validation_fraction,
        unit="tokens",
    )
    return Dataset(
        train=train.rows(context, np.int32),
        validation=validation.rows(context, np.int32),
        classes=classes or max(train.corpus.largest, validation.corpus.largest, 1) + 1,
        preprocessing={"kind": "tokens", "dtype": dtype},
    )


def check_context(context: int) -> None:
    if not 1 <= context <= 1 << 24:
        raise UsageError(f"context is {context}, but must be 1 or more, and at most {1 << 24:,}.")


def loaded_if_small(rows: Rows) -> Array:
    return np.asarray(rows) if math.prod(rows.shape) <= _LOADED_TOKENS else rows


class _Part(NamedTuple):
    """The tokens of a split."""

    corpus: Corpus
    start: int
    end: int

    def rows(self, context: int, dtype: type) -> dict[str, Array]:
        def column(labels: bool) -> Array:
            def read(rows: np.ndarray) -> np.ndarray:
                starts = self.start + labels + rows * context
                return _windows(self.corpus, starts, context, dtype, labels=labels)

            summary = Summary(
                self.corpus.largest, labels and self.corpus.leaves_out, self.corpus.digest
            )
            return loaded_if_small(
                Rows(read, range((self.end - self.start - 1) // context), summary)
            )

        return {"inputs": column(False), "labels": column(True)}


def _windows(
    corpus: Corpus, starts: np.ndarray, context: int, dtype: Any, *, labels: bool = False
) -> np.ndarray:
    rows = np.empty((len(starts), context), dtype)
    if len(starts) and (np.diff(starts) == context).all():
        corpus.stream.read(int(starts[0]), rows.reshape(-1))
    else:
        for row, start in zip(rows, starts.tolist(), strict=True):
            corpus.stream.read(start, row)
    return np.where(rows == LEFT_OUT, 0, rows) if corpus.leaves_out and not labels else rows


def _split(
    read: Callable[[Sequence[Path]], Corpus],
    shards: list[list[Path]],
    context: int,
    fraction: float,
    *,
    unit: str,
) -> list[_Part]:
    check_context(context)
    check_fraction(fraction)
    parts = [_Part(corpus, 0, len(corpus.stream)) for corpus in map(read, shards)]
    if len(parts) == 2:
        for files, part in zip(shards, parts, strict=True):
            if part.end <= context:
                raise UsageError(
                    f"{name_of(files)} has {part.end:,} {unit}, too few for a row of {context} + "
                    "1; use a longer text, or lower context."
                )
        return parts
    (whole,) = parts
    boundary = whole.end - max(int(whole.end * fraction), context + 1)
    if boundary <= context:
        raise UsageError(
            f"{name_of(shards[0])} has {whole.end:,} {unit}, too few for a row of {context} + 1 to "
            "train on and another to hold out; use a longer text, or lower context or "
            "validation_fraction."
        )
    return [whole._replace(end=boundary), whole._replace(start=boundary)]


def text_inputs(path: Path, description: Mapping[str, Any]) -> Array:
    """Rows that cover all of a file. The last ends with it, and so may overlap another."""
    stored, (context,) = description["preprocessing"], description["input_shape"]
    classes, dtype, files = description["classes"], description["input_dtype"], list_files(path)
    arrays = stored.get("encoding") != "bytes" and corpora.is_array(files[0])
    if arrays and len(files) == 1 and (values := corpora.token_array(files[0], 2)).ndim == 2:
        if values.shape[1] != context:
            raise _too_short(path, f"rows of {values.shape[1]:,}", context)
        corpora.check_tokens(values, classes, path)
        return select(lambda rows: values[rows].clip(0).astype(dtype), len(values))
    if stored["kind"] == "tokens" or arrays:
        corpus = corpora.read_tokens(files, stored.get("dtype"), classes)
    elif stored["kind"] == "chat" and is_json(files[0]):
        raise UsageError(
            f"{path} is JSON, but this gives the next token at each place of a plain text. To have "
            "the model answer, use fnpar generate."
        )
    else:
        options = stored_tokenizer(description), stored.get("encoding"), stored.get("field", "text")
        corpus = corpora.read_text(files, TextOptions(*options, training=False))
    if (length := len(corpus.stream)) < context:
        raise _too_short(path, f"{length:,}", context)
    return select(
        lambda rows: _windows(corpus, np.minimum(rows * context, length - context), context, dtype),
        -(-length // context),
    )


def _too_short(path: Path, size: str, context: int) -> UsageError:
    return UsageError(f"{path} has {size} tokens, but the model reads {context:,} at a time.")
