"""Trains two tiny problems with each of Optax's optimizers under each shape of strategy.

    python -m benchmarks.optimizers [NAME ...]

A cell holds the worst of three seeds for least squares, and for a ReLU classifier: the final loss
on examples without noise, as a share of the first. So 1 is no progress. The first
column is one replica's. Refusals are ignored, so as to show what they prevent, and marked with "!".
`lbfgs` and `rprop` need exact gradients, so they fail here on one replica too.
"""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fnpar import PerReplica, UsageError, strategies
from tests.strategies.optimizers import OPTIMIZERS, SHAPES, TAKE_VALUE

STEPS, BATCH, REPLICAS = 1200, 4, 8
_random = np.random.default_rng(0)
TRUE = _random.normal(size=(16, 4)).astype(np.float32)
TEST = _random.normal(size=(512, 16)).astype(np.float32)
SEEDS = [
    (
        _random.standard_normal((16, 24), "f") / 4,
        _random.standard_normal((REPLICAS, STEPS, BATCH, 20), "f"),
    )
    for _ in range(3)
]


def loss(params, x, noise, classify):
    hidden = x @ params[:, 4:20]
    logits = jax.nn.relu(hidden) @ params[:, 20:]
    wrong = -(jax.nn.log_softmax(logits) * jax.nn.one_hot((x @ TRUE + noise).argmax(-1), 4)).sum(-1)
    squares = ((x @ params[:, :4] - x @ TRUE - noise) ** 2).mean()
    return jnp.where(classify, wrong.mean(), squares)


def is_own(node):
    return isinstance(node, PerReplica)


def remaining_loss(strategy, replicas, takes_value, start, data, classify):
    def replica(data):
        def step(carry, drawn):
            params, state = carry
            own = strategy.local_params(state, params) if strategy.local_params else params
            value, grads = jax.value_and_grad(loss)(own, drawn[:, :16], drawn[:, 16:], classify)
            extra = {"value": value} if takes_value else {}
            updates, state, _ = strategy.update(grads, state, params, axis_name="i", **extra)
            return (params + updates, state), None

        return jax.lax.scan(step, (start, strategy.init(start)), data)[0]

    params, state = jax.vmap(replica, axis_name="i")(data[:replicas])
    params = params[0]
    if strategy.average.is_kept(state):
        state = jax.tree.map(lambda x: x if is_own(x) else x[0], state, is_leaf=is_own)
        params = strategy.average.params(state, params)
    return loss(params, TEST, 0.0, classify) / loss(start, TEST, 0.0, classify)


def disguised(optimizer):
    """The same optimizer, with a state that no strategy recognizes."""
    structure = jax.tree.structure(optimizer.init(SEEDS[0][0]))

    def update(grads, state, params):
        updates, state = optimizer.update(grads, structure.unflatten(state), params)
        return updates, jax.tree.leaves(state)

    return optax.GradientTransformation(lambda p: jax.tree.leaves(optimizer.init(p)), update)


def cell(shape, optimizer, replicas, takes_value):
    strategy, mark, start = shape(optimizer), "", SEEDS[0][0]
    try:
        strategy.check(strategy.init(start), start, replicas)
    except UsageError:
        strategy, mark = shape(disguised(optimizer)), "!"
    run = jax.jit(lambda *case: remaining_loss(strategy, replicas, takes_value, *case))
    found = [np.max([run(*seed, classify) for seed in SEEDS]) for classify in (False, True)]
    return mark + "{:.2g} {:.2g}".format(*found)


def main(names):
    warnings.filterwarnings("ignore", "The optimizer keeps a copy")
    print("| | one replica |", " | ".join(SHAPES), "|\n" + "|---" * (len(SHAPES) + 2) + "|")
    for name in names or OPTIMIZERS:
        optimizer, takes_value = OPTIMIZERS[name](), name in TAKE_VALUE
        cells = [cell(strategies.mean, optimizer, 1, takes_value)]
        cells += [cell(shape, optimizer, REPLICAS, takes_value) for shape in SHAPES.values()]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
