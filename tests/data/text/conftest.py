import json

import pytest

SPECIAL = ["<s>", "</s>", "<turn>"]
LETTERS = [*SPECIAL, *map(chr, range(32, 127)), "\n", "é"]


def spelt(tokens):
    return "".join("_" if token == -100 else LETTERS[token] for token in tokens)


@pytest.fixture
def letters(tmp_path, monkeypatch):
    """Makes the folder "tok", with a tokenizer of single characters. A test has its own cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FNPAR_CACHE", str(tmp_path / "cache"))

    def write(**settings):
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        definition = {
            "version": "1.0",
            "added_tokens": [
                {"id": i, "content": x, "special": True, **flags} for i, x in enumerate(SPECIAL)
            ],
            "decoder": {"type": "Fuse"},
            "model": {"type": "BPE", "vocab": {x: i for i, x in enumerate(LETTERS)}, "merges": []},
        }
        (folder := tmp_path / "tok").mkdir(exist_ok=True)
        (folder / "tokenizer.json").write_text(json.dumps(definition))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    write()
    return write
