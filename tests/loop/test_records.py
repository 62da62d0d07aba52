import collections
import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from jax.sharding import NamedSharding, PartitionSpec

from fnpar import UsageError
from fnpar.loop.consistency import check_drift, tree_sha256
from fnpar.loop.feeds.position import Position
from fnpar.loop.logs import folder, records
from fnpar.loop.logs.journal import Journal
from tests.loop import toy


def test_any_metric_becomes_strict_json():
    pair = collections.namedtuple("Pair", "low high")(np.float32(-np.inf), np.int8(3))
    record = {"a": np.array([1.5, np.nan], jnp.bfloat16), "b": pair, 3: [np.True_, 1j]}
    assert json.dumps(records.plain(record), allow_nan=False) == (
        '{"a": [1.5, null], "b": {"low": null, "high": 3}, "3": [true, "1j"]}'
    )


@pytest.mark.parametrize("local", [True, False], ids=["file", "object"])
def test_a_log_cut_at_any_byte_is_continued_without_repeats(tmp_path, monkeypatch, local):
    for module in (records, folder):
        monkeypatch.setattr(module, "is_local", lambda path: local)
    lines = [json.dumps({"step": step}).encode() + b"\n" for step in range(1, 6)]
    whole, path = b"".join(lines), tmp_path / "metrics.jsonl"
    for cut in range(len(lines[0] + lines[1]), len(whole) + 1):
        path.write_bytes(whole[:cut])
        log = records.MetricsFile(epath.Path(path), resume_at=2)
        for step in (3, 4, 5):
            log.write({"step": step})
        log.close()
        assert path.read_bytes() == whole


def test_a_full_disk_names_the_log(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    log = records.MetricsFile(epath.Path(tmp_path / "metrics.jsonl"), resume_at=0)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*make room.*metrics\.jsonl"):
        log.sync()
    log.close()


def test_starting_over_is_announced(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n')
    Journal(epath.Path(tmp_path), step=0, steps=5, show=True).close()
    assert "attempt's 2 steps; starting from step 0" in capsys.readouterr().err


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    path = epath.Path(tmp_path / "summary.json")
    folder.write_atomically(path, b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        folder.write_atomically(path, b"new")
    assert path.read_bytes() == b"old"


def test_a_newer_position_format_is_refused():
    extra = Position(1, 8).to_extra(50)
    extra["fit"]["format"] += 1
    with pytest.raises(UsageError, match="upgrade fnpar"):
        Position.from_extra(extra, 50)


def test_the_hash_sees_values_names_and_shapes_but_not_devices():
    def digest(name="w", values=(1, 2, 3, 4), devices=1):
        sharding = NamedSharding(toy.mesh_of(devices), PartitionSpec("data"))
        return tree_sha256({name: jax.device_put(np.float32(values), sharding)})

    assert digest() == digest(devices=2)
    others = digest(name="v"), digest(values=(1, 2, 3, 5)), digest(values=[(1, 2), (3, 4)])
    assert len({digest(), *others}) == 4


def test_drift_is_seen_in_every_type_even_where_changes_could_cancel():
    mesh = toy.mesh_of(3)
    sharding = NamedSharding(mesh, PartitionSpec())

    def leaf(usual, odd):
        arrays = jax.device_put([odd, usual, usual], list(mesh.devices))
        return jax.make_array_from_single_device_arrays(usual.shape, sharding, arrays)

    kinds = ["float32", "bfloat16", "complex64", "int8", "bool"]
    usual = {kind: np.array([1, 0, -2]).astype(jnp.dtype(kind)) for kind in kinds}
    sound = {kind: leaf(value, value) for kind, value in usual.items()}
    sound |= jax.device_put({"key": jax.random.key(0), "empty": np.zeros(0, "f4")}, sharding)
    check_drift(sound, mesh, 1)
    for kind, value in usual.items():
        for odd in [value[[1, 0, 2]]] + ([] if kind == "bool" else [-value]):
            with pytest.raises(RuntimeError, match=rf"\['{kind}'\] on device 0 .* 2 of 3"):
                check_drift(sound | {kind: leaf(value, odd)}, mesh, 1)
