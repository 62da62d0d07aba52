"""With unequal weights, a loss that communicates has the gradient of the whole batch's loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import fnpar
from tests.step.programs.support import make_mesh, name
from tests.step.programs.weights.support import (
    BATCH,
    LOOPS,
    MASK,
    W,
    X,
    Y,
    assert_whole_batchs_gradient,
    in_a_loop_of_ones_own,
    in_microbatches,
    linen_norm,
    mean_of_means,
    new_state,
    plainly,
    stacked,
    step_of,
    total_loss,
    with_gradients,
)
from tests.sweeps import slow


def grouped_norm(h, mask, axis):
    return linen_norm(h, mask, axis, axis_index_groups=[[0, 1, 2, 3]] if axis else None)


def nnx_norm(h, mask, axis):
    return nnx.BatchNorm(4, axis_name=axis, rngs=nnx.Rngs(0))(h, mask=mask[:, None])


def own_norm(h, mask, axis):
    return fnpar.models.BatchNorm(4, scope="synchronized")(h, mask=mask)


def sums(h, mask, axis):
    total, count = (h * mask[:, None]).sum(0), mask.sum()
    return h * (lax.psum(total, axis) / lax.psum(count, axis) if axis else total / count)


def means_of_sums(h, mask, axis):
    total, count = (h * mask[:, None]).sum(0), mask.sum()
    return h * (lax.pmean(total, axis) / lax.pmean(count, axis) if axis else total / count)


def contrastive(h, mask, axis):
    others = jnp.tanh(h) * mask[:, None]
    others = lax.all_gather(others, axis, tiled=True) if axis else others
    return jax.nn.softmax(h @ others.T) @ others


def scanned(h, mask, axis):
    layer = jax.checkpoint(lambda h, _: (jnp.tanh(mean_of_means(h, mask, axis) + h), None))
    return lax.scan(jax.jit(layer), h, length=2)[0]


def unmasked_norm(h, mask, axis):
    """All rows feed the statistics, also those of the replica that has no labelled one."""
    return linen_norm(h, jnp.ones_like(mask), axis)


def unmasked_own_norm(h, mask, axis):
    return jnp.tanh(own_norm(jnp.tanh(own_norm(h, None, axis) @ W), None, axis))


def unmasked_mean(h, mask, axis):
    ones = jnp.ones_like(mask)
    mean = fnpar.collectives.mean(h.mean(0), axis, weight=ones.sum()) if axis else h.mean(0)
    return h * jnp.tanh(mean)


def unmasked_layers(h, mask, axis):
    """The loss reads each layer's output, and the layers below and between do not communicate."""

    def layer(h, _):
        left, right = jnp.split(jnp.sin(h), 2, 1)
        mean = lax.pmean(left.mean(0), axis) if axis else left.mean(0)
        return (jnp.tanh(jnp.concatenate([left * mean, right], 1)),) * 2

    h, below = lax.scan(jax.checkpoint(lambda h, _: (jnp.tanh(h @ W),) * 2), h, length=2)
    h, each = lax.scan(jax.checkpoint(layer), h, length=2)
    return unmasked_mean(h, mask, axis) + each.sum(0) + below.sum(0)


def counted_in_the_loss(loss, state, batch):
    def mean(w):
        count = batch[2].sum()
        return loss(w, batch) / count, count

    return jax.grad(jax.jit(mean), has_aux=True)(state.params)


def divided_afterwards(loss, state, batch):
    grads = jax.grad(loss)(state.params, batch)
    return grads / jnp.maximum(batch[2].sum(), 1), batch[2].sum()


def divided_by_the_weight(loss, state, batch):
    count = batch[2].sum()
    return jax.grad(loss)(state.params, batch) / count, count


def gated(loss, state, batch):
    """By numbers that all replicas share."""
    grads, count = plainly(loss, state, batch)
    return grads * (state.step < 100) / 2 + grads * jnp.full(4, 0.5 + state.step), count


def with_another_weight(loss, state, batch):
    """The statistics count rows, and the weight something else."""
    count = jnp.square(batch[2].sum())
    return jax.grad(lambda w: loss(w, batch) / count)(state.params), count


LAYERS = linen_norm, nnx_norm, own_norm, mean_of_means, sums, means_of_sums, contrastive, scanned


