"""Run with `poor_disk.c` preloaded: saves, restores and exports as on a mounted bucket."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import fnpar
from fnpar.exporting import manifest
from tests.checkpoints.support import filled, flip, largest, names, template
from tests.replicas import assert_same_bits


def main(disk):
    jax.config.update("jax_num_cpu_devices", 2)
    shapes = template(extras=np.ones(5000, np.float32))
    states = [filled(shapes, step).replace(extras=filled(shapes, 0).extras) for step in range(4)]
    with fnpar.Checkpointer(disk / "run", keep_last=2) as checkpoints:
        with pytest.warns(RuntimeWarning, match="has no locks"):
            checkpoints.check(shapes)
        for state in states:
            checkpoints.save(state)
        checkpoints.wait()
        flip(largest(disk / "run" / "3"))
        with pytest.warns(RuntimeWarning, match="kept as damaged-3"):
            assert_same_bits(checkpoints.restore(shapes), states[2])
    assert names(disk / "run") == [".lock", "2", "damaged-3"]

    for size in (2, 3):
        fnpar.export(
            lambda w, x: x * w, np.ones(size, "f"), np.ones((1, size), "f"), disk / "model"
        )
        assert manifest.read_verified(disk / "model")["weights"][0]["shape"] == [size]
    assert names(disk / "model") == ["forward.jax", "manifest.json", "weights.safetensors"]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
