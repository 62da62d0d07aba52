"""From raw tables to a `Config`, with messages that name the key and the nearest valid choice."""

from __future__ import annotations

import typing
from typing import Any

import pydantic

from fnpar import _formats
from fnpar._errors import UsageError
from fnpar.experiments.config.sections import Config, Contender, Section, Table
from fnpar.experiments.wording import nearest, show, unknown


def parse_config(tables: Table) -> Config:
    if isinstance(version := tables.get("format"), int):
        _formats.require_known("The config", version, _formats.RUN)
    config = validate(Config, tables)
    run, sweep = config.run, config.compare
    if sweep.strategies:
        sweep.strategies = [
            entry if isinstance(entry, str) else validate(Contender, entry, "compare.strategies")
            for entry in sweep.strategies
        ]
    if (run.steps is None) == (run.epochs is None):
        raise UsageError("Give the run's length as either run.epochs or run.steps, and not both.")
    if (batch_size := config.data.batch_size_per_replica) % run.microbatches:
        raise UsageError(
            f"data.batch_size_per_replica ({batch_size}) does not split into run.microbatches "
            f"({run.microbatches}); use a batch size of "
            f"{batch_size + -batch_size % run.microbatches}, or a count that divides it."
        )
    return config


_S = typing.TypeVar("_S", bound=Section)


def validate(section: type[_S], table: Any, *path: str) -> _S:
    """`table`, which stands at `path` in the config, as a `section`."""
    try:
        return section.model_validate(table)
    except pydantic.ValidationError as failure:
        # A misspelt key is also a missing one; the misspelling is the better thing to report.
        errors = sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    owner: type[Section] = section
    name, *rest = map(str, errors[0]["loc"] or ("",))
    while rest and (inner := _section_of(owner, name)):
        owner, path, (name, *rest) = inner, (*path, name), rest
    key = ".".join(filter(None, (*path, name)))
    # Of a union's alternatives, the last has the widest type, but for a table.
    alike = [e for e in errors if e["loc"][:2] == errors[0]["loc"][:2]]
    error = ([e for e in alike if e["type"] != "dict_type"] or alike)[-1]
    problem = _explain(error, owner, key, name)
    others = [e["loc"] for e in errors if e["type"] == "missing" and e is not error]
    if error["type"] == "missing" and others and section is Config:
        names = (".".join(map(str, x)) if len(x) > 1 else f"[{x[0]}]" for x in others)
        raise UsageError(f"{problem} It also lacks {', '.join(names)}.")
    raise problem


def misplaced(key: str) -> UsageError | None:
    """The error for a key that is right but for its section, if it is one."""
    name = key.rpartition(".")[2]
    for section in (
        "run",
        "schedule",
        "data",
        "optimizer",
        "mesh",
        "precision",
        "early_stopping",
        "batch_growth",
    ):
        inner = _section_of(Config, section)
        if inner and name in inner.model_fields and name not in ("name", "model"):
            return UsageError(f"There is no key {key}; did you mean {section}.{name}?")
    return None


def _section_of(owner: type[Section], name: str) -> type[Section] | None:
    kind = owner.model_fields[name].annotation if name in owner.model_fields else None
    kinds = [kind, *typing.get_args(kind)]
    return next((k for k in kinds if isinstance(k, type) and issubclass(k, Section)), None)


def _explain(error: Any, owner: type[Section], key: str, name: str) -> UsageError:
    kind, value = error["type"], error["input"]
    if kind == "extra_forbidden":
        what = f"section [{key}]" if isinstance(value, dict) else f"key {key}"
        return misplaced(key) or unknown(f"There is no {what}", name, owner.model_fields)
    if kind == "missing":
        if _section_of(owner, name):
            return UsageError(f"The config needs the section [{key}].")
        typo = nearest(name, set(value) - set(owner.model_fields))
        hint = f"; is {key.removesuffix(name)}{typo} meant to be that?" if typo else "."
        return UsageError(f"The config needs {key}{hint}")
    if kind == "model_type":
        return UsageError(
            f"{key} is {show(value)}, but must be a table: [{key}] and then its keys."
        )
    if kind == "literal_error":
        choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return unknown(f"{key} cannot be {show(value)}", str(value), choices)
    wanted = error["msg"].removeprefix("Input should be ").replace("a valid integer", "an integer")
    return UsageError(f"{key} is {show(value)}, but must be {wanted.replace('valid ', '')}.")
