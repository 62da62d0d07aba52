"""A `pmean` of the replicas' own means is the mean of all their examples, or is refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnpar
from tests.step.programs.support import name
from tests.step.programs.weights.support import (
    BATCH,
    MASK,
    W,
    X,
    Y,
    assert_whole_batchs_gradient,
    in_microbatches,
    masked_mean,
    mean_of_means,
    new_state,
    plainly,
    pmean,
    step_of,
    total_loss,
    with_gradients,
)
from tests.sweeps import slow


def other_mask(h, mask, axis):
    """The statistics are over other rows than the loss."""
    return mean_of_means(h, mask & (h[:, 0] > -1), axis)


def sum_of_means(h, mask, axis):
    terms = (
        0.5 * masked_mean(h, mask)
        - masked_mean(h * h, mask) / 3
        + (h[:, 0] @ mask) / mask.sum()
        + jnp.sin(h).mean(0)
    )
    return h * (lax.pmean(terms, axis) if axis else terms)


def pooled(h, mask, axis):
    """Each example has a count of its own, and the mean over them is a plain one."""
    mean = ((h * (h > 0)).sum(1) / (1 + (h > 0).sum(1))).mean()
    return h * (lax.pmean(mean, axis) if axis else mean)


def weighed_by_hand(h, mask, axis):
    count = mask.sum()
    mean = masked_mean(h, mask)
    return h * pmean(mean * count, axis) / pmean(count, axis)


def guarded(h, mask, axis):
    count = mask.sum()
    first = jnp.where(count > 0, (mask @ h) / count, 0)
    second = jnp.nan_to_num(jnp.sin(h).mean(0, where=mask[:, None]))
    return h * pmean(first + second + (count > 0) * masked_mean(h * h, mask), axis)


def spelled_otherwise(h, mask, axis):
    count = jnp.float32(mask.sum())
    means = (
        (h * (mask / count)[:, None]).sum(0),
        (jnp.sin(h) * mask[:, None] / count).sum(),
        (mask @ jnp.cos(h)) * (1 / count),
        (mask @ jnp.tanh(h)) * count**-1,
        masked_mean(h * h, mask) @ W,
        h.mean(0),
    )
    return h * sum(pmean(means, axis))


def balance(h, mask, axis):
    """A router's load has no derivative, and is also looked at on its own replica."""
    load = masked_mean(jax.nn.one_hot(h.argmax(1), 4), mask)
    jax.debug.callback(lambda _: None, load)
    return h * jnp.dot(*pmean((load, masked_mean(jax.nn.softmax(h), mask)), axis))


def by_a_shared_number(h, mask, axis):
    mix = jnp.asarray(W[0] ** 2 / 100)
    return h * pmean((h * (mix / mix.sum())).mean(0) + h.sum(0) / mix.sum() / len(h), axis)


def by_expert(h):
    """Some replicas that count have no row for an expert, and the idle one has some."""
    routed = h > 1
    return (jnp.sin(h) * routed).sum(0), routed.sum(0)


def empty_experts(h, mask, axis):
    total, count = by_expert(h)
    means = total / jnp.maximum(count, 1), total / jnp.where(count > 0, count, 1)
    return h * sum(pmean((*means, total / (count + (count == 0))), axis))


def empty_experts_in_layers(h, mask, axis):
    """One count is guarded before the loop, and one is computed again for the backward pass."""
    few = mask & (h[:, 0] > 2)
    count = jnp.maximum(few.sum(), 1)

    def layer(h, _):
        total, own = by_expert(h)
        return h + sum(pmean((total / jnp.clip(own, 1), few @ h / count), axis)), None

    return lax.scan(jax.checkpoint(layer), h, length=2)[0]


def mask_in_layers(h, mask, axis):
    return lax.scan(lambda h, _: (jnp.tanh(mean_of_means(h, mask, axis)), None), h, length=2)[0]


