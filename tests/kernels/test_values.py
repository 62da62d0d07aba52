"""What the operations compute, on the CPU kernel, the portable path and emulated CUDA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnpar.kernels import Block
from tests import reference
from tests.kernels.support import assert_is_adasum, bits, block, in_three_steps, random_leaves
from tests.sweeps import slow


def whole(ops, leaves):
    """The Adasum of each leaf, all packed in one block."""
    (result,) = ops.adasum([block(leaves)], group=len(leaves[0]))
    return np.split(np.asarray(result)[0], np.cumsum([x.shape[1] for x in leaves])[:-1])


@pytest.mark.parametrize("world", [2, *slow(4), 8])
def test_matches_horovod(ops, world):
    cases = reference.horovod_cases(world)
    for dtype in ("float32", "float16", "float64"):
        chosen = {name: case for name, case in cases.items() if case[0].dtype == dtype}
        with jax.enable_x64(dtype == "float64"):
            results = whole(ops, [inputs.reshape(world, -1) for inputs, _ in chosen.values()])
        for (name, (inputs, expected)), ours in zip(chosen.items(), results, strict=True):
            ours = ours.reshape(expected.shape)
            reference.assert_matches_horovod(name, ours, inputs, expected, ops.name)


def test_a_cancelling_pair_matches_whatever_the_order_of_its_columns(ops):
    inputs, expected = reference.horovod_cases(8)["antiparallel_scaled"]
    rng = np.random.default_rng(0)
    orders = [rng.permutation(len(expected)) for _ in range(30)]
    for order, ours in zip(orders, whole(ops, [inputs[:, x] for x in orders]), strict=True):
        case = "antiparallel_scaled", ours, inputs, expected[order], ops.name
        reference.assert_matches_horovod(*case)


def test_blocks_may_mix_dtypes_wire_formats_and_empty_leaves(ops):
    sizes = {"float32": [0, 3, 0, 61, 1, 0], "bfloat16": [45, 9], "float16": [33], "float64": [5]}
    leaves = [random_leaves(3, sizes, dtype) for dtype, sizes in sizes.items()]
    leaves.append(random_leaves(3, [0]))
    blocks = [block(x, cuts=[2], wire=[index % 2]) for index, x in enumerate(leaves)]
    with jax.enable_x64():
        results = jax.jit(lambda b: in_three_steps(ops, b))(blocks)
    for result, operand, expected in zip(results, blocks, leaves, strict=True):
        assert (result.dtype, result.shape) == (operand.pieces[0].dtype, (operand.columns,))
        assert_is_adasum(result, expected)


@pytest.mark.parametrize(("rows", "group"), [(1, 1), (7, 3), (13, 13), (35, 35)])
def test_each_run_of_rows_is_combined_alone(ops, rows, group):
    leaves = random_leaves(rows, [37])
    (results,) = ops.adasum([block(leaves, wire=[0])], group=group)
    assert results.shape == (-(-rows // group), 37)
    assert results.dtype == np.uint32
    for index, result in enumerate(np.asarray(results)):
        assert_is_adasum(result, [x[index * group : (index + 1) * group] for x in leaves])


@pytest.mark.parametrize("rows", [2, 13, *slow(3, 8, 40)])
def test_rows_that_start_at_multiples_of_sixteen_bytes(ops, rows):
    """On a GPU these take vector loads, up to a tail that does not."""
    sizes = [4101, 3] if rows < 8 else [525, 3]
    leaves = [random_leaves(rows, sizes, dtype) for dtype in ("float32", "bfloat16")]
    results = ops.adasum([block(x) for x in leaves], group=rows)
    for result, expected in zip(results, leaves, strict=True):
        assert_is_adasum(result[0], expected)


def test_long_leaves_at_odd_offsets_among_short_ones(ops):
    leaves = random_leaves(2, [3, 400_001, 0, 70])
    for result, leaf in zip(whole(ops, leaves), leaves, strict=True):
        assert_is_adasum(result, [leaf])


def test_hundreds_of_tiny_leaves(ops):
    leaves = random_leaves(2, sorted([5, 6, 7] * 240))
    assert_is_adasum(ops.adasum([block(leaves)], group=2)[0][0], leaves)


def test_partials_of_slices_add_up_in_any_arrangement_of_leaves(ops):
    leaves = random_leaves(5, [60, 60])
    # Slices of very different size have different exponents in the portable path.
    leaves[0][:, :30] *= 1e6
    leaves[1][2, 30:] = 0
    halves = [[block([x[:, cut] for x in leaves])] for cut in (slice(30), slice(30, 60))]
    partials = np.zeros((1024, 3, 35), np.uint32)
    partials[[7, 1000], :2] = np.stack([ops.gram(half) for half in halves])[:, ::-1]
    weights = np.asarray(ops.solve(partials, rows=5, wide=False))[[1, 0]]
    sums = [np.asarray(ops.weighted_sum(weights, half)[0]) for half in halves]
    assert_is_adasum(np.concatenate([x.reshape(2, 30) for x in sums], axis=1).ravel(), leaves)


def test_partners_get_the_same_bits(ops):
    leaves = [random_leaves(2, [50, 50], dtype) for dtype in ("float32", "bfloat16", "float64")]
    for first, second in leaves:
        second[:, 0] = [np.nan, -np.nan]
        first[1] *= 3
    run = jax.jit(ops.pair)
    with jax.enable_x64():
        lower = run([block(x, cuts=[1], wire=[0, 1]) for x in leaves], False)
        upper = run([block([y[::-1] for y in x], cuts=[1], wire=[0, 1]) for x in leaves], True)
    assert bits(lower) == bits(upper)
    for result, (first, _) in zip(lower, leaves, strict=True):
        assert_is_adasum(np.asarray(result)[:50], [first])


@pytest.mark.parametrize(("rows", "group"), [(7, 3), *slow((13, 13), (35, 35))])
def test_unequal_counts(ops, rows, group):
    leaves = [random_leaves(rows, sizes, seed=len(sizes)) for sizes in ([37, 5], [9])]
    counts = np.random.default_rng(0).integers(1, 100, rows).astype(np.float32)
    results = ops.adasum([block(x) for x in leaves], counts, group=group)
    for result, own in zip(results, leaves, strict=True):
        for index, row in enumerate(np.asarray(result)):
            run = slice(index * group, (index + 1) * group)
            expected = np.concatenate([reference.weighted_adasum(x[run], counts[run]) for x in own])
            assert reference.relative_error(row, expected) < 1e-5


def test_each_leaf_is_solved_with_its_own_counts(ops):
    leaves = random_leaves(3, [20, 20])
    counts = np.array([[5, 1, 9], [2, 7, 3]], np.float32)
    weights = ops.solve(ops.gram([block(leaves)])[None], counts, rows=3, wide=False)
    (result,) = ops.weighted_sum(weights, [block(leaves)])
    expected = np.concatenate(list(map(reference.weighted_adasum, leaves, counts)))
    assert reference.relative_error(result, expected) < 1e-5


def test_partners_of_unequal_counts_get_the_same_bits(ops):
    leaves, counts = random_leaves(2, [50] * 20), np.array([3, 7], np.float32)
    run = jax.jit(ops.pair)
    lower = run([block(leaves, cuts=[1])], False, counts)
    upper = run([block([x[::-1] for x in leaves], cuts=[1])], True, counts[::-1])
    assert bits(lower) == bits(upper)
    expected = np.concatenate([reference.weighted_adasum(x, counts) for x in leaves])
    assert reference.relative_error(lower[0], expected) < 1e-5


def test_edge_cases_stay_within_their_leaves(ops):
    a, b, c = random_leaves(3, [40])[0]
    zero = np.zeros_like(a)
    infinite, missing = (np.where(np.arange(40) == 7, x, a) for x in (np.inf, np.nan))
    rows = {
        "cancelling pair": [0.3 * a, -0.3 * a, b, c],
        "zeros": [zero] * 4,
        "lone row": [zero, zero, zero, a],
        "far apart": [1e30 * a, 1e-30 * b, 1e-30 * c, a],
        "nearly the largest": [x * (1e38 / abs(x).max()) for x in (a, b, a, c)],
        "infinity beside zeros": [infinite, zero, zero, zero],
        "nan": [a, b, c, missing],
    }
    leaves = [np.stack(x).astype(np.float32) for x in rows.values()]
    for name, leaf, result in zip(rows, leaves, whole(ops, leaves), strict=True):
        if np.isfinite(leaf).all():
            assert_is_adasum(result, [leaf])
        else:
            assert np.isnan(result).all(), name


def test_a_remainder_of_rounding_noise_counts_as_zero(ops):
    a, b = random_leaves(2, [1000])[0]
    # The first pair leaves a vector that is too short for its Gram matrix to resolve.
    nearly_opposite = -a
    nearly_opposite[0] = np.nextafter(nearly_opposite[0], 0)
    (result,) = whole(ops, [np.stack([a, nearly_opposite, b])])
    assert reference.relative_error(result, b) < 1e-5


def test_vmap_maps_over_any_operand(ops):
    (mine,), batch = random_leaves(1, [20], seed=1), random_leaves(3, [20])[0]

    def combine(theirs):
        operand = Block((mine, theirs[None]), (20,), mine.dtype)
        return ops.pair([operand], jnp.array(False))[0]

    for result, theirs in zip(np.asarray(jax.jit(jax.vmap(combine))(batch)), batch, strict=True):
        assert_is_adasum(result, [np.stack([mine[0], theirs])])


@pytest.mark.parametrize("rows", [*slow(2), 4])
def test_long_rows_of_extreme_values(ops, rows):
    """The portable path first tries such rows without scaling them."""
    (leaf,) = random_leaves(rows, [5000])
    run = jax.jit(lambda x: ops.adasum([Block((x,), (5000,), x.dtype)], group=rows)[0][0])
    for scale in (1, 1e-15, 1e-17, 1e-21, 1e-30, 1e16, 1e18, 1e30, 0):
        for scales in ([scale] * rows, [scale] + [1] * (rows - 1)):
            scaled = leaf * np.float32(scales)[:, None]
            assert_is_adasum(run(scaled), [scaled])
    for value in (np.nan, np.inf):
        leaf[1, 7] = value
        assert np.isnan(run(leaf)).all()


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2, 3, 4, 5])
def test_millions_of_columns_lose_no_digits(ops, rows):
    leaves = random_leaves(rows, [1 << 22])
    assert_is_adasum(whole(ops, leaves)[0], leaves)
