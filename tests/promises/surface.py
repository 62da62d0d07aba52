"""Lists the public surface, one promise in a line. `python -m tests.promises.surface` prints it."""

import argparse
import dataclasses
import inspect
import re
import typing
from pathlib import Path

import pydantic

import fnpar
from fnpar.cli.main import _parser
from fnpar.experiments import config
from fnpar.experiments.config import shipped_configs
from fnpar.insight.figures import Insight
from fnpar.sparse._storage import Counts
from fnpar.step.health import Health
from fnpar.step.microbatches import Gradients, TableGradients
from fnpar.step.parallel import ParallelStep
from fnpar.step.precision import LossScale
from fnpar.step.state.fields import Accumulator
from tests.promises import stored_names

# Members that fnpar's layers need of each other, and that no user is promised.
INTERNAL = {
    "TrainState": {
        "__init__",
        "abstract_resized",
        "as_stored",
        "as_wanted",
        "in_step",
        "keeps_average",
        "layout",
        "local_model_state",
        "seed",
    },
    "Strategy": {"__init__", "init", "kernel", "local_params", "resize"}
    | {"average", "check", "progress", "sharded", "synchronize", "update"},
    "Rule": {"adasum_group", "by_slices", "kernel", "on_shards", "stacked"},
    "StepReport": {"__init__"},
    "Stopped": {"__init__"},
    "TableState": {"__init__", "name", "seed", "stored", "stray"},
    "Bags": {"__init__"},
    "Insight": {"__init__", "by_leaf", "every", "moments", "names", "scores", "wait"},
    "Accumulator": {"calls", "own"},
    "Health": {"after"},
    "LossScale": {"bad", "good"},
}


def names(module=fnpar):
    """Each public object with its dotted name."""
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.ismodule(value):
            yield f"{module.__name__}.{name}", value
        elif name != "experimental":
            yield from names(value)


def lines():
    returned = {
        "fnpar.TrainState.accumulator": Accumulator,
        "fnpar.TrainState.health": Health,
        "fnpar.TrainState.insight": Insight,
        "fnpar.TrainState.loss_scale": LossScale,
        "fnpar.gradients()": Gradients,
        "fnpar.gradients(tables)": TableGradients,
        "fnpar.sparse.TableState.counts": Counts,
        "fnpar.parallelize()": ParallelStep,
    }
    for name, value in names():
        yield name
        if inspect.isclass(value):
            yield from _class(name, value, constructed=True)
        elif callable(value):
            yield from _arguments(name, value)
    for name, kind in returned.items():
        yield from _class(name, kind, constructed=False)
    yield from _commands()
    yield from _keys("", config.Config)
    yield from _keys("compare.strategies.", config.Contender)
    yield from (f"shipped {name}" for name in shipped_configs())
    yield from (f"variable {name}" for name in _variables())
    yield from stored_names.lines()


def _class(name, kind, *, constructed):
    hidden = INTERNAL.get(kind.__name__, set())
    if constructed and "__init__" in vars(kind) and "__init__" not in hidden:
        yield from _arguments(name, kind.__init__, hidden)
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for member in sorted({*fields, *vars(kind)} - hidden):
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if member not in fields and inspect.isroutine(value := getattr(kind, member)):
                yield f"{name}.{member}()"
                yield from _arguments(f"{name}.{member}", value)


def _arguments(name, function, hidden=()):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        if parameter.name not in hidden:
            place = f"{position}: " * (parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
            stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}
            default = _default(parameter.default, parameter.empty)
            yield f"{name}({place}{stars.get(parameter.kind, '')}{parameter.name}{default})"


def _default(value, missing):
    if value is missing:
        return ""
    return f"={value!r}" if isinstance(value, str | int | float | tuple | None) else "=..."


def _variables():
    source = "".join(path.read_text("utf-8") for path in Path(fnpar.__file__).parent.rglob("*.py"))
    return sorted(set(re.findall(r"FNPAR_[A-Z_]+", source)) - {"FNPAR_NOTES", "FNPAR_HOOK"})


def _commands():
    yield from (f"$ fnpar {flag}" for a in _parser()._actions for flag in a.option_strings)
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        yield f"$ fnpar {command}"
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar or action.dest]:
                if action.dest != "help":
                    yield f"$ fnpar {command} {flag}{_default(action.default, None)}"


def _keys(prefix, section):
    for key, field in section.model_fields.items():
        kinds = [field.annotation, *typing.get_args(field.annotation)]
        inner = [k for k in kinds if inspect.isclass(k) and issubclass(k, pydantic.BaseModel)]
        if inner:
            yield from _keys(f"{prefix}{key}.", inner[0])
        else:
            yield f"config {prefix}{key}{'' if field.is_required() else f'={field.default!r}'}"
            for kind in kinds:
                if typing.get_origin(kind) is typing.Literal:
                    yield from (f"config {prefix}{key} may be {x!r}" for x in typing.get_args(kind))


if __name__ == "__main__":
    print("\n".join(lines()))
