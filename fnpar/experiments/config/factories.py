"""Finding the factory that a table names, and checking the table against its signature.

Nothing here knows any factory, so a new one in a package's `__all__` is usable from a config as is.
"""

from __future__ import annotations

import importlib
import inspect
import os
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from fnpar._errors import UsageError
from fnpar.experiments.config.annotations import UNIONS, check, frozen
from fnpar.experiments.config.sections import Component
from fnpar.experiments.config.validation import misplaced
from fnpar.experiments.wording import show, unknown

Factory = Callable[..., Any]

_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def exported(package: types.ModuleType) -> dict[str, Factory]:
    """The functions in a package's `__all__`."""
    members = {name: getattr(package, name) for name in package.__all__}
    return {name: member for name, member in members.items() if inspect.isfunction(member)}


def returning(kind: type, functions: Mapping[str, Any]) -> dict[str, Factory]:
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


def call(path: str, section: Component, factory: Factory, /, **supplied: Any) -> Any:
    """Calls `factory` with the arguments of `section`, which stands at `path` in the config.

    Those are checked against its signature. It also gets whichever of `supplied` it takes: values
    that fnpar has built, and that are not the user's to give.
    """
    known, arguments, name = parameters(factory), section.arguments, show(section.name)
    supplied = {key: value for key, value in supplied.items() if key in known}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in _signature(factory).values())
    settable = [key for key in known if key not in supplied]
    for key, value in arguments.items():
        if key in settable:
            check(f"{path}.{key}", value, known[key])
        elif key in supplied or not takes_any:
            problem = f"There is no key {path}.{key} for {name}"
            choices = {*settable, *type(section).model_fields}
            raise misplaced(f"{path}.{key}") or unknown(problem, key, choices)
    for key in settable:
        if key not in arguments and known[key].default is inspect.Parameter.empty:
            raise UsageError(f"The config needs {path}.{key} for {name}.")
    try:
        return factory(**supplied, **{key: frozen(value) for key, value in arguments.items()})
    except UsageError as error:
        raise UsageError(f"[{path}] {error}") from None


def mentions(annotation: Any, kind: type) -> bool:
    """Whether `annotation` is a `kind`, or a union with one."""
    origin = typing.get_origin(annotation) or annotation
    if origin in UNIONS:
        return any(mentions(option, kind) for option in typing.get_args(annotation))
    return isinstance(origin, type) and kind in origin.__mro__  # `issubclass` refuses protocols.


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
