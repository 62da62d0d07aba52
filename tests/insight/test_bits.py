import jax
import numpy as np
import optax
from flax import nnx

import fnpar
from fnpar.loop.logs import fields
from tests.replicas import assert_same_bits, mesh_of

ADASUM = fnpar.strategies.adasum(optax.sgd(0.02, momentum=0.9))


def test_it_changes_a_run_by_rounding_only_and_its_interval_changes_no_bit():
    """At these sizes XLA fuses a bias's gradient into the momentum, if nothing else reads it."""
    model = fnpar.models.mlp(input_shape=[64], classes=10, rngs=nnx.Rngs(0), hidden=[128])
    graph, params = nnx.split(model)
    rng = np.random.default_rng(0)
    batch = rng.standard_normal((1024, 64), np.float32), rng.integers(0, 10, 1024)

    def loss(params, batch):
        logits = nnx.merge(graph, params)(batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    @fnpar.parallelize
    def step(state, batch):
        return state.apply_gradients(jax.grad(loss)(state.params, batch)), {}

    options = {"mesh": mesh_of(1), "replicas": 32}
    off, on = (fnpar.TrainState.create(params, ADASUM, **options, insight=x) for x in (False, True))
    often = fnpar.TrainState.create(params, ADASUM, **options, insight=True, insight_every=1)
    on, _ = step(on, batch)
    early, wanted = fields.read_fields([on], 1, last=True)["insight"], on.insight.record()
    for _ in range(9):
        on, _ = step(on, batch)
    for _ in range(10):
        (off, _), (often, _) = step(off, batch), step(often, batch)
    assert_same_bits((on.params, on.strategy_state), (often.params, often.strategy_state))
    for ours, plain in zip(*map(jax.tree.leaves, (on.params, off.params)), strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-5)

    assert early.record() == wanted != on.insight.record()
    assert list(wanted["orthogonality"])[:2] == ["layers/0/bias", "layers/0/kernel"]
    assert off.insight is None
