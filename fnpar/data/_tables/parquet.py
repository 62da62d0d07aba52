"""Parquet files."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet, types

from fnpar._errors import UsageError
from fnpar.data._files import check_unpacked
from fnpar.data._tables.columns import MAX_COLUMNS, Columns, fold_name, tidy

_MAX_CELLS = 1 << 29
_STRINGS = (pa.string(), pa.large_string())


def read_parquet(path: Path, ids: Collection[str]) -> Columns:
    """The file's flat columns. A nested one is never decoded, and is an error only if used.

    The columns whose folded names are among `ids` may hold lists.
    """
    try:
        with path.open("rb") as stream:  # pyarrow could take a name for a URL.
            with parquet.ParquetFile(stream) as file:
                metadata, schema = file.metadata, file.schema_arrow
            _check_size(path, metadata)
            if len(set(schema.names)) < len(schema):
                raise UsageError(f"{path} has two columns of one name; rename one.")
            every = {
                x.name: (_read_ids_as if fold_name(x.name) in ids else _read_as)(x.type)
                for x in schema
            }
            kinds = {name: kind for name, kind in every.items() if kind is not None}
            # As a dictionary, a long string that is repeated in every row is held only once.
            texts = [field.name for field in schema if field.type in _STRINGS]
            with parquet.ParquetFile(
                stream, read_dictionary=texts, page_checksum_verification=True
            ) as file:
                table = file.read(list(kinds), use_threads=False)
        table.validate(full=True)
        if kinds and table.num_rows != metadata.num_rows:
            raise ValueError(f"it announces {metadata.num_rows:,} rows and has {table.num_rows:,}")
        kinds |= dict.fromkeys(texts, pa.dictionary(pa.int32(), pa.large_string()))
        cells = [
            table[x.name].cast(kinds[x.name]) if x.name in kinds else str(x.type)[:60]
            for x in schema
        ]
    except UsageError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise UsageError(
            f"{path} is a damaged Parquet file, or one beyond pyarrow ({cause}); write it again."
        ) from None
    if not metadata.num_rows:
        raise UsageError(f"{path} has no rows.")
    names = [tidy(name) for name in schema.names]
    return Columns(source=str(path), names=names, cells=cells, count=metadata.num_rows)


def _check_size(path: Path, metadata: parquet.FileMetaData) -> None:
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


def _read_as(kind: pa.DataType) -> pa.DataType | None:
    """The type of numbers or text that a column becomes; None if it cannot be read."""
    if types.is_dictionary(kind):
        values = _read_as(kind.value_type)
        return pa.dictionary(pa.int32(), values) if values == pa.large_string() else values
    if types.is_integer(kind):
        return kind
    if types.is_floating(kind) or types.is_decimal(kind):
        return pa.float64()
    textual = kind in (*_STRINGS, pa.string_view(), pa.bool_(), pa.null())
    return pa.large_string() if textual or types.is_temporal(kind) else None


def _read_ids_as(kind: pa.DataType) -> pa.DataType | None:
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        each = None if types.is_nested(kind.value_type) else _read_ids_as(kind.value_type)
        return None if each is None else pa.large_list(each)
    return pa.large_string() if types.is_decimal(kind) else _read_as(kind)  # With all its digits.
