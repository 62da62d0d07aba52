import gzip
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from fnpar import UsageError
from fnpar.data._arrays.files import read_array

CODES = {"uint8": 8, "int8": 9, "int16": 11, "int32": 12, "float32": 13, "float64": 14}


def header(code, *shape):
    return bytes([0, 0, code, len(shape)]) + struct.pack(f">{len(shape)}I", *shape)


def encode(array):
    body = array.astype(array.dtype.newbyteorder(">")).tobytes()
    return header(CODES[array.dtype.name], *array.shape) + body


def test_reads_big_endian_values_in_row_major_order(tmp_path):
    (tmp_path / "a").write_bytes(bytes.fromhex("00000b02 00000002 00000002 0001 0100 ffff 0004"))
    array = read_array(tmp_path / "a")
    assert array.tolist() == [[1, 256], [-1, 4]]


@given(
    hnp.arrays(st.sampled_from(list(CODES)), hnp.array_shapes(min_dims=0, min_side=0)),
    st.booleans(),
    st.sampled_from(["a", "a.gz"]),
)
def test_any_array_comes_back_whatever_the_name_says(tmp_path_factory, array, packed, name):
    path = tmp_path_factory.mktemp("idx") / name
    path.write_bytes(gzip.compress(encode(array)) if packed else encode(array))
    stored = array.astype(array.dtype.newbyteorder(">"))
    np.testing.assert_array_equal(read_array(path), stored, strict=True)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_truncation_is_refused(tmp_path, pack):
    content = pack(encode(np.arange(12, dtype=np.int16).reshape(3, 4)))
    for length in range(len(content)):
        (tmp_path / "cut").write_bytes(content[:length])
        with pytest.raises(UsageError, match="cut"):
            read_array(tmp_path / "cut")


def test_no_flipped_bit_in_a_gzip_file_changes_the_values(tmp_path):
    array = np.arange(40, dtype=np.uint8)
    content, refused = gzip.compress(encode(array), mtime=0), 0
    for index in range(len(content)):
        damaged = bytearray(content)
        damaged[index] ^= 1 << index % 8
        (tmp_path / "a").write_bytes(damaged)
        try:
            np.testing.assert_array_equal(read_array(tmp_path / "a"), array)
        except UsageError:
            refused += 1
    assert refused > 40


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("shape", [(60_000, 28, 28), (2**32 - 1,) * 4, (0, *(2**32 - 1,) * 3)])
def test_a_boastful_header_is_refused_without_reserving_memory(tmp_path, pack, shape):
    (tmp_path / "a").write_bytes(pack(header(8, *shape) + bytes(1000)))
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=r"too small to hold|unpacks to more"):
            read_array(tmp_path / "a")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<!DOCTYPE html>", "or IDX file: it starts with b'<!DOCT'"),
        (b"", "is empty"),
        (header(10, 1) + b"\0", "not a .npy, .npz or IDX file"),
        (header(8, 2) + b"\1\2\n", "but more follow"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_array(tmp_path / "a")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match="absent: No such file"):
        read_array(tmp_path / "absent")