def guarded_in_each_turn(h, mask, axis):
    def layer(h, _):
        total, count = by_expert(h)
        return h + pmean(total / jnp.maximum(count, 1), axis), None

    return lax.scan(layer, h, length=2)[0]


def balance_after_layers(h, mask, axis, wrap=lambda layer: layer):
    """The layers only stack their statistics, one of which has a guard of its own in each turn."""

    def layer(h, _):
        total, count = by_expert(h)
        load = masked_mean(jax.nn.one_hot(h.argmax(1), 4), mask)
        shares = masked_mean(jax.nn.softmax(h), mask) + total / jnp.maximum(count, 1)
        return jnp.sin(h) + h, (load, shares)

    h, (load, shares) = lax.scan(wrap(layer), h, length=2)
    return h * (pmean(load, axis) * pmean(shares @ W + masked_mean(h, mask), axis)).mean(0)


def balance_after_remat(h, mask, axis):
    return balance_after_layers(h, mask, axis, jax.checkpoint)


def counted_in_floats(h, mask, axis):
    """By padding that is marked with 1, by weights of classes, and a chunk at a time."""
    real = 1 - jnp.float32(~mask)
    weights = jnp.asarray(np.abs(W[0]))[h.argmax(1)] * mask

    def add(totals, chunk):
        return (totals[0] + real @ chunk, totals[1] + real.sum()), None

    (total, count), _ = lax.scan(add, (0.0, 0.0), h.T)
    return h * sum(pmean((real @ h / real.sum(), weights @ h / weights.sum(), total / count), axis))


def tasks(h, mask, axis):
    """Each column is a task with labels of its own, and the tasks' losses are added."""
    total, count = by_expert(h)
    losses = total / jnp.maximum(count, 1)
    return h * pmean(losses.sum() + jnp.where(count > 0, losses, 0) @ W[0], axis)


def counted_elsewhere(h, mask, axis):
    """By a product of matrices, and before the loop that adds up the columns' means."""
    chosen, real = jax.nn.one_hot(h.argmax(1), 4), jnp.float32(mask)
    count = jnp.maximum(chosen.T @ real, 1)

    def layer(h, _):
        total = (jnp.sin(h) * chosen).T @ real
        return h + pmean((total / count).sum(), axis), None

    h = h * pmean(real @ h / (real @ real), axis)
    return lax.scan(layer, h, length=2)[0]


@pytest.mark.parametrize(
    ("layer", "method", "devices"),
    [
        (sum_of_means, with_gradients, 4),
        (counted_elsewhere, plainly, 1),
        *((x, plainly, 1) for x in (weighed_by_hand, spelled_otherwise, balance, tasks)),
        *(
            (x, plainly, 1)
            for x in (empty_experts_in_layers, balance_after_layers, counted_in_floats)
        ),
        *slow(*((x, in_microbatches, 2) for x in (guarded_in_each_turn, balance_after_remat))),
        *slow(*((x, plainly, 1) for x in (guarded, by_a_shared_number, mask_in_layers))),
        *slow(*((x, in_microbatches, 1) for x in (weighed_by_hand, spelled_otherwise, tasks))),
        *slow(*((x, plainly, 4) for x in (other_mask, pooled, empty_experts))),
    ],
    ids=name,
)
def test_the_gradient_is_that_of_the_whole_batch(layer, method, devices):
    assert_whole_batchs_gradient(layer, method, devices)


def test_a_mean_of_what_is_no_mean_stays_as_it_is_written():
    def shares(h, mask, axis):
        relative = jnp.square(h).sum(0) / jnp.square(lax.stop_gradient(h)).sum()
        return (
            h
            * lax.pmean(jax.nn.softmax(h[0]) / (1.0 + mask.sum()), axis)
            * lax.pmean(relative, axis)
        )

    def whole(w):
        each = functools.partial(total_loss, shares, "i", w)
        batch = jax.tree.map(lambda x: x.reshape(4, 8, *x.shape[1:]), (X, Y, mask))
        return jax.vmap(each, axis_name="i")(batch).sum() / mask.sum()

    mask = MASK | (np.arange(32) == 8)
    state, _ = step_of(shares, plainly)(new_state(), (X, Y, mask))
    np.testing.assert_allclose(W - state.params, jax.grad(whole)(W), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, *slow(jnp.bfloat16)])
