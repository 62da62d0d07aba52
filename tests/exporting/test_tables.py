"""Sparse tables in an export."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import fnpar
from fnpar import sparse
from tests.exporting.test_writing import load
from tests.loop import toy
from tests.replicas import mesh_of
from tests.sweeps import slow

WHOLE = np.random.default_rng(0).normal(size=(21, 8)).astype(np.float32)
ITEMS = sparse.Table(rows=21, width=8, optimizer=sparse.adam(0.1), init=WHOLE)


@pytest.fixture(scope="module")
def tables():
    others = {
        "absent": sparse.Table(rows=2, width=1, optimizer=sparse.sgd(1), init=np.ones((2, 1))),
        "items": ITEMS,
    }
    return fnpar.TrainState.create(WHOLE, toy.MEAN, mesh=mesh_of(2), tables=others).tables


WAYS = {
    "plain": lambda lookup, x: lookup(x),
    "a loop": lambda lookup, x: jax.lax.map(jax.jit(lookup), x.T).swapaxes(0, 1),
    "one by one": lambda lookup, x: lookup(x.reshape(len(x), -1)),
    "a map": lambda lookup, x: jax.vmap(lookup)(x),
    "a branch": lambda lookup, x: jax.lax.cond(x[0, 0] > 0, lookup, jax.checkpoint(lookup), x),
}


@pytest.mark.parametrize("way", ["one by one", *slow("plain", "a loop", "a map", "a branch")])
def test_a_row_number_out_of_range_is_named_however_it_is_computed(cli, tables, way):
    """The outputs are integers, in which no NaN would show."""

    def forward(tables, x):
        def lookup(x):
            return tables["items"].lookup(sparse.bags(x[..., None] - 1, padding=-1))

        def halved(rows):  # In a loop whose length differs between examples.
            return jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, rows)

        return jax.vmap(halved)(WAYS[way](lookup, x)).argmax(-1)

    fnpar.export(forward, tables, np.int32([[1, 1]]), "model")
    model, good = load("model"), np.array([[21, 1], [8, 0]])
    expected = np.where(good, WHOLE[good - 1].argmax(-1), 0)
    np.testing.assert_array_equal(model(good), expected)
    for stray in (21, -2):
        np.save("x.npy", bad := np.array([[3, 4], [0, stray + 1]]))
        with pytest.raises(ValueError, match=f"'items' has no row {stray}"):
            model(bad)
    code, out, error = cli("predict", "model", "x.npy")
    assert (code, out) == (2, "")
    assert "'items' has the rows 0 to 20, but was given the id -2" in error
    with pytest.raises(ValueError, match=f"cut the input {2**32 + 1}"):
        model(np.array([[2**32 + 1, 1]]))


def test_the_weights_have_no_optimizers_state_and_serve_again(tmp_path, tables):
    fnpar.export(lambda w, x: w.lookup(x), tables["items"], np.int32([0]), tmp_path)
    stored = load_file(tmp_path / "weights.safetensors")
    assert sum(x.size for x in stored.values()) < 1.1 * WHOLE.size
    weights = {name.removeprefix("weights."): x for name, x in stored.items()}
    rows = jax.jit(tables["items"].table.lookup)(weights, np.int32([20, 0, 21]))
    np.testing.assert_array_equal(rows, [*WHOLE[[20, 0]], [np.nan] * 8])
    with pytest.raises(sparse.OutOfRange, match="rows 0 to 20, but was given the id 21"):
        tables["items"].table.lookup(weights, [21])
