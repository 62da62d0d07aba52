"""Absurd configs are refused before they take time or memory."""

from pathlib import Path

import pytest

from fnpar import _toml
from fnpar.experiments.config import find_config
from fnpar.reporting import read_runs

DEEP = "nests tables or lists more than 16 deep"


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("a." * 5000 + "b = 1", DEEP),
        ("[[ " + "'a' . " * 5000 + "b ]]", DEEP),
        ("x = { y = 1, " + '"\\"".' * 5000 + "b = 1 }", DEEP),
        ("x" * 400_000 + " = 1", "There is no key run.xxx"),
        (f"[compare]\nstrategies = {[f's{i}' for i in range(6000)]}", "over 10,000 runs"),
    ],
    ids=["key", "header", "inline", "long key", "sweep"],
)
def test_a_huge_config(cli, ending, message):
    Path("c.toml").write_text(find_config("digits").read_text() + ending)
    code, _, errors = cli("compare", "c.toml")
    assert (code, message in errors, len(errors) < 2000) == (2, True, True), errors[:2000]


def test_a_long_dotted_key_never_reaches_the_parser(tmp_path, monkeypatch):
    assert _toml.loads(f"a.b = {[1.5] * 99} # {'So. ' * 99}") == {"a": {"b": [1.5] * 99}}
    monkeypatch.setattr(_toml, "tomllib", None)
    (tmp_path / "config.toml").write_text("a." * 200_000 + "b = 1")
    assert "config.toml is damaged: a dotted key" in read_runs([tmp_path])[0].notes[0]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train digits --set model.hidden=[100000000,100000000]", "with its gradients needs"),
        ("train digits --set run.steps=1 --set run.replicas=1000000000", "65,536, the limit"),
        ("train digits --set strategy.period=99999999999", "at most 2,147,483,647 steps"),
        ("plan digits --devices 1000000000", "at most 1,048,576"),
        ("plan digits --devices 1 --set model.hidden=[10000000000,10000000000]", "a plan goes up"),
        ("launch -n 2000 -- no-such-program", "1,024 or less"),
    ],
)
def test_absurd_sizes(cli, command, message):
    code, _, errors = cli(*command.split())
    assert (code, message in errors) == (2, True), errors
    assert not Path("runs").exists()


def test_a_very_deep_model_is_judged_by_one_layer(cli):
    Path("deep.toml").write_text("""
data = { name = "text", context = 4, batch_size_per_replica = 1 }
model = { name = "transformer", layers = 1000, width = 65536, heads = 64 }
optimizer = { name = "sgd", learning_rate = 0.1 }
strategy = { name = "mean" }
run = { steps = 1 }
""")
    code, _, errors = cli("train", "deep.toml")
    size = 1000 * (12 * 65536**2 + 13 * 65536) * 4 / 2**30
    assert (code, f"1,000 layers needs {size:,.1f} GiB" in errors) == (2, True), errors
