import jax
import numpy as np
import pytest
from flax import nnx
from numpy.lib.stride_tricks import sliding_window_view

from fnpar import UsageError, models


def windows(x, size, stride, fill=0.0):
    padded = np.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)], constant_values=fill)
    return sliding_window_view(padded, (size, size), axis=(1, 2))[:, ::stride, ::stride]


def reference(weights, x, *, depths, sizes, stem):
    def unit(layer, x, size, stride):
        x = np.tensordot(windows(x, size, stride), layer["conv"]["kernel"], [(4, 5, 3), (0, 1, 2)])
        norm = layer["norm"]
        return (x - norm["mean"]) / np.sqrt(norm["var"] + 1e-5) * norm["scale"] + norm["bias"]

    if stem == "small":
        x = unit(weights["stem"], x, 3, 1).clip(0)
    else:
        x = windows(unit(weights["stem"], x, 7, 2).clip(0), 3, 2, -np.inf).max((-1, -2))
    for index in range(sum(depths)):
        block, stride = weights["blocks"][index], 2 if index in np.cumsum(depths) else 1
        y = x
        for i, size in enumerate(sizes):
            y = y.clip(0) if i else y
            y = unit(block["units"][i], y, size, stride if i == sizes.index(3) else 1)
        x = (y + (x if x.shape == y.shape else unit(block["shortcut"], x, 1, stride))).clip(0)
    return x.mean((1, 2)) @ weights["head"]["kernel"] + weights["head"]["bias"]


@pytest.mark.parametrize(
    ("factory", "size", "depths", "sizes", "stem", "shape"),
    [
        (models.resnet18, 11_689_512, (2, 2, 2, 2), (3, 3), "small", (12, 9, 3)),
        pytest.param(
            models.resnet50,
            25_557_032,
            (3, 4, 6, 3),
            (1, 3, 1),
            "imagenet",
            (40, 35, 3),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_known_size_and_numpys_outputs(factory, size, depths, sizes, stem, shape):
    def draw(path, x):
        noise = random.random(x.shape, np.float32) - 0.5
        if x.ndim > 1:
            return noise * np.float32(3.5 * np.prod(x.shape[:-1]) ** -0.5)
        centered = any(name in jax.tree_util.keystr(path) for name in ("mean", "bias"))
        return noise / 2 + (not centered)

    shapes = jax.eval_shape(
        lambda: factory(input_shape=shape, classes=1000, stem=stem, rngs=nnx.Rngs(0))
    )
    spared = 3 * 64 * (7 * 7 - 3 * 3) if stem == "small" else 0
    assert sum(x.size for x in jax.tree.leaves(nnx.state(shapes, nnx.Param))) == size - spared

    random = np.random.default_rng(0)
    model = jax.tree.map_with_path(draw, shapes)
    model.eval()
    images = random.normal(size=(2, *shape))
    weights = jax.tree.map(np.float64, nnx.to_pure_dict(nnx.state(model)))
    expected = reference(weights, images, depths=depths, sizes=sizes, stem=stem)
    assert np.abs(expected[0] - expected[1]).max() > 1e-3 * np.abs(expected).max()
    outputs = jax.jit(lambda model, images: model(images))(model, images)
    np.testing.assert_allclose(outputs, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_shape": (64,)}, r"have shape \(64,\)"),
        ({"stem": "cifar"}, "'cifar', but must be 'imagenet' or"),
        ({"width": 0}, "width=0"),
    ],
)
def test_mistakes(change, message):
    with pytest.raises(UsageError, match=message):
        models.resnet18(**{"input_shape": (8, 8, 1), "classes": 2, "rngs": nnx.Rngs(0)} | change)
