"""A batch whose replicas have 8, 0, 5 and 1 examples, and ways to train a layer on it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from jax import lax

import fnpar
from tests.step.programs.support import make_mesh

RANDOM = np.random.default_rng(0)
W = RANDOM.normal(size=(4, 4)).astype(np.float32)
X, Y = RANDOM.normal(size=(2, 32, 4)).astype(np.float32)
MASK = (np.arange(8) < np.array([8, 0, 5, 1])[:, None]).ravel()
BATCH = X, Y, MASK


def masked_mean(x, mask):
    return (x * mask[:, None]).sum(0) / jnp.maximum(mask.sum(), 1)


def pmean(x, axis):
    return lax.pmean(x, axis) if axis else x


def linen_norm(h, mask, axis, **options):
    norm = linen.BatchNorm(False, axis_name=axis, use_bias=False, use_scale=False, **options)
    stats = {"batch_stats": {"mean": jnp.zeros(4), "var": jnp.ones(4)}}
    return norm.apply(stats, h, mask=jnp.broadcast_to(mask[:, None], h.shape), mutable=True)[0]


def mean_of_means(h, mask, axis):
    mean = masked_mean(h, mask)
    return h * (fnpar.collectives.mean(mean, axis) if axis else mean)


def total_loss(layer, axis, w, batch):
    x, y, mask = batch
    return (jnp.square(layer(x @ w, mask, axis) - y).sum(1) * mask).sum()


def plainly(loss, state, batch):
    grads = jax.grad(lambda w: loss(w, batch) / batch[2].sum())(state.params)
    return grads, batch[2].sum()


def with_gradients(loss, state, batch, microbatches=1):
    def mean(w, part, _):
        return loss(w, part) / part[2].sum()

    options = {"microbatches": microbatches, "count": lambda part: part[2].sum()}
    result = fnpar.gradients(mean, state, batch, **options)
    return result.grads, result.weight


def in_microbatches(loss, state, batch):
    return with_gradients(loss, state, batch, 2)


def in_a_loop_of_ones_own(loss, state, batch):
    def add(totals, part):
        grads, count = plainly(loss, state, part)
        return (totals[0] + jnp.where(count > 0, grads * count, 0), totals[1] + count), None

    parts = jax.tree.map(lambda x: x.reshape(2, 4, *x.shape[1:]), batch)
    (grads, count), _ = lax.scan(add, (jnp.zeros_like(state.params), 0), parts)
    return grads / count, count


def stacked(loss, state, batch):
    parts = jax.tree.map(lambda x: x.reshape(2, 4, *x.shape[1:]), batch)
    grads, counts = lax.map(lambda part: plainly(loss, state, part), parts)
    return jnp.tensordot(counts / counts.sum(), jnp.nan_to_num(grads), 1), counts.sum()


def step_of(layer, method):
    @fnpar.parallelize
    def step(state, batch):
        grads, weight = method(functools.partial(total_loss, layer, "data"), state, batch)
        return state.apply_gradients(grads, weight=weight), {}

    return step


def new_state(devices=2, create=fnpar.TrainState.create):
    strategy = fnpar.strategies.mean(optax.sgd(1.0))
    return create(W, strategy, mesh=make_mesh(data=devices), replicas=4)


LOOPS = in_microbatches, in_a_loop_of_ones_own, stacked


def assert_whole_batchs_gradient(layer, method, devices):
    rows = np.arange(32).reshape(4, 2 if method in LOOPS else 1, -1).swapaxes(0, 1)
    parts = [jax.tree.map(lambda x, part=part: x[part.ravel()], BATCH) for part in rows]
    whole = jax.jit(jax.grad(functools.partial(total_loss, layer, None)))
    expected = sum(whole(W, part) for part in parts) / MASK.sum()
    state, _ = step_of(layer, method)(new_state(devices), BATCH)
    assert state.health.skipped == 0
    np.testing.assert_allclose(W - np.asarray(state.params), expected, rtol=1e-4, atol=1e-5)
