"""Optax's optimizers and wrappers at rates that suit a tiny problem, and the shapes of strategy."""

import functools

import optax
from optax import contrib

from fnpar import strategies

SHAPES = {
    "mean": strategies.mean,
    "adascale": strategies.adascale,
    "local": lambda optimizer: strategies.local_sgd(optimizer, 4),
    "adasum": strategies.adasum,
    "outer": lambda optimizer: strategies.diloco(optimizer, 4),
    "bmuf": lambda optimizer: strategies.bmuf(optimizer, 4),
}
TAKE_VALUE = {"momo", "momo_adam", "polyak_sgd", "reduce_on_plateau"}


def _at(rate, names):
    return {
        name: functools.partial(getattr(optax, name, None) or getattr(contrib, name), *rate)
        for name in names.split()
    }


def _sgd():
    return optax.sgd(0.02)


def _odd(step, **_):
    return step % 2 == 1


OPTIMIZERS = {
    **_at((), "cocob dadapt_adamw dog dowg momo momo_adam prodigy"),
    **_at((0.001,), "lion rprop sign_sgd signum simplified_ademamix"),
    **_at((0.005,), "acprop adabelief adafactor adam adamax adamaxw adamw adan ademamix adopt"),
    **_at((0.005,), "amsgrad fromage galore lamb madgrad muon nadam nadamw radam rmsprop yogi"),
    **_at((0.02,), "novograd optimistic_gradient_descent schedule_free_adamw sgd"),
    **_at((0.1,), "adagrad polyak_sgd schedule_free_sgd sm3"),
    **_at((1.0,), "adadelta lars"),
    "apply_every": lambda: optax.chain(_sgd(), optax.apply_every(3)),
    "apply_if_finite": lambda: optax.apply_if_finite(_sgd(), 3),
    "conditionally_mask": lambda: optax.conditionally_mask(_sgd(), _odd),
    "conditionally_transform": lambda: optax.chain(
        optax.conditionally_transform(optax.clip(1.0), _odd), _sgd()
    ),
    "ema": lambda: optax.chain(_sgd(), optax.ema(0.9)),
    "flatten": lambda: optax.flatten(optax.adam(0.005)),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.005),
    "keep_params_nonnegative": lambda: optax.chain(_sgd(), optax.keep_params_nonnegative()),
    "lbfgs": lambda: optax.lbfgs(0.01, linesearch=None),
    "masked": lambda: optax.masked(_sgd(), True),
    "mechanize": lambda: contrib.mechanize(optax.adam(1.0)),
    "MultiSteps": lambda: optax.MultiSteps(_sgd(), 3),
    "noisy_sgd": lambda: optax.noisy_sgd(0.02, key=0),
    "optimistic_adam_v2": lambda: optax.optimistic_adam_v2(0.005),
    "partition": lambda: optax.partition({"all": _sgd()}, "all"),
    "reduce_on_plateau": lambda: optax.chain(
        _sgd(), contrib.reduce_on_plateau(0.5, accumulation_size=20)
    ),
    "sam": lambda: contrib.sam(_sgd(), optax.chain(contrib.normalize(), optax.sgd(0.01))),
    "scale_by_distance_over_gradients": lambda: optax.chain(
        optax.scale_by_distance_over_gradients(), optax.scale(-1.0)
    ),
    "split_real_and_imaginary": lambda: contrib.split_real_and_imaginary(optax.adam(0.005)),
}
