import itertools

import jax
import numpy as np
import pytest
from flax import nnx

from fnpar import UsageError, models

IDS = {"item": np.int32([[0, 2, 2], [1, -1, -1], [-1, -1, -1]]), "user": np.int32([4, -1, 0])}
VALUES = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)


def build(shape, combine="mean"):
    options = {"classes": 2, "embedding_width": 4, "bottom": [3], "top": [5], "rngs": nnx.Rngs(0)}
    model = models.dlrm(input_shape=shape | {"ids": {"user": (), "item": (3,)}}, **options)
    rows = {"user": 5, "item": 3}
    return models.with_embeddings(model, rows=rows, width=4, combine=combine, rngs=nnx.Rngs(1))


def network(weights, x):
    first, second = weights["layers"].values()
    return np.maximum(x @ first["kernel"] + first["bias"], 0) @ second["kernel"] + second["bias"]


@pytest.mark.parametrize(("shape", "combine"), [({"values": (2,)}, "mean"), ({}, "sum")])
def test_the_dense_model_is_the_papers(shape, combine):
    graph, shapes = nnx.split(nnx.eval_shape(lambda: build(shape, combine)))
    random = np.random.default_rng(1)
    params = jax.tree.map(lambda x: random.normal(size=x.shape).astype(np.float32), shapes)
    forward = jax.jit(lambda ids: nnx.merge(graph, params)({"values": VALUES, "ids": ids}))
    weights = jax.tree.map(np.float64, nnx.to_pure_dict(params))
    own = weights["model"]
    for example, outputs in enumerate(forward(IDS)):
        vectors = [network(own["bottom"], VALUES[example]) if shape else own["constant"]]
        for table, ids in zip(weights["embeddings"].values(), IDS.values(), strict=True):
            bag = [x for x in np.ravel(ids[example]) if x != -1]
            vectors.append(table[bag].sum(0) / (max(len(bag), 1) if combine == "mean" else 1))
        pairs = [a @ b for a, b in itertools.combinations(vectors, 2)]
        np.testing.assert_allclose(outputs, network(own["top"], np.r_[vectors[0], pairs]), 1e-4)
    beyond = forward(IDS | {"user": np.int32([5, -2, 4])})
    assert np.isnan(beyond).all(1).tolist() == [True, True, False]


def test_ids_are_not_taken_for_rows_nor_keys_for_row_numbers():
    keys = {"ids": dict.fromkeys(IDS, np.zeros((3, 2), np.uint32))}
    with pytest.raises(UsageError, match="takes row numbers"):
        jax.eval_shape(lambda: build({})(keys))
    with pytest.raises(UsageError, match="look the ids up"):
        jax.eval_shape(lambda: build({}).model(keys))
    with pytest.raises(UsageError, match="needs data with ids"):
        models.dlrm(input_shape=(3,), classes=2, embedding_width=4, rngs=None)
