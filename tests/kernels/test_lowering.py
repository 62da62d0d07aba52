"""How the operations trace, lower and compile."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnpar import kernels
from fnpar.kernels import Block, library
from tests.kernels.support import assert_is_adasum, block, random_leaves


def every_operation(mine, theirs, kernel):
    blocks = [Block((mine, theirs), (3, mine.shape[1] - 3), jnp.float32)]
    partials = kernels.gram(blocks, kernel=kernel)[None]
    weights = kernels.solve(partials, rows=2, wide=False, kernel=kernel)
    return [
        kernels.weighted_sum(weights, blocks, kernel=kernel)[0],
        kernels.adasum(blocks, kernel=kernel)[0][0],
        kernels.pair(blocks, jnp.array(False), kernel=kernel)[0],
    ]


def lowered(kernel, platform):
    row = jax.ShapeDtypeStruct((1, 50), jnp.float32)
    traced = jax.jit(every_operation, static_argnums=2).trace(row, row, kernel)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.usefixtures("native")
def test_auto_chooses_at_lowering():
    assert "@fnpar_adasum" in lowered("auto", "cpu")
    assert "dot_general" not in lowered("auto", "cpu")
    # No GPU has tried the CUDA kernel here, so "auto" may not use it.
    for text in (lowered("auto", "tpu"), lowered("auto", "cuda"), lowered("xla", "cpu")):
        assert "@fnpar_" not in text
        dots = re.findall(r"stablehlo.dot_general.*", text)
        assert dots
        assert all("precision = [HIGHEST, HIGHEST]" in dot for dot in dots)


@pytest.mark.usefixtures("native")
def test_native_lowers_to_the_cuda_library():
    if isinstance(loaded := library.load("cuda"), library.Unavailable):
        pytest.skip(str(loaded))
    targets = set(re.findall(r"@fnpar_(\w+)", lowered("native", "cuda")))
    assert targets == {"cuda_gram", "cuda_solve", "cuda_weighted_sum", "cuda_adasum"}


@pytest.mark.usefixtures("native")
def test_a_pair_works_in_place_without_a_conditional_or_a_copy():
    def combine(mine, theirs, swapped):
        blocks = [Block((mine, theirs), (10_000,), jnp.bfloat16)]
        return kernels.pair(blocks, swapped, kernel="auto")[0][None]

    row = np.zeros((1, 10_000), np.uint16)
    compiled = jax.jit(combine, donate_argnums=1).lower(row, row, False).compile()
    assert not re.search(r" (conditional|copy|fusion)\(", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 1_000


@pytest.mark.usefixtures("native")
def test_an_eager_call_leaves_the_callers_arrays_alone():
    (leaf,) = random_leaves(2, [30])
    mine, theirs = jnp.asarray(leaf[:1]), jnp.asarray(leaf[1:])
    (result,) = kernels.pair([Block((mine, theirs), (30,), leaf.dtype)], False, kernel="native")
    assert_is_adasum(result, [leaf])
    np.testing.assert_array_equal(theirs, leaf[1:])


@pytest.mark.parametrize(("kernel", "explicit"), [("auto", False), ("auto", True), ("xla", True)])
def test_results_vary_over_the_axes_of_all_operands(kernel, explicit):
    axis_type = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2, 2, 1), ("a", "b", "c"), (axis_type,) * 3, devices=jax.devices()[:4])
    leaves = random_leaves(4, [3, 47])
    rows = np.concatenate(leaves, axis=1)

    @jax.jit
    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(jax.P("a"), jax.P("b")), out_specs=jax.P("a", "b")
    )
    def combine(mine, theirs):
        results = every_operation(mine, theirs, kernel)
        assert all(jax.typeof(x).manual_axis_type.varying == {"a", "b"} for x in results)
        return [x[None, None] for x in results]

    mine = jax.device_put(rows[:2], jax.NamedSharding(mesh, jax.P("a")))
    theirs = jax.device_put(rows[2:], jax.NamedSharding(mesh, jax.P("b")))
    for result in jax.device_get(combine(mine, theirs)):
        for a, b in np.ndindex(2, 2):
            assert_is_adasum(result[a, b], [leaf[[a, 2 + b]] for leaf in leaves])


def test_the_portable_program_does_not_grow_with_the_leaves_of_a_block():
    def lines(copies):
        operand = block(random_leaves(2, sorted([5, 100, 700] * copies)))
        run = jax.jit(functools.partial(kernels.adasum, kernel="xla"))
        return run.lower([operand]).as_text().count("\n")

    assert lines(400) <= 1.1 * lines(100)


ROWS = np.ones((2, 4), np.float32)
GOOD = Block((ROWS,), (4,), np.float32)


@pytest.mark.parametrize(
    ("operation", "operands", "options", "message"),
    [
        ("gram", [[]], {}, "at least one block"),
        ("gram", [[Block((ROWS,), (3,), np.float32)]], {}, r"float32\[2, 4\].*\[rows, 3\]"),
        ("gram", [[Block((ROWS,), (5, -1), np.float32)]], {}, "negative size"),
        ("gram", [[Block((ROWS,), (4,), np.float16)]], {}, r"float16\[rows, 4\] or uint16"),
        ("gram", [[Block((ROWS,), (4,), np.int32)]], {}, "dtype int32"),
        ("gram", [[Block((), (4,), np.float32)]], {}, "no rows"),
        ("gram", [[GOOD, Block((ROWS[:1],), (4,), np.float32)]], {}, "must agree"),
        ("adasum", [[GOOD]], {"group": 0}, "group of 0"),
        ("pair", [[GOOD], False], {}, "two pieces"),
        ("solve", [np.zeros((1, 1, 7), np.uint32)], {"rows": 2, "wide": False}, "leaves, 8"),
        ("weighted_sum", [np.zeros((2, 6), np.uint32), [GOOD]], {}, r"uint32\[1, 6\]"),
    ],
)
def test_operands_that_do_not_fit_are_refused(operation, operands, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(kernels, operation)(*operands, **options, kernel="xla")
