"""Text and token files as language-modelling tasks."""

from __future__ import annotations

import codecs
import gzip
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._arrays import is_npy, is_npz, read_array
from fnpar.data._dataset import Dataset
from fnpar.data._files import CHUNK_BYTES, PathLike, decode, mapped, opened, read_bytes
from fnpar.data._json_lines import is_json
from fnpar.data._labels import LEFT_OUT, check_choice
from fnpar.data._rows import Array, first_where, select
from fnpar.data._splits import check_fraction
from fnpar.data._text.tokenizers import Tokenizer, find_tokenizer

_MAX_VOCABULARY = 1 << 24


def text(
    *,
    path: PathLike | None = None,
    context: int = 128,
    tokenizer: PathLike | None = None,
    encoding: str | None = None,
    validation_fraction: float = 0.05,
    validation_path: PathLike | None = None,
) -> Dataset:
    """Cuts a text into rows of tokens, and labels each token with the one that follows it.

    Without a tokenizer the tokens are the text's bytes in UTF-8, in 256 classes. A UTF-8 file with
    Unix line endings is then memory-mapped, and may exceed the memory. Rows do not overlap, and no
    token is in both splits.

    Args:
        path: The file. The default is the topics of Python's own `help()`, which come with Python.
        context: The number of tokens in a row.
        tokenizer: A `tokenizer.json`, its folder, or the name of a model on Hugging Face. The
            classes are then its vocabulary. It needs the extra `pretrained`.
        encoding: The encoding of a file that has no byte-order mark, such as `"cp1250"`. By default
            such a file is read as UTF-8, or else as Windows-1252. `"bytes"` takes
            any file as it is.
        validation_fraction: The share of the file, at its end, that is held out; at least one row.
        validation_path: A file to hold out instead.
    """
    if tokenizer is not None and encoding == "bytes":
        raise UsageError('A tokenizer needs text, but encoding is "bytes"; remove one of them.')
    if path is None:
        path = Path(sysconfig.get_path("stdlib"), "pydoc_data", "topics.py")
    definition = None if tokenizer is None else find_tokenizer(tokenizer)
    splitter = None if definition is None else Tokenizer(definition, tokenizer)
    train, validation = _split(
        lambda path: read_text(path, splitter, encoding),
        (path, validation_path),
        context,
        validation_fraction,
        unit="tokens" if splitter else "bytes",
    )
    return Dataset(
        train=_rows(train, context),
        validation=_rows(validation, context),
        classes=splitter.size if splitter else 256,
        preprocessing={"kind": "text", "encoding": encoding, "tokenizer": definition},
    )


def tokens(
    *,
    path: PathLike,
    classes: int | None = None,
    context: int = 128,
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None,
    validation_fraction: float = 0.05,
    validation_path: PathLike | None = None,
) -> Dataset:
    """Cuts a file of token numbers into rows, and labels each token with the one that follows it.

    The file is memory-mapped, and may exceed the memory.

    Args:
        path: A `.npy` file with one vector of integers, or raw little-endian integers.
        classes: The size of the vocabulary. By default, the largest token plus one.
        context: The number of tokens in a row.
        dtype: The integers' type, which a raw file needs.
        validation_fraction: The share of the file, at its end, that is held out; at least one row.
        validation_path: A file to hold out instead.
    """
    check_choice("dtype", dtype, "uint8", "uint16", "uint32", "int32", "int64", None)
    if classes is not None and not 1 < classes <= _MAX_VOCABULARY:
        raise UsageError(f"classes is {classes}, but must be from 2 to {_MAX_VOCABULARY:,}.")
    train, validation = _split(
        lambda path: read_tokens(path, dtype, classes or _MAX_VOCABULARY),
        (path, validation_path),
        context,
        validation_fraction,
        unit="tokens",
    )
    return Dataset(
        train=_rows(train, context, np.int32),
        validation=_rows(validation, context, np.int32),
        classes=classes or int(max(train.max(), validation.max(), 1)) + 1,
        preprocessing={"kind": "tokens", "dtype": dtype},
    )


def read_text(
    path: Path, tokenizer: Tokenizer | None, encoding: str | None, *, training: bool = True
) -> np.ndarray:
    if encoding != "bytes" and is_json(path):
        raise UsageError(f"{path} is JSON, and not plain text; write its texts into a file.")
    utf8 = not training or encoding in (None, "utf-8")
    if encoding == "bytes" or (tokenizer is None and utf8 and _is_clean(path)):
        return mapped(path)
    remedy = "tokenize it beforehand" if tokenizer else 'set encoding to "bytes" to map it as it is'
    content = decode(
        read_bytes(path, remedy=remedy if training else "split it"),
        path,
        encoding=encoding,
        training=training,
        hint="" if tokenizer else ' ("bytes" takes the file as it is)',
    )
    if tokenizer:
        return tokenizer.encode(content, path)
    return np.frombuffer(content.encode("utf-8", "replace"), np.uint8)


