"""The CPU kernel's promises: the same bits everywhere, no deadlock, and checked arguments."""

import shutil
import subprocess

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fnpar import kernels
from fnpar.kernels import library
from fnpar.kernels.blocks import DTYPES
from tests.kernels.support import (
    NATIVE_SOURCES,
    assert_is_adasum,
    awkward_leaves,
    bits,
    block,
    random_leaves,
)

pytestmark = pytest.mark.usefixtures("native")


def adasum_bits(leaves, **configuration):
    library.configure(**configuration)
    with jax.enable_x64():
        return bits(kernels.adasum([block([leaf]) for leaf in leaves], kernel="native"))


@pytest.mark.parametrize("rows", [2, 5, 6, 15])
def test_bits_ignore_the_vector_path_and_the_threads(rows):
    leaves = awkward_leaves(rows, 300_000 // rows + 13)
    expected = adasum_bits(leaves, vector_path="baseline", threads=1)
    for result, leaf in zip(expected, leaves, strict=True):
        assert_is_adasum(np.frombuffer(result, leaf.dtype), [leaf])
    for path in library.vector_paths():
        for threads in (1, 2, 7):
            assert adasum_bits(leaves, vector_path=path, threads=threads) == expected, path


@pytest.mark.parametrize("dtype", DTYPES[1:3], ids=str)
def test_every_16_bit_value_is_read_and_rounded_like_numpy(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        values = values[np.isfinite(values.astype(np.float32))][None]
        for weight in (1.0, 1.5, 2.0**-3, 1 + 2.0**-11):
            expected = (values.astype(np.float64) * weight).astype(np.float32).astype(dtype)
            words = np.append(np.array([weight]).view(np.uint32), np.uint32(0))[None]
            for path in library.vector_paths():
                library.configure(vector_path=path)
                ours = kernels.weighted_sum(words, [block([values])], kernel="native")
                assert bits(ours) == bits(expected), (path, weight)


def test_an_unknown_vector_path_is_refused():
    with pytest.raises(ValueError, match=r"'mmx'.*baseline"):
        library.configure(vector_path="mmx")


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs an AArch64 cross compiler and qemu",
)
def test_an_arm_processor_gets_the_same_bits(tmp_path):
    flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-DFNPAR_NEON", "-static", "-pthread"]
    source = __file__.replace("test_cpu.py", "driver.cc")
    command = ["aarch64-linux-gnu-g++", *flags, f"-I{NATIVE_SOURCES}", source, "-o", "driver"]
    subprocess.run(command, check=True, cwd=tmp_path)
    for rows in (2, 5, 6, 15):
        size = 300_000 // rows + 13
        leaves = awkward_leaves(rows, size)
        for path in ("neon", "baseline"):
            command = ["qemu-aarch64", tmp_path / "driver", path, str(rows), str(size)]
            theirs = subprocess.check_output(command, input=b"".join(bits(leaves)))
            assert theirs == b"".join(adasum_bits(leaves)), (rows, path)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    rows=st.integers(1, 70),
    sizes=st.lists(
        st.integers(0, 70) | st.sampled_from([8191, 8192, 8193]), min_size=1, max_size=5
    ),
    dtype=st.sampled_from(DTYPES[:3]),
)
def test_any_shape_matches_numpy(rows, sizes, dtype):
    leaves = random_leaves(rows, sizes, dtype)
    (result,) = kernels.adasum([block(leaves, cuts=[rows // 2])], kernel="native")
    assert_is_adasum(np.asarray(result)[0], leaves)


def test_all_devices_may_call_at_once_and_ask_for_every_thread():
    library.configure(threads=64)
    leaves = random_leaves(2, [400_000])
    combine = jax.shard_map(
        lambda x: kernels.adasum([kernels.Block((x,), (400_000,), x.dtype)], kernel="native")[0],
        mesh=jax.sharding.Mesh(jax.devices(), ("device",)),
        in_specs=jax.P(),
        out_specs=jax.P("device"),
        check_vma=False,
    )
    results = np.concatenate([jax.jit(combine)(leaves[0]) for _ in range(3)])
    assert (results == results[0]).all()
    assert_is_adasum(results[0], leaves)


def test_partials_from_a_peer_on_the_portable_path_give_nan_not_a_wrong_number():
    blocks = [block(random_leaves(2, [9]))]
    partials = np.stack([kernels.gram(blocks, kernel=kernel) for kernel in ("native", "xla")])
    weights = kernels.solve(partials, rows=2, wide=False, kernel="native")
    assert np.isnan(kernels.weighted_sum(weights, blocks, kernel="native")[0]).all()


ROWS, WORDS = np.ones((2, 4), np.float32), np.ones((1, 1, 8), np.uint32)


@pytest.mark.parametrize(
    ("name", "operands", "result", "attributes", "message"),
    [
        ("adasum", [ROWS], ROWS[:1], {"layout": [0, 1, 5], "group": 2}, "piece's shape"),
        ("adasum", [ROWS], ROWS[:1], {"layout": [0, 2, 5, -1], "group": 2}, "size is out of range"),
        ("adasum", [ROWS], ROWS[:1], {"layout": [0, 3, 4], "group": 2}, "cut short"),
        ("adasum", [ROWS], ROWS[:1], {"layout": [9, 1, 4], "group": 2}, "unknown format"),
        ("adasum", [ROWS], ROWS[:1], {"layout": [1, 1, 4], "group": 2}, "wrong dtype"),
        ("adasum", [ROWS], ROWS[:1], {"layout": [0, 1, 4], "group": 3}, "group is out of range"),
        ("adasum", [ROWS], ROWS[:1], {"layout": [0, 1, 4], "group": 1}, "wrong shape"),
        ("gram", [ROWS], WORDS[0], {"layout": [0, 1, 4] * 2}, "number of pieces"),
        ("gram", [ROWS, ROWS[:1]], WORDS[0], {"layout": [0, 1, 4] * 2}, "number of rows"),
        ("gram", [ROWS], WORDS[0, :, 1:], {"layout": [0, 1, 4]}, "wrong shape or dtype"),
        ("solve", [WORDS], WORDS[0], {"rows": 3}, "partials do not match"),
        ("weighted_sum", [WORDS[0], ROWS], ROWS[:1], {"layout": [0, 1, 4]}, "weights do not match"),
        ("cut", [ROWS], ROWS[None, :1], {"start": 0}, "do not match the rows"),
        ("cut", [ROWS], ROWS[None, :, :2], {"start": 3}, "columns are out of range"),
        ("cut", [ROWS], ROWS[None].astype(np.float16), {"start": 0}, "wrong shape or dtype"),
    ],
)
def test_handlers_refuse_bad_arguments(name, operands, result, attributes, message):
    call = jax.ffi.ffi_call(f"fnpar_{name}", jax.ShapeDtypeStruct(result.shape, result.dtype))
    attributes = {key: np.array(value, np.int64)[()] for key, value in attributes.items()}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"fnpar: .*{message}"):
        call(*operands, **attributes).block_until_ready()
