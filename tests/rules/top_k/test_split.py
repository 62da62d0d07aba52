"""On split leaves top-k sends what it sends of whole ones, and gathers none."""

import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from fnpar import rules
from tests import hlo, reference
from tests.replicas import assert_close
from tests.rules.running import Exchanger, normal
from tests.rules.top_k.reference import sent
from tests.sweeps import slow

MODEL = {"a": 2, "b": 3}
# A shape, its split, whether it is a stack, and its tile for chunk=64.
LEAVES = {
    "whole tiles": ((16, 24), P("a", "b"), False, (8, 8)),
    "tiles across shards": ((24, 16), P("a"), False, (8, 8)),
    "across both axes, and padded": ((14, 39), P("a", "b"), False, (7, 8)),
    "two axes on a dimension": ((8, 24), P(None, ("b", "a")), False, (8, 8)),
    "split layers": ((2, 18, 16), P("a", "b"), True, (1, 6, 8)),
    "a vector": ((126,), P("a"), False, (63,)),
    "not split": ((9, 7), P(), False, (9, 7)),
}
FEW = ["across both axes, and padded", "split layers"]


def tied(seed, shape):
    """Mostly equal magnitudes, with more zeros in some places than a tile holds back."""
    x = np.round(normal(seed, 4, *shape))
    x[1].reshape(-1)[: x[1].size // 2] = 0
    return x


@pytest.mark.parametrize(
    ("names", "sparsity", "options"),
    [
        (FEW[:1], 0.875, {"chunk": 64}),
        *slow(
            (list(LEAVES), 0.875, {"chunk": 64}),
            (list(LEAVES), 0.9375, {"chunk": 64, "bits": 2, "combine": "adasum"}),
            (list(LEAVES), 0.96875, {}),
            (FEW, 0.875, {"combine": "adasum"}),
            (FEW, 0.25, {}),
            (FEW, 0.25, {"chunk": 64, "combine": "adasum"}),
        ),
    ],
)
def test_split_leaves_against_numpy(names, sparsity, options):
    shapes, specs, marks, tiles = zip(*map(LEAVES.get, names), strict=True)
    rule = rules.top_k(sparsity, min_size=0, stacked=list(marks), **options)
    inputs = [[tied(step, shape) for shape in shapes] for step in range(2)]
    exchange, held = Exchanger(rule, inputs[0], 2, specs=list(specs), model=MODEL), {}
    for tree in inputs:
        for i, (x, result) in enumerate(zip(tree, exchange(tree), strict=True)):
            tile = tiles[i] if "chunk" in options else (1,) * marks[i] + shapes[i][marks[i] :]
            k, x = int(np.prod(tile) * (1 - sparsity)), held.get(i, 0) + x.astype(float)
            rows = np.stack([sent(row, tile, k, options.get("bits")) for row in x])
            held[i], expected = x - rows, rows.mean(0)
            if "combine" in options:
                layers = rows.swapaxes(0, 1) if marks[i] else rows[None]
                expected = np.reshape(list(map(reference.adasum, layers)), shapes[i])
            assert_close(result, expected)
            assert_close(exchange.state.leaves[str(i)].residual.value, held[i])


@pytest.mark.parametrize(
    ("shape", "options", "is_alone"),
    [
        ((512, 384), {"chunk": 4096, "bits": 2}, True),
        ((512, 384), {}, False),
        *slow(((576, 384), {"chunk": 4096}, False), ((512, 384), {"combine": "adasum"}, False)),
    ],
)
def test_no_collective_moves_as_much_as_a_shard(shape, options, is_alone):
    x = np.zeros((2, *shape), np.float32)
    exchange = Exchanger(rules.top_k(255 / 256, **options), x, 2, specs=P("a", "b"), model=MODEL)
    text = exchange.compiled_text(x)
    assert max(size for _, size, _ in hlo.collectives(text)) < x[0].nbytes / 6 / 8
    assert (len(hlo.collectives(text)) == 1) == is_alone
    assert f"{shape[0]},{shape[1]}]" not in text
    assert f"{np.prod(shape)}]" not in text
