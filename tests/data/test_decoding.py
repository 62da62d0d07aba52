import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fnpar import UsageError
from fnpar.data._decoding import decode, text_parts
from fnpar.data._text import tokenizers


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff")))
@example("é")
@example("a|b\n1|Œ\n2|×\n3|Ελλάδα\n4|─── ✓\n")  # noqa: RUF001
@example("# coding: cp1252\né\n")
def test_unicode_comes_back_however_short_or_odd(encoding, text):
    assert decode(text.encode(encoding), "t") == text


@pytest.mark.parametrize(
    "text", ["é", "x;y\n1;café\n", "€;£\n°;µ\n½;™\n", "a,b\n" * 5000 + "ø"], ids=len
)
def test_windows_1252_comes_back_however_few_its_accents(text):
    assert decode(text.encode("cp1252"), "t") == text


def test_damaged_utf8_is_refused_and_not_garbled(tmp_path):
    (path := tmp_path / "t").write_bytes("déjà vu\ncafé".encode()[:-1])
    with pytest.raises(UsageError, match="not text in UTF-8: line 2 has the byte 0xc3"):
        list(text_parts(path, lambda _: None))


@pytest.mark.parametrize(
    ("text", "saved", "named", "training"),
    [
        ("Łódź", "cp1250", "cp1250", True),
        ("Łódź", "cp1250", "cp1250", False),
        ("Łódź", "utf-8", "cp1250", False),
        ("Łódź", "utf-8-sig", "cp1250", True),
        ("Łódź", "utf-16", "cp1250", True),
        ("Oslo", "utf-16-le", "utf-16-le", False),
        ("Oslo", "utf-8", "utf-16-le", False),
        ("東京", "iso2022_jp", "iso2022_jp", True),
    ],
)
def test_a_named_encoding_settles_what_a_file_leaves_open(text, saved, named, training, caplog):
    assert decode(text.encode(saved), "t", encoding=named, training=training) == text
    assert not caplog.records


@given(st.text("aé \r\n", max_size=60), st.integers(1, 9), st.sampled_from(["utf-8-sig", "cp1252"]))
def test_text_is_the_same_in_parts_of_any_size(tmp_path_factory, text, size, encoding):
    (path := tmp_path_factory.mktemp("text") / "a").write_bytes(text.encode(encoding))
    clean = text.replace("\r\n", "\n").replace("\r", "\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fnpar.data._files.PART_BYTES", size)
        patch.setattr(tokenizers, "_PIECE", 2)
        parts = list(text_parts(path, lambda _: None))
        assert list(tokenizers.pieces(parts)) == list(tokenizers.pieces([clean]))
        assert "".join(tokenizers.pieces(parts)) == clean
