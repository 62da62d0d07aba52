"""An export that is damaged, or that another version wrote."""

import json

import jax
import numpy as np
import pytest

from fnpar.exporting import manifest
from tests.exporting.test_writing import BATCH, linear


def flip(content):
    return content[:-1] + bytes([content[-1] ^ 1])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights.safetensors", flip, "weights.safetensors does not match its checksum"),
        ("forward.jax", lambda content: content[:100], "forward.jax has 100 bytes, not"),
        ("forward.jax", None, "forward.jax is missing"),
        ("manifest.json", None, "has no manifest.json"),
        ("manifest.json", lambda content: content[:100], "manifest.json is not JSON"),
        ("manifest.json", lambda x: x.replace(b'"files"', b'"f"'), "does not list its files"),
        ("manifest.json", lambda x: x.replace(b'at": 1', b'at": 2'), "has format 2, but"),
    ],
)
def test_a_damaged_or_newer_export_is_refused(cli, tmp_path, name, change, message):
    path = linear(tmp_path / "model") / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    np.save("x.npy", BATCH)
    code, out, error = cli("predict", "model", "x.npy")
    assert (code, out) == (2, "")
    assert message in error


@pytest.mark.parametrize(
    "change", [lambda x: x.replace(b"dot_general_v", b"dot_unknown_v"), lambda x: x[:100]]
)
def test_a_program_that_jax_no_longer_reads_names_the_versions(cli, tmp_path, change):
    path = linear(tmp_path / "model") / "forward.jax"
    path.write_bytes(change(path.read_bytes()))
    fields = manifest.read(path.parent)
    fields["files"][path.name] = manifest.measure(path)
    path.with_name("manifest.json").write_text(json.dumps(fields))
    code, _, error = cli("predict", "model", "x.npy")
    assert code == 2
    assert f"which JAX {jax.__version__} wrote" in error
