"""Runs a rule by itself, over logical replicas on devices."""

import jax
import numpy as np
from jax.sharding import Mesh

from fnpar._trees import map_per_replica
from fnpar.collectives import STEP_AXES
from fnpar.step.layout import Layout
from fnpar.step.replicate import map_replicas
from fnpar.step.sharding import resolve
from tests.replicas import assert_copies_agree


class Exchanger:
    def __init__(self, rule, example, devices=1, *, specs=None, model=None):
        """`example` has a leading replica axis, as have the trees to exchange.

        `specs` split each replica over further mesh axes, whose sizes `model` gives by name.
        """
        replicas, own = len(jax.tree.leaves(example)[0]), jax.tree.map(lambda x: x[0], example)
        state = map_per_replica(lambda x: np.broadcast_to(x, (replicas, *x.shape)), rule.init(own))
        sizes = {"data": devices, **(model or {})}
        grid = np.reshape(jax.devices()[: np.prod([*sizes.values()])], [*sizes.values()])
        mesh = Mesh(grid, tuple(sizes))
        layout = Layout.of(mesh, replicas).sharded(resolve(specs, own, mesh, "params"), (), None)

        def one(state, batch, _):
            tree, weight = jax.tree.map(lambda x: x[0], batch)
            with layout.exchanging_shards():
                return rule.combine(tree, state, axis_name=STEP_AXES, weight=weight)

        results = [jax.NamedSharding(mesh, x.spec) for x in layout.params]
        results = jax.tree.structure(own).unflatten(results) if results else layout.replicated
        self.state = jax.device_put(state, layout.shardings(state))
        self.program = jax.jit(
            lambda state, batch: map_replicas(one, layout, state, batch),
            out_shardings=(results, layout.shardings(state)),
        )

    def __call__(self, tree, weight=None):
        result, self.state = self.program(self.state, (tree, weight))
        assert_copies_agree((result, self.state))
        return jax.tree.map(np.asarray, result)

    def compiled_text(self, tree, weight=None):
        return self.program.lower(self.state, (tree, weight)).compile().as_text()


def normal(seed, *shape):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=shape) + 0.5 * rng.normal(size=shape[1:])).astype(np.float32)


def assert_mostly_close(a, b, tolerance=1e-3, share=0.98):
    """Rounding may turn a value's code, and with it what follows in that column."""
    for x, y in zip(*(map(np.asarray, jax.tree.leaves(tree)) for tree in (a, b)), strict=True):
        assert x.shape == y.shape
        assert np.isclose(x, y, rtol=0, atol=tolerance * np.abs(y).max()).mean() > share
