import jax
import numpy as np
import pytest
from flax import nnx
from numpy.lib.stride_tricks import sliding_window_view

from fnpar import UsageError, models


def with_random_weights(factory, **arguments):
    """The model with NumPy's weights, nonzero biases among them, and those weights in float64."""
    graph, shapes = nnx.split(nnx.eval_shape(lambda: factory(rngs=nnx.Rngs(0), **arguments)))
    random = np.random.default_rng(0)
    state = jax.tree.map(lambda x: random.normal(0, 0.2, x.shape).astype(np.float32), shapes)
    apply = jax.jit(lambda inputs: nnx.merge(graph, state)(inputs))
    return apply, jax.tree.map(np.float64, nnx.to_pure_dict(state))


def dense_layers(layers, values):
    values = values.reshape(len(values), -1)
    for index, layer in sorted(layers.items()):
        values = (np.maximum(values, 0) if index else values) @ layer["kernel"] + layer["bias"]
    return values


def convolve_and_pool(layer, images, padding):
    padded = np.pad(images, [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)])
    windows = sliding_window_view(padded, (5, 5), axis=(1, 2))
    maps = np.einsum("nhwcij,ijco->nhwo", windows, layer["kernel"]) + layer["bias"]
    return sliding_window_view(maps.clip(0), (2, 2), axis=(1, 2))[:, ::2, ::2].max((-1, -2))


@pytest.mark.parametrize("hidden", [(), (7, 5)])
def test_mlp_matches_numpy(hidden):
    apply, weights = with_random_weights(models.mlp, input_shape=(2, 3), classes=4, hidden=hidden)
    assert [layer["bias"].size for layer in weights["layers"].values()] == [*hidden, 4]
    inputs = np.random.default_rng(1).normal(size=(5, 2, 3))
    np.testing.assert_allclose(apply(inputs), dense_layers(weights["layers"], inputs), atol=1e-5)


@pytest.mark.parametrize(("shape", "padding"), [((28, 28, 1), 0), ((9, 14, 3), 2)])
def test_lenet_matches_numpy(shape, padding):
    apply, weights = with_random_weights(models.lenet, input_shape=shape, classes=10)
    images = np.random.default_rng(1).normal(size=(2, *shape))
    maps = convolve_and_pool(weights["first"], images, 2)
    maps = convolve_and_pool(weights["second"], maps, padding)
    expected = dense_layers(weights["head"]["layers"], maps)
    np.testing.assert_allclose(apply(images), expected, rtol=1e-4, atol=1e-3)


def test_lenet_has_the_classic_size():
    _, weights = with_random_weights(models.lenet, input_shape=(28, 28, 1), classes=10)
    assert sum(x.size for x in jax.tree.leaves(weights)) == 61_706


def test_impossible_shapes_are_refused():
    with pytest.raises(UsageError, match=r"have shape \(64,\)"):
        models.lenet(input_shape=(64,), classes=10, rngs=nnx.Rngs(0))
    with pytest.raises(UsageError, match=r"\[8, 0\]"):
        models.mlp(input_shape=(64,), classes=10, rngs=nnx.Rngs(0), hidden=[8, 0])
