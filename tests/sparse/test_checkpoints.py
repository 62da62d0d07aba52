"""Tables in checkpoints and warm starts."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest

import fnpar
from fnpar import sparse
from fnpar.checkpoints import read_snapshot
from fnpar.checkpoints.arrays import pieces
from tests.checkpoints.support import files_limited_to, flip, largest
from tests.sparse.reference import (
    BATCH,
    ROWS,
    arrays,
    batch_of,
    given_step,
    require_equal,
    state_of,
)
from tests.sparse.test_keys import small
from tests.sparse.test_updates import mesh_of

ABSTRACT = {"make": fnpar.TrainState.abstract}


def stepped(state, seed):
    random, is_keyed = np.random.default_rng(seed), state.tables["t"].table.rows is None
    return given_step(state, batch_of(random.integers(0, 900, BATCH), random, keyed=is_keyed))[0]


def contents(state):
    return state.tables["t"].to_numpy(), state.tables["t"].updates


@pytest.fixture(scope="module", params=[ROWS, small()], ids=["rows", "keys"])
def saved(request, tmp_path_factory):
    """A folder, its table, and the contents at the saved step and at the next."""
    folder, state = tmp_path_factory.mktemp("run"), stepped(stepped(state_of(request.param), 0), 1)
    with pytest.MonkeyPatch.context() as patch, fnpar.Checkpointer(folder) as checkpoints:
        patch.setattr(pieces, "_PIECE_BYTES", 1000)
        checkpoints.save(state)
        then = arrays(contents(state))
        later = arrays(contents(stepped(state, 2)))  # It overwrites what is being saved.
    return folder, request.param, then, later


# Its files are alike for both kinds of table.
of_rows = pytest.mark.parametrize("saved", [ROWS], ids=["rows"], indirect=True, scope="module")


def test_a_run_goes_on_bit_for_bit(saved, monkeypatch):
    folder, table, _, later = saved
    monkeypatch.setattr(pieces, "_PIECE_BYTES", 7000)
    with fnpar.Checkpointer(folder) as checkpoints:
        state = checkpoints.restore(template := state_of(table), donate=True)
    assert template.tables["t"].stored.values.is_deleted()
    require_equal(contents(stepped(state, 2)), later)


@pytest.mark.parametrize(("devices", "axes"), [(1, {}), (12, {"model": 2})], ids=str)
def test_a_table_restores_on_other_devices_and_replicas(saved, devices, axes):
    folder, table, then, _ = saved
    template = state_of(table, mesh=mesh_of(devices, **axes), replicas=6, **ABSTRACT)
    with fnpar.Checkpointer(folder) as checkpoints:
        state = checkpoints.restore(template, resize=True)
    require_equal(contents(state), then)
    assert len(state.tables["t"].stored.values.addressable_shards) == devices


def test_a_snapshot_reads_the_weights_alone(saved):
    folder, table, ((ids, rows, _)), _ = saved
    found = read_snapshot(folder, lambda _: state_of(table, 1, **ABSTRACT), weights_only=True)
    restored = found.state.tables["t"]
    assert not any(isinstance(x, jax.Array) for x in jax.tree.leaves(restored.stored.optimizer))
    np.testing.assert_array_equal(jax.jit(table.lookup)(restored.weights, sparse.keys(ids)), rows)
    smaller = {"rows" if table.rows else "capacity": table.size // 2}
    for change in (smaller, {"width": 2}):
        with pytest.raises(fnpar.UsageError, match=f"values_of_{table.size}.* are not those of"):
            dataclasses.replace(table, **change).lookup(restored.weights, [1])


@of_rows
def test_a_table_of_another_size_is_refused(saved):
    folder, table, *_ = saved
    other = dataclasses.replace(table, **{"rows" if table.rows else "capacity": table.size + 1})
    message = rf"(?s)\[{table.size}, 3\] saved, float32\[{other.size}, 3\] here.*cannot grow"
    with pytest.raises(fnpar.UsageError, match=message), fnpar.Checkpointer(folder) as checkpoints:
        checkpoints.restore(state_of(other, **ABSTRACT))
    with pytest.raises(fnpar.UsageError, match=message):
        fnpar.warm_start(state_of(other), folder)


@of_rows
def test_a_flipped_bit_in_a_table_is_found(saved):
    folder, table, *_ = saved
    sound = (file := min(folder.glob("*/tables/*/*.npy"))).read_bytes()
    file.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    with pytest.raises(fnpar.UsageError, match=f"{file.name} does not match its checksum"):
        read_snapshot(folder, lambda _: state_of(table, **ABSTRACT))
    file.write_bytes(sound)


def test_a_warm_start_takes_the_rows_and_on_request_their_optimizer(saved):
    folder, table, then, later = saved
    state = fnpar.warm_start(state_of(table), folder, optimizer=True, step=True, donate=True)
    require_equal(contents(stepped(state, 2)), later)
    state = fnpar.warm_start(state_of(table), folder)
    require_equal(contents(state), [*then[:2], 0])
    assert not any(x.any() for x in arrays(state.tables["t"].stored.optimizer))
    assert table.rows or np.max(state.tables["t"].stored.seen) == 0
    renamed = dataclasses.replace(state, tables={"u": state.tables["t"]})
    with pytest.raises(fnpar.UsageError, match="exactly one table named 'u'"):
        fnpar.warm_start(renamed, folder)


@of_rows
def test_a_renamed_step_warm_starts_from_what_is_sound_in_it(saved, tmp_path):
    folder, table, then, _ = saved
    copy, fresh = shutil.copytree(folder / "2", tmp_path / "best"), state_of(table)
    require_equal(contents(fnpar.warm_start(fresh, copy)), [*then[:2], 0])
    flip(file := largest(copy / "tables"))
    with pytest.raises(fnpar.UsageError, match=f"best is damaged: .*{file.name} does not match"):
        fnpar.warm_start(fresh, copy)
    file.unlink()
    with pytest.raises(fnpar.UsageError, match=f"{file.name} is missing"):
        fnpar.warm_start(fresh, copy)
    assert (fnpar.warm_start(fresh, copy, tables=False).params["w"] < 1).all()


def test_a_failed_write_of_a_table_is_told_and_leaves_no_step(tmp_path):
    with fnpar.Checkpointer(tmp_path) as checkpoints, files_limited_to(10_000):
        checkpoints.save(state_of(ROWS))
        with pytest.raises(OSError, match=r"save step 0 .*too large"):
            checkpoints.wait()
        assert checkpoints.steps() == []