@pytest.mark.parametrize(
    ("layer", "method", "devices"),
    [
        (linen_norm, plainly, 2),
        (unmasked_layers, plainly, 2),
        (scanned, in_microbatches, 4),
        (own_norm, stacked, 2),
        (contrastive, divided_afterwards, 2),
        (means_of_sums, in_a_loop_of_ones_own, 1),
        (unmasked_norm, divided_by_the_weight, 1),
        *slow(*((layer, plainly, 4) for layer in (*LAYERS, grouped_norm))),
        *slow(*((layer, in_microbatches, 2) for layer in LAYERS)),
        *slow(*((linen_norm, x, 2) for x in (divided_afterwards, with_gradients, LOOPS[1], gated))),
        *slow(*((x, plainly, 4) for x in (unmasked_norm, unmasked_own_norm, unmasked_mean))),
        *slow(*((unmasked_norm, x, 2) for x in (*LOOPS[:2], divided_afterwards, gated))),
        *slow((unmasked_layers, in_microbatches, 1)),
        *slow((sums, counted_in_the_loss, 2), (linen_norm, counted_in_the_loss, 2)),
    ],
    ids=name,
)
def test_the_gradient_is_that_of_the_whole_batch(layer, method, devices):
    assert_whole_batchs_gradient(layer, method, devices)


@pytest.mark.parametrize("layer", [own_norm, *slow(linen_norm)], ids=name)
def test_the_weight_need_not_be_the_count_behind_the_statistics(layer):
    total = np.square(MASK.reshape(4, 8).sum(1)).sum()
    expected = jax.jit(jax.grad(functools.partial(total_loss, layer, None)))(W, BATCH) / total
    state, _ = step_of(layer, with_another_weight)(new_state(), BATCH)
    np.testing.assert_allclose(W - np.asarray(state.params), expected, rtol=1e-4, atol=1e-6)


def test_a_teacher_outside_the_derivative_has_the_whole_batchs_statistics():
    def gradient(w, batch, axis):
        x, _, mask = batch
        targets = linen_norm(x @ w.T, mask, axis)
        return jax.grad(lambda w: total_loss(sums, axis, w, (x, targets, mask)) / mask.sum())(w)

    step = fnpar.parallelize(
        lambda s, batch: (
            s.apply_gradients(gradient(s.params, batch, "data"), weight=batch[2].sum()),
            {},
        )
    )
    expected = jax.jit(gradient, static_argnums=2)(W, BATCH, None)
    np.testing.assert_allclose(W - step(new_state(), BATCH)[0].params, expected, 1e-4, 1e-5)


def test_gradients_may_be_applied_in_a_branch():
    @fnpar.parallelize
    def step(state, batch):
        grads, count = plainly(functools.partial(total_loss, unmasked_norm, "data"), state, batch)
        apply = functools.partial(state.apply_gradients, grads, weight=count)
        return lax.cond(state.step % 2 == 0, apply, lambda: state), {}

    expected = jax.jit(jax.grad(functools.partial(total_loss, unmasked_norm, None)))(W, BATCH)
    found = W - step(new_state(1), BATCH)[0].params
    np.testing.assert_allclose(found, expected / MASK.sum(), rtol=1e-4, atol=1e-5)


def test_updates_under_a_vmap_of_ones_own_are_weighed_or_refused():
    def step_with(weights):
        def step(state, batch):
            loss = functools.partial(total_loss, sums, "data")

            def tried(scale):
                grads, count = plainly(lambda w, x: loss(w * scale, x), state, batch)
                return state.apply_gradients(grads, weight=weights(count, scale)).params

            return state, jax.vmap(tried)(jnp.float32([1, 2]))

        return fnpar.parallelize(step)

    found = step_with(lambda count, _: count)(new_state(1), BATCH)[1]
    expected = 2 * jax.jit(jax.grad(functools.partial(total_loss, sums, None)))(2 * W, BATCH)
    np.testing.assert_allclose(W - found[1], expected / MASK.sum(), rtol=1e-4, atol=1e-4)
    with pytest.raises(fnpar.UsageError, match="scaled in different ways"):
        step_with(jnp.multiply).trace(new_state(create=fnpar.TrainState.abstract), BATCH)


