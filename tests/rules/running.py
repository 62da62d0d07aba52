"""Runs a rule by itself, over logical replicas on devices."""

import jax
import jax.numpy as jnp
import numpy as np

import fnpar
from fnpar._trees import map_per_replica
from fnpar.step.layout import Layout
from fnpar.step.replicate import map_replicas
from tests.replicas import assert_copies_agree, mesh_of


class Exchanger:
    def __init__(self, rule, example, devices=1):
        """`example` has a leading replica axis, as have the trees to exchange."""
        replicas = len(jax.tree.leaves(example)[0])
        state = rule.init(jax.tree.map(lambda x: x[0], example))
        self.state = map_per_replica(lambda x: jnp.broadcast_to(x, (replicas, *x.shape)), state)

        def one(state, batch, _):
            tree, weight = jax.tree.map(lambda x: x[0], batch)
            return rule.combine(tree, state, axis_name=fnpar.REPLICA_AXES, weight=weight)

        layout = Layout.of(mesh_of(devices), replicas)
        self.state = jax.device_put(self.state, layout.shardings(self.state))
        self.program = jax.jit(lambda state, batch: map_replicas(one, layout, state, batch))

    def __call__(self, tree, weight=None):
        result, self.state = self.program(self.state, (tree, weight))
        assert_copies_agree((result, self.state))
        return jax.tree.map(np.asarray, result)

    def compiled_text(self, tree):
        return self.program.lower(self.state, (tree, None)).compile().as_text()


def normal(seed, *shape):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=shape) + 0.5 * rng.normal(size=shape[1:])).astype(np.float32)
