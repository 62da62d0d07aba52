"""Leaves that hold a layer for each index of their leading axis."""

import jax
import numpy as np
import pytest
from flax import nnx

import fnpar
from fnpar.collectives import adasum, adasum_stacked, stacked_leaves
from tests import reference
from tests.replicas import assert_close, one_copy, replicated
from tests.sweeps import slow

MASK = {"blocks": True, "embed": False}


def model(replicas, layers=3):
    rng = np.random.default_rng(0)

    def leaf(*shape):
        """The replicas agree far more in some layers than in others."""
        common = (rng.normal(size=shape).T * 2 * np.arange(shape[0])).T
        return (common + rng.normal(size=(replicas, *shape))).astype(np.float32)

    blocks = {"empty": leaf(0, 2), "gain": np.abs(leaf(layers)), "w": leaf(layers, 7, 5)}
    return {"blocks": blocks, "embed": leaf(layers, 11)}


def assert_by_layer(result, tree, weights=None, group_size=1):
    weights = np.ones(len(tree["embed"])) if weights is None else weights

    def whole(rows):
        return reference.weighted_adasum(rows, weights, group_size)

    def by_layer(rows):
        return np.reshape([whole(x) for x in rows.swapaxes(0, 1)], rows.shape[1:])

    blocks = jax.tree.map(by_layer, tree["blocks"])
    assert reference.relative_error(blocks["w"], whole(tree["blocks"]["w"])) > 1e-2
    assert_close(result, {"blocks": blocks, "embed": whole(tree["embed"])})


def on_devices(devices, rows, **options):
    def combine(given, names):
        return adasum(given[0], names, weight=given[1], stacked=MASK, **options)

    return replicated(combine, devices, rows)


@pytest.mark.usefixtures("like_a_large_tree")
@pytest.mark.parametrize(
    ("devices", "rows", "group_size", "kernel"),
    [
        *slow((2, 1, 1, "native")),
        (6, 2, 4, "native"),
        *slow((2, 1, 1, "xla"), (6, 2, 4, "xla"), (8, 3, 1, "xla"), (1, 5, 1, "xla")),
        *slow((8, 3, 1, "native"), (3, 7, 1, "native"), (2, 4, 1, "native"), (12, 3, 1, "native")),
    ],
)
def test_on_devices(devices, rows, group_size, kernel):
    tree, weights = model(devices * rows), np.arange(devices * rows, dtype=np.float32) % 5 + 2
    combine = on_devices(devices, rows, group_size=group_size, kernel=kernel, bucket_bytes=400)
    assert_by_layer(one_copy(combine((tree, weights))), tree, weights, group_size)


def test_a_small_tree_is_gathered():
    tree = model(3)
    assert_by_layer(one_copy(on_devices(3, 1)((tree, None))), tree)


@pytest.mark.parametrize("kernel", [*slow("native"), "xla"])
def test_a_function_sees_one_replicas_tree(kernel):
    def mask(tree):
        assert tree["embed"].shape == (3, 11)
        return MASK

    tree = model(4)
    assert_by_layer(adasum_stacked(tree, kernel, stacked=mask), tree)


@pytest.mark.usefixtures("like_a_large_tree")
def test_the_program_does_not_grow_with_the_layers():
    def lines(layers):
        tree = {"blocks": np.zeros((4, layers, 30), np.float32), "embed": np.zeros((4, 30), "f4")}
        return str(jax.make_jaxpr(on_devices(4, 1))((tree, None))).count(" = ")

    assert lines(5) == lines(97)


@pytest.mark.parametrize(
    ("devices", "layers", "kernel"),
    [(4, 6, "xla"), *slow((4, 8, "native"), (2, 3, "native"), (12, 8, "native"), (6, 6, "xla"))],
)
def test_a_large_stack_is_cut_as_it_lies(devices, layers, kernel):
    """Into whole layers or parts of them, which may need filling; 3 rows a device take 2 stages."""
    rng, rows = np.random.default_rng(0), 3 if devices == 12 else 1
    common = rng.normal(size=(layers, 8191)) * np.arange(layers)[:, None]
    x = (common + rng.normal(size=(devices * rows, *common.shape))).astype(np.float32)
    weights = np.arange(len(x), dtype=np.float32) % 5 + 2

    def combine(given, names):
        return adasum(given[0], names, kernel, weight=given[1], stacked=True)

    expected = [reference.weighted_adasum(layer, weights) for layer in x.swapaxes(0, 1)]
    assert_close(list(one_copy(replicated(combine, devices, rows)((x, weights)))), expected)


def test_a_dictionary_fits_flaxs_containers_and_may_name_what_is_empty():
    state = nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    assert stacked_leaves({"kernel": True, "bias": False}, state) == (False, True)
    assert stacked_leaves(lambda x: jax.tree.map(lambda x: x.ndim > 1, x), state) == (False, True)
    assert stacked_leaves({"a": False, "b": np.True_}, {"a": {}, "b": np.ones(2)}) == (True,)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (True, "marks the leaf 'scale', but that is a scalar.*Mark it False"),
        ({"blocks": True}, "says nothing of the leaf 'scale'. Give True or False"),
        ({"block": True, "scale": False}, "has 'block', which the tree lacks"),
        (
            {"blocks": {"w": [True, False]}, "scale": False},
            "has 'blocks/w/0', which the tree lacks",
        ),
        ({"blocks": 1, "scale": False}, "has 1 at 'blocks', which is not a boolean"),
        ("blocks", "has 'blocks' at .the root., which is not a boolean"),
        (lambda tree: None, "says nothing of the leaf 'blocks/w'"),
    ],
)
def test_a_bad_mask_is_refused_with_the_remedy(mask, message):
    tree = {"blocks": {"w": np.ones((4, 2, 3), np.float32)}, "scale": np.ones(4, np.float32)}
    with pytest.raises(fnpar.UsageError, match=message):
        adasum_stacked(tree, stacked=mask)
    with pytest.raises(fnpar.UsageError, match=message):
        jax.vmap(lambda x: adasum(x, "i", stacked=mask), axis_name="i")(tree)
    for wire in (None, "int8"):
        with pytest.raises(fnpar.UsageError, match=message):
            fnpar.rules.adasum(stacked=mask, wire=wire).init(jax.tree.map(lambda x: x[0], tree))
