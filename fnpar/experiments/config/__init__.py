"""Reading and checking a config. Nothing here imports JAX.

`sources` turns a file and overrides into tables, `sections` declares the keys, and `validation`
explains what is wrong with them. `factories` calls the function that a table names, once
`annotations` has checked the table's values against it.
"""

from fnpar.experiments.config.sections import (
    Compare,
    Component,
    Config,
    Contender,
    Data,
    Mesh,
    Optimizer,
    Schedule,
    Table,
    Tables,
    better,
)
from fnpar.experiments.config.sources import (
    find_config,
    load_config,
    parse_tables,
    read_tables,
    shipped_configs,
)
from fnpar.experiments.config.validation import parse_config, validate

__all__ = [
    "Compare",
    "Component",
    "Config",
    "Contender",
    "Data",
    "Mesh",
    "Optimizer",
    "Schedule",
    "Table",
    "Tables",
    "better",
    "factories",
    "find_config",
    "load_config",
    "parse_config",
    "parse_tables",
    "read_tables",
    "shipped_configs",
    "validate",
]
