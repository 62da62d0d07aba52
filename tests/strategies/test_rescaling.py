"""An update for four batches, against Optax with the settings that suit such a batch."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from fnpar import UsageError, strategies
from tests.replicas import assert_close
from tests.sweeps import slow

_random = np.random.default_rng(0)
PARAMS = {"b": np.ones(3, np.float32), "w": _random.normal(size=(2, 3)).astype(np.float32)}
GRADS = jax.tree.map(lambda x: _random.normal(size=(3, 1, *x.shape)).astype(x.dtype), PARAMS)


def trained(strategy, times=None, **extra_args):
    def step(carry, grads):
        params, state = carry
        own = strategy if times is None else strategies.rescaled(strategy, times)
        updates, state, _ = own.update(grads, state, params, axis_name="i", **extra_args)
        return (optax.apply_updates(params, updates), state), None

    def replica(grads):
        return jax.lax.scan(step, (PARAMS, strategy.init(PARAMS)), grads)[0][0]

    return jax.vmap(replica, 1, axis_name="i")(GRADS)


def mixed(rate, root):
    parts = {"b": optax.sgd(rate(root**2), 0.9), "w": optax.adamw(rate(root), weight_decay=root)}
    return optax.partition(parts, {"b": "b", "w": "w"})


def clipped(rate, root):
    decay = optax.add_decayed_weights(0.1)
    return optax.chain(optax.clip_by_global_norm(1.0), decay, optax.sgd(rate(root**2), 0.9))


OPTIMIZERS = {
    "mixed": mixed,
    "clipped": clipped,
    "injected": lambda rate, root: optax.inject_hyperparams(optax.adam)(rate(root)),
    "l2": lambda rate, root: optax.chain(optax.add_decayed_weights(1.0), optax.adam(rate(root))),
    "lion": lambda rate, root: optax.lion(rate(root), weight_decay=root),
    "lamb": lambda rate, root: optax.lamb(rate(root), weight_decay=0.5),
    "muon": lambda rate, root: contrib.muon(rate(root), weight_decay=root, adam_weight_decay=root),
    "averaged": lambda rate, root: optax.chain(optax.ema(0.9), optax.sgd(rate(root**2))),
    "adopt": lambda rate, root: contrib.adopt(rate(root)),
    "radam": lambda rate, root: optax.radam(rate(root)),
    "guarded": lambda rate, root: optax.apply_if_finite(optax.sgd(rate(root**2)), 3),
}


@pytest.mark.parametrize("name", ["mixed", "clipped", *slow(*list(OPTIMIZERS)[2:])])
def test_rates_decay_and_schedules_keep_their_pace_in_examples(name):
    def strategy(root):
        def rate(gain):
            return lambda count: gain * 0.1 / (root**2 * (count + 1))

        return strategies.mean(OPTIMIZERS[name](rate, root))

    found = jax.jit(lambda times: trained(strategy(1), times))(4)
    assert_close(found, jax.jit(lambda: trained(strategy(2)))())


def deaf(grads, state, params, *, axis_name, **_):
    return strategies.mean(optax.sgd(0.1)).update(grads, state, params, axis_name=axis_name)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.MultiSteps(optax.sgd(0.1), 2), "gathers gradients itself"),
        (contrib.schedule_free_sgd(0.1), "its own copy"),
        (contrib.dadapt_adamw(), "length of its own step"),
        (optax.conditionally_transform(optax.adam(0.1), lambda step: step > 9), "switches"),
        (optax.polyak_sgd(), r"reads one of \['value'\]"),
        (optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau()), "reads one of"),
        (optax.chain(optax.sgd(0.1), optax.keep_params_nonnegative()), "leave the bounds"),
        *slow(*[(x(0.1), "cannot grow") for x in (contrib.dog, contrib.dowg, contrib.prodigy)]),
        *slow(*[(x(0.1), "cannot grow") for x in (contrib.momo, contrib.madgrad, contrib.cocob)]),
        (strategies.adascale(optax.sgd(0.1), clock="gain"), 'Use clock="steps"'),
        (strategies.local_sgd(optax.sgd(0.1), 2, adaptive=True), "Use a fixed period"),
        (dataclasses.replace(strategies.mean(optax.sgd(0.1)), update=deaf), "out of reach"),
    ],
)
def test_what_has_no_rate_to_rescale_is_refused(optimizer, message):
    is_whole = isinstance(optimizer, strategies.Strategy)
    strategy = optimizer if is_whole else strategies.mean(optimizer)
    with pytest.raises(UsageError, match=message):
        jax.eval_shape(lambda: trained(strategy, jnp.int32(4), value=jnp.float32(1)))


def test_a_line_search_is_refused():
    with pytest.raises(UsageError, match="compute the loss again"):
        jax.eval_shape(lambda: trained(strategies.mean(optax.sgd(1.0)), jnp.int32(4), value_fn=sum))
