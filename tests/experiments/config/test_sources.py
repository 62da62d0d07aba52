import codecs
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnpar import UsageError
from fnpar.experiments.config import load_config, parse_config, sources

DIGITS = sources.find_config("digits")


def load(*overrides, path=DIGITS):
    return load_config(str(path), overrides)


def test_overrides():
    config = load("run.steps=5", "run.seed=1", "run.seed=2", "data.a=x=y", "data.b=[1, 2]")
    assert (config.run.steps, config.run.epochs, config.run.seed) == (5, None, 2)
    assert config.data.arguments == {"a": "x=y", "b": [1, 2]}
    assert load("run.steps=5", "run.epochs=1").run.steps is None
    for text in ("1#2", "1\nother = 2", "", "/a b/c"):
        assert load(f"data.path={text}").data.arguments == {"path": text}


@given(st.sampled_from(["run.epochs", "run.seed", "strategy.outer", "schedule.decay"]), st.text())
def test_any_override_is_refused_or_survives_being_stored(key, text):
    try:
        config = load(f"{key}={text}")
    except UsageError:
        return
    assert parse_config(tomllib.loads(config.to_toml())).to_toml() == config.to_toml()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_as_other_systems_save_it(tmp_path, encoding, newline):
    text = DIGITS.read_text().replace("[data]", "[data]\npath = 'Données'")
    (tmp_path / "c.toml").write_bytes(text.replace("\n", newline).encode(encoding))
    assert load(path=tmp_path / "c.toml") == load("data.path=Données")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (codecs.BOM_UTF16_LE + "[data]".encode("utf-16-le")[:-1], "UTF-16 that is cut short"),
        ("[data]".encode("utf-16-le"), "line 1 has a NUL character"),
        (b"a = 1\nb = '\x81'", "not text in UTF-8: line 2 has the byte 0x81"),
    ],
)
def test_a_file_that_is_not_text_is_refused(content, message):
    with pytest.raises(UsageError, match=message):
        sources.parse_tables(content, "c.toml")


def test_a_file_in_two_encodings_is_refused():
    with pytest.raises(UsageError, match="not text in UTF-8: line 2"):
        sources.parse_tables("# é\n".encode() + "a = 'é'".encode("cp1252"), "c")
