"""Checking a config's value against the annotation of the argument that it is for."""

from __future__ import annotations

import inspect
import math
import os
import types
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import pydantic

from fnpar._errors import UsageError
from fnpar.experiments.wording import show, unknown

UNIONS = (Union, types.UnionType)

_GIVEN_AS: dict[Any, Any] = {
    **{kind: kind for kind in (Any, ..., bool, int, str, dict, date, datetime)},
    float: Annotated[float, pydantic.Field(ge=-math.inf)],  # Which NaN is not.
    os.PathLike: str,
    Mapping: dict,
}
_NAMES = {
    "boolean": "true or false",
    "integer": "an integer",
    "number": "a number",
    "string": "a string",
    "object": "a table",
    "date": "a date",
    "date-time": "a date with a time",
}


def check(key: str, value: Any, parameter: inspect.Parameter) -> None:
    """Raises unless `value`, with tuples for its lists, is of the parameter's type."""
    annotation, default = parameter.annotation, parameter.default
    if annotation in (Any, parameter.empty) and isinstance(default, int | float | str):
        # The default shows the type, though an integer there may stand for any number.
        annotation = float if type(default) is int else type(default)
    adapter = pydantic.TypeAdapter(Any if annotation is parameter.empty else _givable(annotation))
    if _accepts(adapter, frozen(value)):
        return
    schema = adapter.json_schema()
    if isinstance(value, str) and (choices := _choices(schema)):
        raise unknown(f"{key} cannot be {show(value)}", value, map(str, choices))
    if not (wanted := _describe(schema)):
        raise UsageError(f"{key} takes a Python object, which a config cannot give; leave it out.")
    hint = ""
    if _accepts(adapter, frozen([value])):
        hint = f" Did you mean {show([value])}?"
        if isinstance(value, str) and value.startswith("["):  # A shell has taken the quotes.
            hint = f' In a shell, write --set \'{key}=["a", "b"]\'.'
    raise UsageError(f"{key} is {show(value)}, but must be {wanted}.{hint}")


def frozen(value: Any) -> Any:
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def _givable(annotation: Any) -> Any:
    """The part of a type that a config can give. For none it is None, which TOML lacks."""
    origin, items = get_origin(annotation) or annotation, get_args(annotation)
    if origin in UNIONS:
        # JAX's ArrayLike admits every scalar, but `momentum = true` is a mistake all the same.
        options = [x for x in items if complex not in items or x not in (bool, int)]
        return Union[tuple(map(_givable, options))]  # noqa: UP007
    if origin in (tuple, list, Sequence, Iterable):
        items = items if origin is tuple and items else (*(items or [Any]), ...)
        return types.GenericAlias(tuple, tuple(map(_givable, items)))
    if origin is Literal:  # pydantic goes by equality, under which 8.0 is 8 and true is 1.
        typed = [(type(item), item) for item in items]
        exact = pydantic.BeforeValidator(lambda x: x if (type(x), x) in typed else object())
        return Annotated[annotation, exact]
    return _GIVEN_AS.get(origin)


def _accepts(adapter: pydantic.TypeAdapter, value: Any) -> bool:
    try:
        adapter.validate_python(value, strict=True)
    except pydantic.ValidationError:
        return False
    return True


def _choices(schema: dict[str, Any]) -> list[Any]:
    own = [schema["const"]] if "const" in schema else schema.get("enum", [])
    return own + [x for option in schema.get("anyOf", ()) for x in _choices(option)]


def _describe(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(dict.fromkeys(filter(None, map(_describe, schema["anyOf"]))))
    kind = schema.get("format", schema.get("type", ""))
    if kind == "array":
        each = _describe(schema.get("prefixItems", [schema.get("items", {})])[0])
        count = f" of {schema['maxItems']}" if "maxItems" in schema else ""
        return f"a list{count}, each item {each}" if each else f"a list{count}"
    return " or ".join(map(show, _choices(schema))) or _NAMES.get(kind, "")
