"""The random streams stored in an NNX model differ by replica, step and microbatch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import fnpar
from tests.step.programs.support import make_mesh
from tests.sweeps import slow

FIXED = jax.random.key(7)
ONES = np.ones((8, 96), np.float32)


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.scale = nnx.Param(jnp.ones(96))
        self.dropout = nnx.Dropout(0.25, rng_collection="oddly_named", rngs=rngs)

    def __call__(self, x):
        return self.dropout(x * self.scale[...])


def plain(model, x):
    return model(x)


def scanned(model, x):
    run = nnx.scan(nnx.remat(plain), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    return run(model, x)


def split_model(apply=plain):
    if apply is scanned:
        model = nnx.vmap(Layer)(nnx.Rngs(oddly_named=1).split(2))
    else:
        model = Layer(nnx.Rngs(oddly_named=1))
    return nnx.split(model, nnx.Param, ...)


def masks_of(kept_in, apply=plain, devices=2, period=1, microbatches=1, prepare=None):
    """For three steps of four replicas, the outputs and the gradients of their sums."""
    graph, params, rest = split_model(apply)

    @fnpar.parallelize
    def step(state, x, argument):
        def loss(params, x, _, model_state):
            stored = {"model_state": model_state, "extras": state.extras, "argument": argument}
            model = nnx.merge(graph, params, stored.get(kept_in, rest), copy=True)
            if prepare:
                prepare(model, state)
            y = apply(model, x[0] if microbatches > 1 else x.mean(0))
            new = nnx.split(model, nnx.Param, ...)[2] if kept_in == "model_state" else None
            return y.sum(), y, new

        loss = jax.jit(loss) if kept_in == "jit" else loss
        options = {"microbatches": microbatches, "has_aux": True, "has_model_state": True}
        result = fnpar.gradients(loss, state, x, **options)
        (grads,) = jax.tree.leaves(result.grads)
        report = result.aux, grads.reshape(-1, 96)[0], jax.random.normal(FIXED)
        return state.apply_gradients(result.grads, model_state=result.model_state), (
            fnpar.PerReplica(report)
        )

    strategy = fnpar.strategies.local_sgd(optax.sgd(0.0), period=period)
    options = {kept_in: rest} if kept_in in ("model_state", "extras") else {}
    state = fnpar.TrainState.create(
        params, strategy, mesh=make_mesh(data=devices), replicas=4, **options
    )
    reports = []
    for _ in range(3):
        state, report = step(state, ONES, rest)
        reports.append(jax.device_get(report))
    return jax.tree.map(lambda *x: np.concatenate(x), *reports)


@pytest.mark.parametrize(
    ("kept_in", "apply", "period"),
    [
        ("model_state", scanned, 1),
        ("jit", plain, 1),
        *slow(*((where, plain, 1) for where in ("model_state", "extras", "argument", "closure"))),
        *slow(("closure", scanned, 1), ("model_state", plain, 2), ("extras", nnx.jit(plain), 1)),
    ],
)
def test_every_replica_and_step_has_a_mask_of_its_own(kept_in, apply, period):
    outputs, grads, fixed = masks_of(kept_in, apply, period=period)
    assert len(np.unique(outputs, axis=0)) == 12
    np.testing.assert_allclose(grads, outputs, rtol=1e-6)  # The backward pass has the same mask.
    np.testing.assert_allclose(fixed, jax.random.normal(FIXED), rtol=1e-6)


def test_the_masks_differ_by_microbatch_and_not_by_device_count():
    outputs = masks_of("closure", microbatches=2)[0]
    assert len(np.unique(outputs, axis=0)) == 12
    assert len(np.unique(outputs)) == 3  # Kept by neither microbatch, by one and by both.
    np.testing.assert_array_equal(outputs, masks_of("closure", microbatches=2, devices=4)[0])


def test_a_model_that_is_reseeded_draws_from_the_key_that_it_was_given():
    def reseed(model, state):
        nnx.reseed(model, oddly_named=state.key)

    state = fnpar.TrainState.create(1.0, fnpar.strategies.mean(optax.sgd(0.0)))
    model = nnx.merge(*split_model())
    reseed(model, state)
    np.testing.assert_allclose(masks_of("closure", prepare=reseed)[0][0], model(ONES[0]), rtol=1e-6)


def test_streams_as_bits_beside_a_state_that_stands_still_keep_their_stored_keys():
    graph, params, rest = split_model(scanned)
    bits = jax.tree.map(lambda x: x if x.dtype == jnp.uint32 else jax.random.key_data(x), rest)

    def outputs(params, rest, x):
        model = nnx.merge(graph, params, rest, copy=True)
        return scanned(model, x), nnx.split(model, nnx.Param, ...)[2]

    @fnpar.parallelize
    def step(states, x, key):
        teacher, student = states
        wrapped = jax.tree.map(lambda x: jax.random.wrap_key_data(x) if x.ndim > 1 else x, bits)
        from_bits, _ = outputs(student.params, wrapped, x[0])
        _, written_back = outputs(student.params, student.extras, x[0])
        student = student.apply_gradients(student.params).replace(extras=written_back)
        return (teacher, student), fnpar.PerReplica((from_bits, nnx.Rngs(key).normal(())))

    options = {"mesh": make_mesh(data=2), "replicas": 4, "extras": rest}
    strategy = fnpar.strategies.mean(optax.sgd(0.0))
    states = tuple(fnpar.TrainState.create(params, strategy, **options) for _ in range(2))
    seen = []
    for _ in range(3):
        states, (masks, shared) = step(states, ONES, FIXED)
        seen += masks.tolist()
        np.testing.assert_allclose(shared, nnx.Rngs(FIXED).normal(()), rtol=1e-6)
    assert len(np.unique(seen, axis=0)) == 12
    keys = [nnx.filter_state(x, nnx.RngKey) for x in (states[1].extras, rest)]
    assert all((a == b).all() for a, b in zip(*map(jax.tree.leaves, keys), strict=True))