def test_each_of_two_states_has_its_own_weight():
    masks = MASK, MASK[::-1]

    @fnpar.parallelize
    def step(states, batch):
        loss = functools.partial(total_loss, linen_norm, "data")
        found = [plainly(loss, state, (*batch[:2], x)) for state, x in zip(states, batch[2])]  # noqa: B905
        return [x.apply_gradients(g, weight=n) for x, (g, n) in zip(states, found, strict=True)], {}

    states, _ = step([new_state(), new_state()], (X, Y, masks))
    for state, mask in zip(states, masks, strict=True):
        expected = jax.grad(total_loss, 2)(linen_norm, None, W, (X, Y, mask)) / mask.sum()
        np.testing.assert_allclose(W - state.params, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("layer", [sums, *slow(contrastive)], ids=name)
def test_a_step_does_not_wait_to_hand_on_what_the_weights_mask_removes(layer):
    def conditionals(layer):
        lowered = step_of(layer, plainly).lower(new_state(create=fnpar.TrainState.abstract), BATCH)
        return lowered.as_text().count("stablehlo.case")

    assert conditionals(layer) == conditionals(lambda h, *_: h) < conditionals(unmasked_mean)


@pytest.mark.parametrize(
    ("search", "layer"),
    [
        (optax.scale_by_zoom_linesearch(8), sums),
        *slow((optax.scale_by_zoom_linesearch(8), unmasked_norm)),
        *slow((optax.scale_by_backtracking_linesearch(8, store_grad=True), linen_norm)),
    ],
    ids=["zoom", "unmasked", "backtracking"],
)
def test_a_line_search_has_the_whole_batchs_gradient(search, layer):
    optimizer = optax.chain(optax.sgd(0.1), search)

    def arguments(w, batch, axis):
        def loss(w):
            return total_loss(layer, axis, w, batch) / batch[2].sum()

        value, grad = jax.value_and_grad(loss)(w)
        return grad, {"value": value, "grad": grad, "value_fn": loss}

    @fnpar.parallelize
    def step(state, batch):
        grad, others = arguments(state.params, batch, "data")
        return state.apply_gradients(grad, weight=batch[2].sum(), **others), {}

    @jax.jit
    def whole(w):
        grad, others = arguments(w, BATCH, None)
        return optimizer.update(grad, optimizer.init(w), w, **others)

    strategy = fnpar.strategies.mean(optimizer)
    state = fnpar.TrainState.create(W, strategy, mesh=make_mesh(data=2), replicas=4)
    (state, _), (update, expected) = step(state, BATCH), whole(W)
    np.testing.assert_allclose(state.params - W, update, rtol=1e-4, atol=1e-5)
    found = optax.tree.get(state.strategy_state, "grad")
    np.testing.assert_allclose(found, optax.tree.get(expected, "grad"), rtol=1e-3, atol=1e-4)


def own_derivative(h, mask, axis):
    total = jax.custom_vjp(lambda x: lax.psum(x, axis))
    total.defvjp(lambda x: (lax.psum(x, axis), None), lambda _, g: (lax.psum(g, axis),))
    return h * total(h)


def scaled_in_a_branch(loss, state, batch):
    grads, count = jax.grad(loss)(state.params, batch), batch[2].sum()
    return lax.cond(count > 0, lambda: grads / count, lambda: grads), count


def with_a_running_mean(loss, state, batch):
    def add(totals, _):
        grads, count = plainly(loss, state, batch)
        share = count / (totals[1] + count)
        return (totals[0] * (1 - share) + grads * share, totals[1] + count), None

    return lax.scan(add, (jnp.zeros_like(state.params), 0), length=2)[0][0], batch[2].sum()


def with_the_wrong_total(loss, state, batch):
    return in_microbatches(loss, state, batch)[0], batch[2].sum()


@pytest.mark.parametrize(
    ("layer", "method", "problem"),
    [
        (own_derivative, plainly, "is in a custom_vjp"),
        (sums, scaled_in_a_branch, "scaled in different ways"),
        (sums, stacked, "before the weight can be known|scaled in different"),
        (sums, with_a_running_mean, "scaled in different ways"),
        (sums, with_the_wrong_total, "before the weight can be known"),
    ],
    ids=name,
)
def test_a_weight_that_cannot_be_known_is_refused(layer, method, problem):
    state = new_state(create=fnpar.TrainState.abstract)
    with pytest.raises(fnpar.UsageError, match=rf"test_collectives\.py.*({problem})"):
        step_of(layer, method).trace(state, BATCH)
