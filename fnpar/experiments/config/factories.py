"""Finding the factory that a table names, and checking the table against its signature.

Nothing here knows any factory, so a new one in a package's `__all__` is usable from a config as is.
"""

from __future__ import annotations

import collections.abc
import importlib
import inspect
import math
import os
import sys
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

from fnpar._errors import UsageError
from fnpar.experiments.config.sections import Table
from fnpar.experiments.config.validation import misplaced
from fnpar.experiments.wording import show, unknown

Factory = Callable[..., Any]

_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}
_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def exported(package: types.ModuleType) -> dict[str, Factory]:
    """The functions in a package's `__all__`."""
    members = {name: getattr(package, name) for name in package.__all__}
    return {name: member for name, member in members.items() if inspect.isfunction(member)}


def returning(kind: type | tuple[type, ...], functions: Mapping[str, Any]) -> dict[str, Factory]:
    """Those of `functions` that are declared to return a `kind`."""
    return {
        name: function
        for name, function in functions.items()
        if inspect.isfunction(function)
        and mentions(_resolve(function.__annotations__.get("return"), function), kind)
    }


def find(section: str, name: str, choices: Mapping[str, Factory]) -> Factory:
    """The factory called `name` among `choices`, or a user's own "package.module:function"."""
    if name in choices:
        return choices[name]
    module_name, colon, attribute = name.partition(":")
    if not colon or not all(part.isidentifier() for part in module_name.split(".")):
        raise unknown(f"{section}.name cannot be {show(name)}", name, choices)
    if os.getcwd() not in sys.path:  # As `python -m fnpar` has it, but the `fnpar` script has not.
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{section}.name is {show(name)}, but there is no module {error.name}; install it, or "
            "run from the folder that holds it."
        ) from None
    if not callable(getattr(module, attribute, None)):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise unknown(f"{module_name} has no function {show(attribute)}", attribute, public)
    return getattr(module, attribute)


def parameters(factory: Factory) -> dict[str, inspect.Parameter]:
    """The arguments that `factory` takes by keyword, with their annotations evaluated."""
    function = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
    return {
        name: parameter.replace(annotation=_resolve(parameter.annotation, function))
        for name, parameter in _signature(factory).items()
        if parameter.kind in _BY_KEYWORD
    }


def call(
    section: str,
    name: str,
    factory: Factory,
    arguments: Table,
    *,
    supplied: Mapping[str, Any] | None = None,
    own_keys: Collection[str] = (),
) -> Any:
    """Calls `factory` with a table's `arguments`, and whichever of `supplied` it takes.

    Args:
        section: Where the table stands in the config.
        name: The factory's name there.
        factory: What to call.
        arguments: The user's values, which are checked against the signature.
        supplied: Values that fnpar has built; they are not the user's to give.
        own_keys: The table's other keys, as candidates for a misspelt one.
    """
    known = parameters(factory)
    supplied = {key: value for key, value in (supplied or {}).items() if key in known}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in _signature(factory).values())
    settable = [key for key in known if key not in supplied]
    for key, value in arguments.items():
        if key in settable:
            _check_type(f"{section}.{key}", value, known[key])
        elif key in supplied or not takes_any:
            problem = f"There is no key {section}.{key} for {show(name)}"
            raise misplaced(f"{section}.{key}") or unknown(problem, key, [*settable, *own_keys])
    for key in settable:
        if key not in arguments and known[key].default is inspect.Parameter.empty:
            raise UsageError(f"The config needs {section}.{key} for {show(name)}.")
    try:
        return factory(**supplied, **{key: _frozen(value) for key, value in arguments.items()})
    except UsageError as error:
        raise UsageError(f"[{section}] {error}") from None


def mentions(annotation: Any, kind: type | tuple[type, ...]) -> bool:
    """Whether `annotation` is a `kind`, or a union with one."""
    options = [typing.get_origin(option) or option for option in _alternatives(annotation)]
    kinds = set(kind if isinstance(kind, tuple) else (kind,))
    return any(isinstance(option, type) and kinds & set(option.__mro__) for option in options)


