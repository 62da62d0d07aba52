"""Conversations as examples to fine-tune on."""

from __future__ import annotations

import array
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._dataset import Dataset
from fnpar.data._decoding import text_parts
from fnpar.data._files import PathLike
from fnpar.data._json_lines import read_records
from fnpar.data._labels import LEFT_OUT
from fnpar.data._rows import Array, Rows, Summary
from fnpar.data._splits import check_fraction, split
from fnpar.data._text.cache import Advance, digest_of, prepared
from fnpar.data._text.conversations import encode_example
from fnpar.data._text.examples import check_context, loaded_if_small
from fnpar.data._text.shards import Paths, find_shards, name_of
from fnpar.data._text.streams import Stream, Stretch
from fnpar.data._text.tokenizer_files import find_tokenizer, read_small
from fnpar.data._text.tokenizers import Tokenizer

_log = logging.getLogger("fnpar.data")


def chat(
    *,
    path: Paths,
    tokenizer: PathLike,
    context: int = 512,
    template: PathLike | None = None,
    end_token: str | None = None,
    validation_fraction: float = 0.05,
    split_seed: int = 0,
    validation_path: Paths | None = None,
) -> Dataset:
    """Reads JSON Lines with a conversation on each line, of which only the answers count.

    A line has `messages`, each with a `role` and a `content`, and perhaps `tools`. They go through
    the tokenizer's chat template, and those of the role `assistant` are the answers, unless they
    have `"weight": 0`. Or a line has a `prompt` and a `completion`, which are joined as they are;
    if both are lists of messages, the answers are those of the completion.

    Each answer ends with the end token, or with the token that the template puts there. An example
    is one row, padded at its end. Each input is labelled with the next token if that belongs to an
    answer, and otherwise with -100.

    Args:
        path: A file, a folder, a pattern such as `"sft/*.jsonl"`, or a list of them.
        tokenizer: A `tokenizer.json`, its folder, or the name of a model on Hugging Face. It needs
            the extra `pretrained`.
        context: The number of tokens in a row. A longer example is cut at its end, and is left out
            if no answer remains. A warning says how many were.
        template: A file with a chat template in Jinja, to use instead of the tokenizer's.
        end_token: The token that ends an answer, instead of the tokenizer's.
        validation_fraction: The share of the examples that is held out, without `validation_path`.
        split_seed: Chooses those examples, in the same way on every machine.
        validation_path: Files with the examples to hold out.
    """
    check_context(context)
    check_fraction(validation_fraction)
    shards = find_shards(path, validation_path)
    definition, settings = find_tokenizer(tokenizer)
    if template is not None:
        settings["chat_template"] = read_small(Path(template).expanduser())
    if end_token is not None:
        settings["eos_token"] = end_token
    splitter = Tokenizer(definition, settings, tokenizer)
    if splitter.end is None:
        problem = f"no token {end_token!r}" if end_token else "no end token"
        raise UsageError(
            f"{tokenizer} has {problem}; set end_token to the token that ends answers."
        )
    parts = [_Examples(files, splitter, context) for files in shards]
    if validation_path is None:
        rows = split(parts[0].count, validation_fraction, split_seed, name_of(shards[0]))
    else:
        rows = np.arange(parts[0].count), np.arange(parts[1].count)
    return Dataset(
        train=parts[0].split(rows[0]),
        validation=parts[-1].split(rows[1]),
        classes=splitter.size,
        preprocessing={"kind": "chat", **splitter.stored},
    )


class _Examples:
    """Examples of any length, on disk. A token is stored doubled, plus one if it counts."""

    def __init__(self, files: Sequence[Path], tokenizer: Tokenizer, context: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        settings = ["chat", tokenizer.stored, context]
        with prepared(files, settings, self._build, tokenizing=True) as entries:
            sizes = [(x.made, x.facts["tokens"], x.facts["kept"]) for x in entries]
            self._tokens = Stream([Stretch(made, 0, count, "<u4") for made, count, _ in sizes])
            lengths = Stream([Stretch(made, 4 * count, kept, "<u4") for made, count, kept in sizes])
            self.count = len(lengths)
            self._starts = np.cumulative_sum(
                lengths.read(0, np.empty(self.count, np.int64)), include_initial=True
            )
        self._digest = digest_of([entry.digests[1] for entry in entries])
        cut, lost = (sum(x.facts[key] for x in entries) for key in ("cut", "lost"))
        if not self.count + lost:
            raise UsageError(f"{name_of(files)} is empty, but should have an example on each line.")
        if cut:
            entry = next(x for x in entries if x.facts["cut"])
            index, line = entry.facts["first"]
            message = (
                f"{cut:,} of {self.count + lost:,} examples are longer than {context:,} tokens, "
                f"and were cut; the first is {entry.files[index]}, line {line}."
                + f" {lost:,} of them have no answer left, and are left out." * bool(lost)
                + " Raise context to keep them whole."
            )
            if not self.count:
                raise UsageError(message)
            _log.warning(message)

    def split(self, rows: np.ndarray) -> dict[str, Array]:
        largest = self._tokenizer.size - 1
        return {
            name: loaded_if_small(
                Rows(
                    functools.partial(self._read, labels),
                    rows,
                    Summary(largest, labels, self._digest),
                )
            )
            for name, labels in (("inputs", False), ("labels", True))
        }

    def _read(self, labels: bool, rows: np.ndarray) -> np.ndarray:
        stored = np.full((len(rows), self._context + 1), 2 * (self._tokenizer.end or 0), np.int32)
        for out, start, end in zip(stored, self._starts[rows], self._starts[rows + 1], strict=True):
            self._tokens.read(int(start), out[: end - start])
        return np.where(stored & 1, stored >> 1, LEFT_OUT)[:, 1:] if labels else stored[:, :-1] >> 1

    def _build(self, files: Sequence[Path], out: BinaryIO, advance: Advance) -> Any:
        """Writes all tokens, and then the examples' lengths."""
        facts: dict[str, Any] = {"cut": 0, "lost": 0}
        lengths = array.array("I")
        for index, path in enumerate(files):
            for line, record in read_records(text_parts(path, advance), path):
                try:
                    tokens, counts, cut = encode_example(record, self._tokenizer, self._context + 1)
                    if not (cut or counts[1:].any()):
                        raise UsageError("the prompt and its answer are empty.")
                except UsageError as error:
                    raise UsageError(f"{path}, line {line}: {error}") from None
                if cut:
                    facts["cut"] += 1
                    facts.setdefault("first", [index, line])
                if counts[1:].any():
                    out.write((2 * tokens + counts).astype("<u4").tobytes())
                    lengths.append(len(tokens))
                else:
                    facts["lost"] += 1
        out.write(np.asarray(lengths, "<u4").tobytes())
        return facts | {"tokens": sum(lengths), "kept": len(lengths)}
