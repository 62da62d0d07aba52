"""From a model's outputs to probabilities or values, and those as CSV or NPY."""

from __future__ import annotations

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from fnpar._errors import UsageError
from fnpar.data import is_language

_CLASS_COLUMNS = 100  # With more classes than this, only the likeliest get columns.
_LIKELIEST = 5
_OF_TEXT = ["predictions", "probabilities", "text"]
_COLUMN = re.compile(r"(prediction|probabilit(y|ie))(s|_\d)?|p(rediction)?\(.*\)", re.S)
# The format lets a header be padded to any multiple of 64 bytes. NumPy takes the least, so this
# length tells our arrays from a user's own.
_NPY_PADDED = 1216 - 10
_NPY_OPENING = np.lib.format.magic(1, 0) + _NPY_PADDED.to_bytes(2, "little")


def are_predictions(opening: bytes) -> bool:
    """Whether a file that begins so holds predictions, with no column of anyone else's."""
    if not opening.startswith((b"prediction", b'"prediction(')):
        return opening.startswith(_NPY_OPENING)
    header = next(csv.reader(io.StringIO(opening.decode(errors="replace"), newline="")))
    return all(map(_COLUMN.fullmatch, header)) or header == _OF_TEXT


class Predictions:
    """What the outputs of a model mean, by the description of its training data.

    Attributes:
        shape: That of one example's probabilities or values.
        not_finite: How many of the examples so far had a result that is not finite.
    """

    def __init__(
        self,
        description: Mapping[str, Any],
        output_shape: tuple[int, ...],
        decode: Callable[[list[int]], str] | None = None,
    ) -> None:
        """`decode` makes text of tokens, if the model is one of text."""
        self._decode = decode
        self._classes, self._positions = description["classes"], tuple(description["label_shape"])
        self._preprocessing = description.get("preprocessing") or {}
        if is_language(description) and output_shape:
            self._classes = max(self._classes, output_shape[-1])  # A padded vocabulary.
        self._names = description.get("class_names") or range(self._classes or 0)
        self.shape = (*self._positions, self._classes) if self._classes else self._positions
        self.dtype = np.dtype(np.float32 if self._classes else np.float64)
        self.not_finite = 0
        if output_shape not in (self.shape, (*self.shape, 1)):
            raise UsageError(
                f"The model gives outputs of shape {output_shape} for an example, but the labels "
                f"of its data call for {self.shape}; export it with its own training data."
            )

    def of(self, outputs: np.ndarray) -> np.ndarray:
        """A batch's probabilities, or its values in the labels' own units."""
        values = outputs.astype(np.float64).reshape(len(outputs), *self.shape)
        with np.errstate(invalid="ignore", over="ignore"):
            if self._classes:
                values = np.exp(values - values.max(-1, keepdims=True))
                values /= values.sum(-1, keepdims=True)
            elif target := self._ours("target"):
                columns = values.reshape(-1, len(target["mean"]))
                values = (columns * target["scale"] + target["mean"]).reshape(values.shape)
        self.not_finite += int((~np.isfinite(values)).reshape(len(values), -1).any(1).sum())
        return values

    def write_npy(self, file: BinaryIO, batches: Iterable[np.ndarray], count: int) -> None:
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": (count, *self.shape)}
        file.write(_NPY_OPENING + f"{header!r:<{_NPY_PADDED - 1}}\n".encode())
        for outputs in batches:
            file.write(self.of(outputs).astype(self.dtype).tobytes())

    def csv(self, batches: Iterable[np.ndarray]) -> Iterator[str]:
        """The text in pieces. The header waits for the first batch, which may yet fail."""
        header = [self._header()]
        for outputs in batches:
            rows = [*header, *self._rows(self.of(outputs))]
            yield "".join(",".join(map(_quoted, row)) + "\n" for row in rows)
            header = []

    def _ours(self, key: str) -> Any:
        """An entry of the preprocessing, unless that is a user's own, with other meanings."""
        known = self._preprocessing.get("kind") in ("table", "array")
        return self._preprocessing.get(key) if known else None

    def _header(self) -> list[str]:
        if not self._classes:
            count, labels = math.prod(self.shape), self._ours("labels") or ()
            if count == 1:
                return ["prediction"]
            return [f"prediction({x})" for x in (labels if len(labels) == count else range(count))]
        if self._positions:
            return _OF_TEXT[: 3 if self._decode else 2]
        if self._classes <= _CLASS_COLUMNS:
            return ["prediction", *(f"p({name})" for name in self._names)]
        suffixes = ["", *(f"_{rank}" for rank in range(2, _LIKELIEST + 1))]
        return [f"{word}{suffix}" for suffix in suffixes for word in ("prediction", "probability")]

    def _rows(self, values: np.ndarray) -> Iterator[list[str]]:
        for row in values:
            if not self._classes:
                yield [f"{value:.12g}" for value in row.ravel().tolist()]
            elif self._positions:
                yield self._by_position(row)
            elif self._classes <= _CLASS_COLUMNS:
                yield [self._label(row, row.argmax()), *(f"{p:.7g}" for p in row.tolist())]
            else:
                ranked = np.argsort(-row, kind="stable")[:_LIKELIEST]
                yield [cell for i in ranked for cell in (self._label(row, i), f"{row[i]:.7g}")]

    def _label(self, probabilities: np.ndarray, index: Any) -> str:
        return "" if math.isnan(probabilities[index]) else str(self._names[index])

    def _by_position(self, row: np.ndarray) -> list[str]:
        """Two JSON lists: each position's likeliest class, and how likely it is.

        Tokens are also given as a JSON string, which no spreadsheet takes for a formula.
        """
        best, chances = row.argmax(-1).ravel().tolist(), row.max(-1).ravel().tolist()
        pairs = [
            (None, None) if math.isnan(p) else (self._names[i], float(f"{p:.7g}"))
            for i, p in zip(best, chances, strict=True)
        ]
        columns: list[Any] = list(zip(*pairs, strict=True))
        if self._decode:
            columns.append(self._decode([token for token in columns[0] if token is not None]))
        return [json.dumps(column, ensure_ascii=False) for column in columns]


def _quoted(cell: str) -> str:
    """As RFC 4180 has it. Before Python 3.13, `csv` may leave a carriage return unquoted."""
    bare = not ("," in cell or '"' in cell or "\n" in cell or "\r" in cell)
    return cell if bare else '"' + cell.replace('"', '""') + '"'
