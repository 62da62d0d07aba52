"""One rank of a real job of two processes, with two devices each."""

import dataclasses
import errno
import os
import signal
import sys
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import fnpar
from fnpar import _compat
from fnpar.checkpoints import absolute, arrays, checksums, paths
from fnpar.cluster import agreement
from tests.checkpoints.support import filled, names, restore, template


def assert_own_shards(state, step):
    expected = filled(template(4), step)
    for ours, theirs in zip(jax.tree.leaves(state), jax.tree.leaves(expected), strict=True):
        assert ours.sharding == theirs.sharding
        for a, b in zip(ours.addressable_shards, theirs.addressable_shards, strict=True):
            assert a.index == b.index
            assert (a.data == b.data).all()


def on_rank_1(module, name, replacement):
    patch = pytest.MonkeyPatch()
    if jax.process_index() == 1:
        patch.setattr(module, name, replacement)
    return patch


def no_space(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def share_frozen_weights(folder):
    large = np.ones(5000, np.float32)
    shapes = template(4, extras={"shared": large, "split": fnpar.PerReplica(large)})
    frozen = filled(shapes, 0).extras
    with fnpar.Checkpointer(folder) as checkpoints:
        for step in (1, 2):
            checkpoints.save(dataclasses.replace(filled(shapes, step), extras=frozen))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(arrays.reading, "_has_own_memory", lambda _: True)
            restored = checkpoints.restore(filled(shapes, 0), donate=True)
    for ours, theirs in zip(*map(jax.tree.leaves, (restored.extras, frozen)), strict=True):
        assert (ours.addressable_data(1) == theirs.addressable_data(1)).all()
    data = list(folder.glob("2/state/*part*/ocdbt.process_1/d/*"))
    assert {path.stat().st_nlink for path in data} == {2}


def agree(folder, locked):
    """Whatever befalls one rank, both have the same outcome. Step 3 is damaged at the start."""
    shapes, rank = template(4), jax.process_index()
    with pytest.raises(fnpar.UsageError, match="Another run"):
        restore(locked, shapes)
    with pytest.raises(fnpar.UsageError, match="4 replicas"):
        restore(folder, template(4, 8))
    patch = on_rank_1(checksums, "check_contents", no_space)
    with pytest.raises(OSError, match="Could not read"):
        restore(locked.with_name("other"), shapes)
    patch.undo()
    with pytest.raises(OSError, match=r"Rank 1 does not see .*3 as rank 0 does.*share the folder"):
        restore(locked.with_name("unshared" if rank else "other"), shapes)

    hosts_own_disk = on_rank_1(paths, "absolute", lambda name: absolute(f"{name}-elsewhere"))
    with pytest.raises(OSError, match=r"rank 1 cannot see what rank 0 wrote.*share the folder"):
        fnpar.Checkpointer(locked.with_name("other")).check()
    hosts_own_disk.undo()
    share_frozen_weights(locked.with_name("frozen"))

    with fnpar.Checkpointer(folder, keep_last=2) as checkpoints:
        checkpoints.check(shapes)
        with warnings.catch_warnings(record=True) as caught:
            assert_own_shards(checkpoints.restore(shapes), 2)
        assert (len(caught), checkpoints.extra) == (1 - rank, {"at": 2})

        with pytest.raises(fnpar.UsageError, match="Rank 1 is saving step 4, and rank 0 step 3"):
            checkpoints.save(filled(shapes, 3 + rank))
        for module, name in ((arrays, "Writer"), (checksums, "measure")):
            patch = on_rank_1(module, name, no_space)
            checkpoints.save(filled(shapes, 3))
            with pytest.raises(OSError, match=r"Could not save step 3.*No space left"):
                checkpoints.wait()
            patch.undo()
            assert agreement.gather(names(folder)) == [[".lock", "1", "2", "damaged-3"]] * 2

        for step in (3, 4):
            checkpoints.save(filled(shapes, step), extra={"rank": rank})
        assert checkpoints.steps() == [3, 4]
        assert_own_shards(checkpoints.restore(shapes), 4)
        assert checkpoints.extra == {"rank": 0}
        assert checkpoints.restore(template(4, 8), resize=True).replicas == 8


def lose_a_rank(folder):
    """Rank 1 is killed in the middle of a save. Rank 0 fails, and must not wait for it for long."""

    def run():
        with fnpar.Checkpointer(folder) as checkpoints:
            checkpoints.restore(template(4))
            checkpoints.save(filled(template(4), 4))
            checkpoints.wait()
            on_rank_1(checksums, "measure", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            checkpoints.save(filled(template(4), 5))
            if jax.process_index() == 1:
                time.sleep(200)
            raise ConnectionError

    with pytest.raises(ConnectionError, match="Step 5 was not saved"):
        run()
    os._exit(0)


if __name__ == "__main__":
    folder, locked, second = map(Path, sys.argv[2:])
    if sys.argv[1] == "fnpar":
        fnpar.init(cpu_devices=2)
        agree(folder, locked)
    else:  # As a program does that knows nothing of fnpar.init.
        jax.config.update("jax_num_cpu_devices", 2)
        address, rank = os.environ["FNPAR_COORDINATOR"], int(os.environ["FNPAR_RANK"])
        jax.distributed.initialize(
            address,
            2,
            rank,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        _compat.start_backends(gloo_host="127.0.0.1")
        agree(folder, locked)
        fnpar.init()  # It may still come, and leaves the job as it is.
        assert not fnpar.should_stop(0)
        lose_a_rank(second)
