"""Examples from CSV, JSON Lines and Parquet: first columns, then their meaning, then inputs."""

from fnpar.data._tables.examples import table
from fnpar.data._tables.features import table_inputs

__all__ = ["table", "table_inputs"]
