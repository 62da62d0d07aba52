"""Parquet files, through pyarrow."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from fnpar._errors import UsageError
from fnpar._extras import require
from fnpar.data._files import check_unpacked
from fnpar.data._tables.columns import MAX_COLUMNS, Columns, tidy

_MAX_CELLS = 1 << 29


def read_parquet(path: Path) -> Columns:
    """The file's flat columns. A nested one is never decoded, and is an error only if used."""
    arrow = require("pyarrow", extra="tables", purpose="Reading Parquet")
    parquet = require("pyarrow.parquet", extra="tables", purpose="Reading Parquet")
    try:
        with path.open("rb") as stream:
            with parquet.ParquetFile(stream) as file:
                metadata, schema = file.metadata, file.schema_arrow
            _check_size(path, metadata)
            kinds = [_plain(arrow, field.type) for field in schema]
            usable = [field.name for field, kind in zip(schema, kinds, strict=True) if kind]
            texts = [
                field.name
                for field in schema
                if arrow.types.is_string(field.type) or arrow.types.is_large_string(field.type)
            ]
            if len(set(schema.names)) < len(schema):
                raise UsageError(f"{path} has two columns of one name; rename one.")
            # As a dictionary, a long string that is repeated in every row is held only once.
            with parquet.ParquetFile(
                stream, read_dictionary=texts, page_checksum_verification=True
            ) as file:
                table = file.read(usable, use_threads=False)
        if usable and table.num_rows != metadata.num_rows:
            raise ValueError(f"it announces {metadata.num_rows:,} rows and has {table.num_rows:,}")
        cells = [
            _cells(arrow, table[field.name], kind) if kind else str(field.type)[:60]
            for field, kind in zip(schema, kinds, strict=True)
        ]
    except UsageError:
        raise
    except (arrow.ArrowException, OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise UsageError(
            f"{path} is a damaged Parquet file, or one beyond pyarrow ({cause}); write it again."
        ) from None
    if not metadata.num_rows:
        raise UsageError(f"{path} has no rows.")
    names = [tidy(name) for name in schema.names]
    return Columns(source=str(path), names=names, cells=cells, count=metadata.num_rows)


def _check_size(path: Path, metadata: Any) -> None:
    rows, columns = metadata.num_rows, metadata.num_columns
    if columns > MAX_COLUMNS or rows * columns > _MAX_CELLS:
        raise UsageError(
            f"{path} announces {rows:,} rows of {columns:,} columns, but the limits are "
            f"{MAX_COLUMNS:,} columns and {_MAX_CELLS:,} cells."
        )
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    if sum(group.num_rows for group in groups) != rows:
        raise ValueError(f"it announces {rows:,} rows, which its row groups do not add up to")
    # Not by column: asking pyarrow for a damaged column's metadata aborts the process.
    unpacked = sum(group.total_byte_size for group in groups)
    check_unpacked(path, path.stat().st_size, max(unpacked, rows * columns))


def _plain(arrow: Any, kind: Any) -> str | None:
    """Whether a type is read as "number" or as "text"; None if it cannot be read."""
    types = arrow.types
    kind = kind.value_type if types.is_dictionary(kind) else kind
    if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind):
        return "number"
    textual = (types.is_string, types.is_large_string, types.is_string_view, types.is_boolean)
    return "text" if any(t(kind) for t in (*textual, types.is_temporal, types.is_null)) else None


def _cells(arrow: Any, column: Any, kind: str) -> np.ndarray:
    if kind == "number":
        if arrow.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if not arrow.types.is_integer(column.type):
            column = column.cast(arrow.float64())
        return np.ma.masked_array(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    parts = [np.zeros(0, object)]
    for chunk in column.chunks:
        if not arrow.types.is_dictionary(chunk.type):
            chunk = chunk.cast(arrow.large_string()).dictionary_encode()
        chunk.validate(full=True)
        words = [*map(tidy, chunk.dictionary.cast(arrow.large_string()).to_pylist()), ""]
        codes = chunk.indices.cast(arrow.int64()).fill_null(-1).to_numpy()
        parts.append(np.array(words, object)[codes])
    return np.concatenate(parts)