def test_a_loss_that_is_averaged_may_also_be_reported(dtype):
    def loss(w, batch, axis):
        x, y, mask = batch
        errors = jnp.square(x.astype(dtype) @ w.astype(dtype) - y.astype(dtype)).sum(1)
        own = errors.mean(where=mask)
        return pmean(own * jnp.cos(w[0, 0]), axis), own

    @fnpar.parallelize
    def step(state, batch):
        (value, own), grads = jax.value_and_grad(loss, has_aux=True)(state.params, batch, "data")
        metrics = {"loss": value, "own": fnpar.PerReplica(own)}
        return state.apply_gradients(grads, weight=batch[2].sum()), metrics

    state, metrics = step(new_state(1), BATCH)
    (value, _), grads = jax.jit(jax.value_and_grad(lambda w: loss(w, BATCH, None), has_aux=True))(W)
    error = 1e-4 if dtype == jnp.float32 else 3e-2
    np.testing.assert_allclose(W - state.params, grads, atol=error * np.abs(grads).max())
    np.testing.assert_allclose(metrics["loss"], value, error)
    first = np.square(X @ W - Y).sum(1)[:8].mean()
    np.testing.assert_allclose(np.float32(metrics["own"][0]), first, error)


def test_one_example_on_each_replica_keeps_its_own_count():
    batch = X[:4], Y[:4], np.ones(4, bool)
    state, _ = step_of(pooled, plainly)(new_state(1), batch)
    expected = jax.jit(jax.grad(functools.partial(total_loss, pooled, None)))(W, batch) / 4
    np.testing.assert_allclose(W - state.params, expected, rtol=1e-4, atol=1e-5)


def from_a_loop(h, mask):
    def add(total, x):
        return total + masked_mean(x, mask), None

    return lax.scan(add, jnp.zeros(4), jnp.stack([h, h * h]))[0]


def by_columns_or_by_examples(h, mask):
    total, count = by_expert(h.T)
    return (total / count).mean()


def used_in_the_loop(h, mask):
    return lax.scan(lambda h, _: (h * (x := masked_mean(h, mask)), x), h, length=2)[1].sum(0)


def times_pmean_of(mean):
    return lambda h, mask, axis: h * lax.pmean(mean(h, mask), axis)


REFUSED = {
    "times the rows": times_pmean_of(lambda h, mask: (h * masked_mean(h, mask)).mean(0)),
    "from a loop": times_pmean_of(from_a_loop),
    "underived": times_pmean_of(lambda h, mask: from_a_loop(lax.stop_gradient(h), mask)),
    "used twice": times_pmean_of(lambda h, mask: (lambda x: x + jnp.sin(x))(masked_mean(h, mask))),
    "transposed": times_pmean_of(by_columns_or_by_examples),
    "used in the loop": times_pmean_of(used_in_the_loop),
}


@pytest.mark.parametrize("case", REFUSED)
def test_another_mean_of_means_is_refused(case):
    with pytest.raises(fnpar.UsageError, match=r"(test_means|support)\.py.*lax\.psum\(total"):
        step_of(REFUSED[case], plainly).trace(new_state(create=fnpar.TrainState.abstract), BATCH)


def test_one_that_is_only_reported_is_what_was_written():
    @fnpar.parallelize
    def step(state, batch):
        def loss(w):
            return w.sum(), lax.pmean(from_a_loop(batch[0] @ w, batch[2]), "data")

        grads, reported = jax.grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads, weight=batch[2].sum()), reported

    each = jax.vmap(from_a_loop)((X @ W).reshape(4, 8, 4), MASK.reshape(4, 8))
    np.testing.assert_allclose(step(new_state(1), BATCH)[1], each.mean(0), rtol=1e-5)
