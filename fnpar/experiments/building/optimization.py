"""The schedule, optimizers, rules, strategy and growth that a config describes."""

from __future__ import annotations

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fnpar import rules, strategies
from fnpar._errors import UsageError
from fnpar._trees import PyTree, flatten
from fnpar.collectives import stacked_leaves
from fnpar.experiments.config import Component, Config, Optimizer, Schedule, factories, validate
from fnpar.experiments.wording import show
from fnpar.loop import BatchGrowth, scheduled_lengths


def build_schedule(peak: float, section: Schedule) -> optax.ScalarOrSchedule:
    """A linear warm-up to `peak`, then a decay that reaches 0 just after `section.steps` updates.

    Neither end wastes an update on a rate of 0.
    """
    assert section.steps is not None
    total, warmup = section.steps, round(section.warmup_fraction * section.steps)
    if not warmup and section.decay == "none":
        return peak

    def schedule(count: Any) -> jax.Array:
        left = jnp.clip((total - count) / max(total - warmup, 1), 0.0, 1.0)
        if section.decay == "cosine":
            left = 0.5 - 0.5 * jnp.cos(jnp.pi * left)
        decayed = 1.0 if section.decay == "none" else left
        return peak * jnp.where(count < warmup, (count + 1) / max(warmup, 1), decayed)

    return schedule


def build_growth(config: Config) -> BatchGrowth | None:
    """That of a config whose number of replicas is known."""
    if config.batch_growth is None:
        return None
    try:
        growth = BatchGrowth(**config.batch_growth.model_dump())
        scheduled_lengths(growth, config.batch_size)
    except UsageError as error:
        raise UsageError(f"[batch_growth] {error}") from None
    return growth


def build_strategy(config: Config) -> Any:
    """The strategy of a config whose schedule has its length."""
    section, optimizer = config.strategy, config.optimizer
    factory = factories.find("strategy", section.name, factories.exported(strategies))
    rate = build_schedule(optimizer.learning_rate, config.schedule)
    takes = factories.parameters(factory)
    supplied: dict[str, Any] = {"optimizer": _build_optimizer("optimizer", optimizer, rate)}
    supplied["learning_rate"] = rate  # For a period that adapts to it.
    if "optimizer" not in takes:
        # Such a method has its own SGD built in, and takes that optimizer's settings directly.
        supplied = optimizer.model_dump(exclude={"name"}, exclude_none=True)
        supplied["learning_rate"] = rate
        if "momentum" in takes:  # As for any other "sgd", whatever the method's own default.
            supplied.setdefault("momentum", 0.0)
        if optimizer.name != "sgd" or supplied.keys() - takes.keys():
            keys = ("learning_rate", "momentum", "nesterov", "clip_norm")
            usable = [key for key in keys if key in takes]
            raise UsageError(
                f'The strategy {show(section.name)} needs an [optimizer] with name = "sgd" and no '
                f"other keys than {', '.join(usable)}."
            )
    return _call_with_parts("strategy", section, factory, supplied)


def _call_with_parts(
    path: str, section: Component, factory: factories.Factory, supplied: dict[str, Any]
) -> Any:
    """Calls a factory, building first those of its arguments that are rules or optimizers."""
    arguments, parts = section.arguments, {}
    for key, parameter in factories.parameters(factory).items():
        if key not in arguments or key in supplied:
            continue
        where = f"{path}.{key}"
        if _is_optimizer(parameter):
            outer = validate(Optimizer, arguments.pop(key), where)
            parts[key] = _build_optimizer(where, outer, outer.learning_rate)
        elif key == "rule" or factories.mentions(parameter.annotation, rules.Rule):
            rule = validate(Component, arguments.pop(key), where)
            maker = factories.find(where, rule.name, factories.exported(rules))
            parts[key] = _call_with_parts(where, rule, maker, {})
    rest = Component(name=section.name, **arguments)
    return factories.call(path, rest, factory, **supplied | parts)


def _is_optimizer(parameter: inspect.Parameter) -> bool:
    return parameter.name == "outer" or factories.mentions(
        parameter.annotation, optax.GradientTransformation
    )


def _build_optimizer(
    path: str, section: Optimizer, rate: optax.ScalarOrSchedule
) -> optax.GradientTransformation:
    known = factories.returning(
        optax.GradientTransformation, {**vars(optax.contrib), **vars(optax)}
    )
    choices = {
        name: factory
        for name, factory in known.items()
        if "learning_rate" in inspect.signature(factory).parameters
        and not name.startswith(("scale_by", "_"))
    }
    factory = factories.find(path, section.name, choices)
    if "learning_rate" not in factories.parameters(factory):
        raise UsageError(f"{path}.name is {show(section.name)}, which takes no learning_rate.")
    try:
        supplied = {"learning_rate": rate, "muon_weight_dimension_numbers": _matrices}
        optimizer = factories.call(path, section, factory, **supplied)
        # Optax looks at most of its arguments only when it first updates.
        trial = {"weights": jax.ShapeDtypeStruct((2, 2), jnp.float32)}
        jax.eval_shape(lambda x: optimizer.update(x, optimizer.init(x), x), trial)
    except UsageError:
        raise
    except (TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"[{path}] {show(section.name)} cannot run with these settings: {error}"
        ) from None
    if section.clip_norm is None:
        return optimizer
    return optax.chain(optax.clip_by_global_norm(section.clip_norm), optimizer)


def _matrices(params: PyTree) -> PyTree:
    """What Muon orthogonalizes. Its own rule takes stacks of vectors, and none of matrices."""
    leaves, structure = flatten(params)
    return structure.unflatten(
        optax.contrib.MuonDimensionNumbers(-2, -1) if x.ndim - stacked == 2 else None
        for x, stacked in zip(leaves, stacked_leaves(None, params), strict=True)
    )
