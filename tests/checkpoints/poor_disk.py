"""Run with `poor_disk.c` preloaded: saves, restores and exports as on a mounted bucket."""

import logging
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import fnpar
from fnpar.exporting import manifest
from tests.checkpoints.support import filled, flip, largest, names, state_at, template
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


def save_without_closing(folder):
    logging.basicConfig()
    (logger := logging.getLogger("absl")).setLevel(logging.INFO)
    checkpoints = fnpar.Checkpointer(folder)
    with pytest.warns(RuntimeWarning, match="has no locks"):
        checkpoints.save(state_at(3))
    checkpoints.restore(state_at(0))
    assert logger.filters == []
    checkpoints.save(state_at(4))
    if (3, 12) <= sys.version_info < (3, 12, 3):  # These start no thread once the program ends.
        checkpoints.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    save_without_closing(Path(sys.argv[1], "unclosed"))
