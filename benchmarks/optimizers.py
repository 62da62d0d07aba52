"""Trains two tiny problems with each of Optax's optimizers under each shape of strategy.

    python -m benchmarks.optimizers [NAME ...] [--replicas 8 ...] [--shapes adasum ...] [--rate 1]

A cell holds the worst of three seeds for least squares, and for a ReLU classifier: the final loss
on examples without noise, as a share of the first. So 1 is no progress. The first
column is one replica's. Refusals are ignored, so as to show what they prevent, and marked with "!".
`lbfgs` and `rprop` need exact gradients, so they fail here on one replica too, and `acprop` and
`simplified_ademamix` fail on the classifier. `--rate` scales each optimizer's updates.
"""

import argparse
import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fnpar import PerReplica, UsageError
from fnpar.strategies import _refusals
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


def cell(strategy, replicas, takes_value):
    def losses():
        cases = [(*seed, classify) for classify in (False, True) for seed in SEEDS]
        run = jax.jit(lambda *case: remaining_loss(strategy, replicas, takes_value, *case))
        return "{:.2g} {:.2g}".format(*np.reshape([run(*case) for case in cases], (2, -1)).max(1))

    with contextlib.suppress(UsageError):
        return losses()
    checks = {name: mock.DEFAULT for name in vars(_refusals) if name.startswith("require_")}
    with mock.patch.multiple(_refusals, **checks):
        return "!" + losses()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=list(OPTIMIZERS))
    parser.add_argument("--replicas", nargs="+", type=int, default=[REPLICAS], choices=range(1, 9))
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--rate", type=float, default=1.0)
    args = parser.parse_args()
    columns = [("mean", 1), *((shape, n) for shape in args.shapes for n in args.replicas)]
    print("| |", " | ".join(f"{shape} on {n}" for shape, n in columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    for name in args.names:
        optimizer = OPTIMIZERS[name]()
        if args.rate != 1:
            optimizer = optax.chain(optimizer, optax.scale(args.rate))
        cells = [cell(SHAPES[shape](optimizer), n, name in TAKE_VALUE) for shape, n in columns]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