def _signature(factory: Factory) -> Mapping[str, inspect.Parameter]:
    if isinstance(factory, type):  # A metaclass's `__call__`, such as NNX's, hides the arguments.
        return dict(list(inspect.signature(factory.__init__).parameters.items())[1:])  # type: ignore[misc]
    return inspect.signature(factory).parameters


def _resolve(annotation: Any, function: Any) -> Any:
    """An annotation that may be a string, as a type; `Any` if it names what was never imported."""
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    if not isinstance(annotation, str):
        return annotation
    try:
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        return typing.get_type_hints(holder, namespace)["value"]
    except (NameError, AttributeError, TypeError):
        return Any


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _check_type(key: str, value: Any, parameter: inspect.Parameter) -> None:
    annotation = parameter.annotation
    if annotation in (Any, inspect.Parameter.empty):
        # The default shows the type, though an integer there may stand for any number.
        kind = type(parameter.default)
        annotation = {int: float}.get(kind, kind) if kind in _NAMES else Any
    if _accepts(annotation, value):
        return
    options = _alternatives(annotation)
    literals = [x for o in options if typing.get_origin(o) is typing.Literal for x in o.__args__]
    if literals and isinstance(value, str):
        raise unknown(f"{key} cannot be {show(value)}", value, map(str, literals))
    wanted = _describe(annotation)
    if not wanted:
        raise UsageError(f"{key} takes a Python object, which a config cannot give; leave it out.")
    hint = ""
    if _accepts(annotation, [value]):
        hint = f" Did you mean {show([value])}?"
        if isinstance(value, str) and value.startswith("["):  # A shell has taken the quotes.
            hint = f' In a shell, write --set \'{key}=["a", "b"]\'.'
    raise UsageError(f"{key} is {show(value)}, but must be {wanted}.{hint}")


def _alternatives(annotation: Any) -> list[Any]:
    if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
        return [annotation]
    options = list(typing.get_args(annotation))
    # JAX's ArrayLike admits every scalar, but `momentum = true` is a mistake all the same.
    return [o for o in options if o not in (bool, int)] if complex in options else options


def _item_types(option: Any) -> tuple[Any, ...] | None:
    """For a sequence type, its items' types, ending in `...` if it may have any length."""
    origin, items = typing.get_origin(option) or option, typing.get_args(option)
    if origin is tuple and items:
        return items
    if origin in (tuple, list, collections.abc.Sequence, collections.abc.Iterable):
        return (*(items or (Any,)), ...)
    return None


def _accepts(annotation: Any, value: Any) -> bool:
    return any(_is_instance(option, value) for option in _alternatives(annotation))


def _is_instance(option: Any, value: Any) -> bool:
    origin = typing.get_origin(option) or option
    if option is Any:
        return True
    if origin is typing.Literal:
        return any(type(value) is type(x) and value == x for x in typing.get_args(option))
    if items := _item_types(option):
        if not isinstance(value, list):
            return False
        items = items[:1] * len(value) if items[-1] is ... else items
        return len(items) == len(value) and all(map(_accepts, items, value))
    if origin in (dict, collections.abc.Mapping):
        return isinstance(value, dict)
    if origin is float:
        return type(value) is int or (type(value) is float and not math.isnan(value))
    return type(value) is (str if origin is os.PathLike else origin)


def _describe(annotation: Any) -> str:
    phrases: list[str] = []
    for option in _alternatives(annotation):
        origin = typing.get_origin(option) or option
        if origin is typing.Literal:
            phrases += map(show, typing.get_args(option))
        elif items := _item_types(option):
            each = _describe(items[0])
            count = "" if items[-1] is ... else f" of {len(items)}"
            phrases.append(f"a list{count}, each item {each}" if each else f"a list{count}")
        elif origin in (dict, collections.abc.Mapping):
            phrases.append("a table")
        elif origin in _NAMES:
            phrases.append(_NAMES[origin])
    return " or ".join(dict.fromkeys(phrases))
