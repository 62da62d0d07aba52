import gzip
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnpar import UsageError, data
from fnpar.data import describe, read_inputs


@given(st.binary(min_size=40, max_size=300), st.integers(1, 9), st.floats(0.01, 0.5))
def test_rows_are_the_files_bytes_and_the_tail_is_held_out(
    tmp_path_factory, content, context, share
):
    path = tmp_path_factory.mktemp("text") / "file"
    path.write_bytes(content)
    dataset = data.text(path=path, context=context, validation_fraction=share, encoding="bytes")
    boundary = len(content) - max(int(share * len(content)), context + 1)
    for split, part in (
        (dataset.train, content[:boundary]),
        (dataset.validation, content[boundary:]),
    ):
        inputs, labels = split["inputs"].tobytes(), split["labels"].tobytes()
        assert (inputs, labels) == (part[: len(inputs)], part[1 : len(inputs) + 1])
        assert 1 <= len(part) - len(inputs) <= context
    assert (dataset.input_shape, dataset.classes) == ((context,), 256)


def test_a_large_file_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr("fnpar.data._text.corpora.CHUNK_BYTES", 2**14)
    monkeypatch.setattr("fnpar.data._text.cache.CHUNK_BYTES", 2**14)
    (tmp_path / "large").write_bytes("aé\n".encode() * 2**20)
    tracemalloc.start()
    try:
        dataset = data.text(path=tmp_path / "large", context=1024, validation_fraction=0.5)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    assert dataset.train["inputs"].shape == (2**11 - 1, 1024)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("absent", {}, "Cannot read .*absent"),
        ("/dev/null", {}, "not a regular file"),
        ("*.txt", {}, "no file in"),
        ("empty", {}, "has 0 bytes"),
        ("short", {"context": 5}, "has 11 bytes"),
        ("unmarked", {}, 'line 1 has a NUL .* UTF-16 .*"bytes" takes'),
        ("short", {"tokenizer": "./absent"}, "Cannot read absent"),
        ("short", {"tokenizer": __file__}, "is not a tokenizer"),
        ("short", {"context": 0}, "1 or more"),
        ("short", {"validation_fraction": 1}, "between 0 and 1"),
    ],
)
def test_mistakes(tmp_path, name, options, message):
    (tmp_path / "empty").touch()
    (tmp_path / "unmarked").write_text("hello world", encoding="utf-16-le")
    (tmp_path / "short").write_text("hello world")
    with pytest.raises(UsageError, match=message):
        data.text(path=tmp_path / name, **options)


POEM = "Ça va — “bien”.\nA second line.\n" * 3


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (POEM.encode("utf-8-sig"), None),
        (POEM.encode("utf-16"), None),
        (POEM.encode("cp1252"), None),
        (POEM.replace("\n", "\r\n").encode(), None),
        (gzip.compress(POEM.encode()), None),
        (POEM.encode("utf-16-be"), "utf-16-be"),
    ],
    ids=["BOM", "UTF-16", "Windows-1252", "CRLF", "gzip", "named"],
)
def test_text_is_read_as_utf8_however_it_was_saved(tmp_path, content, encoding):
    (path := tmp_path / "a").write_bytes(content)
    dataset = data.text(path=path, context=7, encoding=encoding, validation_path=path)
    clean = POEM.encode()
    assert dataset.train["inputs"].tobytes() == clean[: (len(clean) - 1) // 7 * 7]
    assert (
        read_inputs(path, describe(dataset)).tobytes() == clean[: len(clean) // 7 * 7] + clean[-7:]
    )


def test_a_tokenizer_travels_in_the_description_and_cuts_nothing_off(tmp_path):
    definition = {
        "version": "1.0",
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "to": 1, "be": 2}, "unk_token": "?"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    (path := tmp_path / "a").write_text("to be or\n" * 5)
    dataset = data.text(path=path, context=3, tokenizer=tmp_path)
    assert (dataset.train["labels"].tolist(), dataset.classes) == ([[2, 0, 1]] * 3, 3)
    (tmp_path / "tokenizer.json").unlink()
    assert read_inputs(path, describe(dataset)).tolist() == [[1, 2, 0]] * 5
    np.save(tmp_path / "rows.npy", [[2, 1, 0]])
    assert read_inputs(tmp_path / "rows.npy", describe(dataset)).tolist() == [[2, 1, 0]]
    path.write_text("to be")
    with pytest.raises(UsageError, match="has 2 tokens, but the model reads 3"):
        read_inputs(path, describe(dataset))


def test_gpt2s_tokens_do_not_depend_on_the_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("fnpar.data._text.tokenizers._PIECE", 5)
    (path := tmp_path / "a").write_text("Hello, my dog is cute\n" * 9)
    dataset = data.text(path=path, context=7, tokenizer="distilbert/distilgpt2")
    assert dataset.train["inputs"].tolist() == [[15496, 11, 616, 3290, 318, 13779, 198]] * 7
    assert dataset.classes == 50257


@pytest.mark.parametrize("dtype", ["uint16", "int64", ">u4"])
def test_token_files(tmp_path, dtype):
    values, path = np.arange(40, dtype=dtype) * 1000, tmp_path / "t.npy"
    if dtype == ">u4":
        np.save(path, values.astype(dtype))
        dataset = data.tokens(path=path, context=4)
    else:
        values.tofile(path := tmp_path / "t.bin")
        dataset = data.tokens(path=path, context=4, dtype=dtype)
    expected = values[:32].astype(np.int32).reshape(8, 4)
    np.testing.assert_array_equal(dataset.train["inputs"], expected, strict=True)
    np.testing.assert_array_equal(dataset.validation["labels"], [values[36:]])
    assert dataset.classes == 39001
    np.save(tmp_path / "rows.npy", expected)
    np.testing.assert_array_equal(read_inputs(tmp_path / "rows.npy", describe(dataset)), expected)
    np.testing.assert_array_equal(read_inputs(path, describe(dataset)).ravel(), values)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("t.bin", {}, "set dtype"),
        ("t.bin", {"dtype": "uint32"}, "not a whole number of uint32"),
        ("t.bin", {"dtype": "uint16", "classes": 30}, "Token 30 of .* is 30"),
        ("t.npy", {}, "one vector of integers"),
    ],
)
def test_mistakes_in_token_files(tmp_path, name, options, message):
    np.arange(41, dtype="<u2").tofile(tmp_path / "t.bin")
    np.save(tmp_path / "t.npy", np.arange(41.0))
    with pytest.raises(UsageError, match=message):
        data.tokens(path=tmp_path / name, context=4, **options)
