"""Arrays that do not change are written once, and every step is still complete in itself."""

import dataclasses
import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import fnpar
from fnpar.checkpoints import sharing
from tests.checkpoints.support import SGD, files, filled, flip, largest, restore, template
from tests.replicas import assert_same_bits, put

SIZE = 400_000
LARGE = np.ones((SIZE // 400, 100), np.float32)


@functools.cache
def shapes():
    return template(extras={"base": {"w": LARGE}, "ema": LARGE[:100]})


def state_at(step, frozen_at=0):
    state = filled(shapes(), step)
    return state.replace(extras=state.extras | {"base": filled(shapes(), frozen_at).extras["base"]})


def save(checkpoints, state, folder):
    """How many times the size of the large array the save has written."""
    before = {path.stat().st_ino for path in files(folder)}
    with_old = [path.open("rb") for path in files(folder)]  # So that no inode is used again.
    checkpoints.save(state)
    checkpoints.wait()
    new = [path.stat() for path in files(folder) if path.stat().st_ino not in before]
    for file in with_old:
        file.close()
    return sum(status.st_size for status in new) // SIZE


def test_frozen_weights_are_written_once_and_a_step_can_be_copied(tmp_path):
    folder = tmp_path / "run"
    with fnpar.Checkpointer(folder, keep_last=1) as checkpoints:
        assert [save(checkpoints, state_at(step), folder) for step in (1, 2)] == [1, 0]
    with fnpar.Checkpointer(folder, keep_last=1) as checkpoints:
        checkpoints.restore(shapes())
        assert save(checkpoints, state_at(3), folder) == 0
    shutil.copytree(folder / "3", tmp_path / "copy" / "3")
    shutil.rmtree(folder)
    assert_same_bits(restore(tmp_path / "copy", shapes()), state_at(3))
    with ocp.StandardCheckpointer() as orbax:
        assert_same_bits(orbax.restore(tmp_path / "copy/3/state")["extras"], state_at(3).extras)
    flip(largest(tmp_path / "copy"))
    with pytest.raises(fnpar.UsageError, match="does not match its checksum"):
        restore(tmp_path / "copy", shapes())


def test_a_change_of_one_value_or_of_a_file_has_them_written_again(tmp_path):
    def changed(step):
        state = state_at(step)
        values = np.array(state.extras["base"]["w"])
        values[-1, -1] = np.nextafter(values[-1, -1], np.float32(0))
        return state.replace(extras=state.extras | {"base": {"w": values}})

    with fnpar.Checkpointer(tmp_path, keep_last=None) as checkpoints:
        states = [state_at(1), *map(changed, (2, 3, 4))]
        assert [save(checkpoints, state, tmp_path) for state in states] == [1, 1, 1, 0]
        flip(largest(tmp_path / "4"))
        assert save(checkpoints, changed(5), tmp_path) == 1
        for step, state in {1: states[0], 2: states[1], 5: changed(5)}.items():
            assert_same_bits(checkpoints.restore(shapes(), step=step), state)


@pytest.mark.parametrize(
    ("damage", "donate"),
    [(flip, True), (lambda path: shutil.rmtree(path.parents[2]), False)],
    ids=["a bit", "all files"],
)
def test_the_first_state_stands_in_for_damage_that_all_steps_share(tmp_path, damage, donate):
    with fnpar.Checkpointer(tmp_path) as checkpoints:
        for step in (1, 2):
            checkpoints.save(state_at(step))
    for step in ("2",) if damage is flip else ("1", "2"):
        damage(largest(tmp_path / step))
    other = state_at(0, frozen_at=9)
    for useless in (shapes(), other):
        with pytest.raises(fnpar.UsageError, match=r"(?s)No checkpoint.*first state"):
            restore(tmp_path, useless, donate=True)
    assert_same_bits(other, state_at(0, frozen_at=9))

    with fnpar.Checkpointer(tmp_path) as checkpoints:
        with pytest.warns(RuntimeWarning, match="taken from the given state"):
            state = checkpoints.restore(first := state_at(0), donate=donate)
        assert_same_bits(state, state_at(2))
        assert [save(checkpoints, state_at(step), tmp_path) for step in (3, 4)] == [1, 0]
    assert_same_bits(restore(tmp_path, shapes()), state_at(4))
    if not donate:
        state.extras["base"]["w"].delete()
        assert_same_bits(first, state_at(0))


@pytest.mark.parametrize(("replaced", "expected"), [(False, [1, 0, 0]), (True, [1, 1, 0])])
def test_frozen_parameters_are_known_from_a_runs_first_state(tmp_path, replaced, expected):
    like = template(params={"frozen": LARGE, "dense": LARGE[:200]}, strategy=SGD)

    def at(step):
        state = filled(like, step)
        frozen = filled(like, 0).params["frozen"]
        return dataclasses.replace(state, params=state.params | {"frozen": frozen})

    with fnpar.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(filled(like, 9) if replaced else at(0))
        assert [save(checkpoints, at(step), tmp_path) for step in (1, 2, 3)] == expected
        assert_same_bits(checkpoints.restore(like), at(3))


def test_frozen_parameters_that_are_split_beside_some_that_change_in_one_row(tmp_path):
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("data", "model"))
    params = {"frozen": LARGE, "sparse": LARGE[:200], "dense": LARGE[:200]}
    specs = dict.fromkeys(params, P(None, "model"))
    like = fnpar.TrainState.abstract(params, SGD, mesh=mesh, param_specs=specs)
    first, written = filled(like, 0).params, []
    with fnpar.Checkpointer(tmp_path) as checkpoints:
        for step in range(1, 6):
            state, rows = filled(like, step), np.array(first["sparse"])
            rows[-1] = step
            own = {"frozen": first["frozen"], "sparse": put(rows, mesh, None, "model")}
            state = dataclasses.replace(state, params=state.params | own)
            written.append(save(checkpoints, state, tmp_path))
        assert_same_bits(checkpoints.restore(like), state)
    assert written == [1, 1, 1, 0, 0]  # The second save still took "sparse" for frozen.


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int4, jnp.float8_e4m3fn, bool, np.complex64])
def test_a_digest_tells_a_changed_value_from_a_moved_one(dtype):
    mesh = jax.make_mesh((2,), ("data",))
    values = [np.eye(1, 8, k).reshape(2, 4).astype(dtype) for k in (1, 1, 6, 8)]
    digests = sharing._digests(dict(enumerate(put(values, mesh, "data"))), corner=True)
    assert [list(digests.values()).index(x) for x in digests.values()] == [0, 0, 2, 3]