def read_tokens(path: Path, dtype: str | None, classes: int, *, dimensions: int = 1) -> np.ndarray:
    if is_npy(path) or (path.suffix.lower() == ".npz" and is_npz(path)):
        values = read_array(path, remedy="save the tokens alone, with numpy.save")
        if values.dtype.kind not in "iu" or not 1 <= values.ndim <= dimensions:
            raise UsageError(
                f"{path} holds {values.dtype} values of shape {values.shape}, but should hold one "
                "vector of integers; save `tokens.ravel()`."
            )
    elif is_json(path):
        raise UsageError(f"{path} is JSON, and not token numbers; read it as text, or as chat.")
    elif dtype is None:
        raise UsageError(
            f"{path} is not a .npy file, and so does not say how wide its integers are; use a .npy "
            'file, or set dtype for training, such as "uint16".'
        )
    else:
        content = mapped(path)
        if len(content) % np.dtype(dtype).itemsize:
            raise UsageError(
                f"{path} has {len(content):,} bytes, which is not a whole number of {dtype} "
                "values; check dtype, or fetch the file again."
            )
        values = content.view(np.dtype(dtype).newbyteorder("<"))
    if bad := first_where(values, lambda x: ((x < 0) & (x != LEFT_OUT)) | (x >= classes)):
        raise UsageError(
            f"{'Token' if values.ndim == 1 else 'A token in row'} {bad[0]:,} of {path} is "
            f"{bad[1]}, but must be from 0 to {classes - 1:,}; check classes and dtype."
        )
    return values


def _split(
    read: Callable[[Path], np.ndarray],
    paths: tuple[PathLike, PathLike | None],
    context: int,
    fraction: float,
    *,
    unit: str,
) -> tuple[np.ndarray, np.ndarray]:
    if context < 1:
        raise UsageError(f"context is {context}, but must be 1 or more.")
    check_fraction(fraction)
    contents = [read(Path(path).expanduser()) for path in paths if path is not None]
    if len(contents) == 2:
        for path, content in zip(paths, contents, strict=True):
            if len(content) <= context:
                raise UsageError(
                    f"{path} has {len(content):,} {unit}, too few for a row of {context} + 1; use "
                    "a longer text, or lower context."
                )
        return contents[0], contents[1]
    (content,) = contents
    boundary = len(content) - max(int(len(content) * fraction), context + 1)
    if boundary <= context:
        raise UsageError(
            f"{paths[0]} has {len(content):,} {unit}, too few for a row of {context} + 1 to train "
            "on and another to hold out; use a longer text, or lower context or "
            "validation_fraction."
        )
    return content[:boundary], content[boundary:]


def _is_clean(path: Path) -> bool:
    """Whether decoding the file and encoding it in UTF-8 would change nothing."""
    with opened(path) as file:
        if isinstance(file, gzip.GzipFile) or file.read(3) == codecs.BOM_UTF8:
            return False
        file.seek(0)
        pieces = codecs.iterdecode(iter(lambda: file.read(CHUNK_BYTES), b""), "utf-8")
        try:
            return not any("\0" in piece or "\r" in piece for piece in pieces)
        except UnicodeDecodeError:
            return False


def _rows(content: np.ndarray, context: int, dtype: type | None = None) -> dict[str, Array]:
    end = (len(content) - 1) // context * context

    def rows(flat: np.ndarray, least: int) -> Array:
        view = flat.reshape(-1, context)
        return select(lambda i: view[i].astype(dtype).clip(least), len(view)) if dtype else view

    return {"inputs": rows(content[:end], 0), "labels": rows(content[1 : end + 1], LEFT_OUT)}


def text_inputs(path: Path, description: Mapping[str, Any]) -> Array:
    """Rows that cover all of a file. The last ends with it, and so may overlap another."""
    stored, (context,) = description["preprocessing"], description["input_shape"]
    if stored["kind"] == "tokens" or (stored["encoding"] != "bytes" and is_npy(path)):
        values = read_tokens(path, stored.get("dtype"), description["classes"], dimensions=2)
    else:
        tokenizer = stored["tokenizer"] and Tokenizer(stored["tokenizer"], "The stored tokenizer")
        values = read_text(path, tokenizer, stored["encoding"], training=False)
    if values.ndim == 2 and values.shape[1] == context:
        return select(lambda rows: values[rows].astype(description["input_dtype"]), len(values))
    if values.ndim == 2 or len(values) < context:
        size = f"rows of {values.shape[1]:,}" if values.ndim == 2 else f"{len(values):,}"
        raise UsageError(f"{path} has {size} tokens, but the model reads {context:,} at a time.")

    def read(rows: np.ndarray) -> np.ndarray:
        starts = np.minimum(rows * context, len(values) - context)
        return values[starts[:, None] + np.arange(context)].astype(description["input_dtype"])

    return select(read, -(-len(values) // context))
