"""tests/promises restores what 0.1 stored. These are the shapes that its archives lack."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnpar import rules
from fnpar._trees import map_per_replica
from tests.replicas import assert_close
from tests.rules.running import normal
from tests.sweeps import slow

PAIRED, VECTOR = ((2, 3, 1024), (6, 1024)), ((5120,), (1024, 5))


@pytest.mark.parametrize(
    ("shape", "matrix", "level"),
    [(*PAIRED, "across"), (*VECTOR, "within"), *slow((*PAIRED, "within"), (*VECTOR, "across"))],
)
def test_each_owner_gets_the_residuals_of_its_new_columns(shape, matrix, level):
    """Three owners in each of two runs, which lie side by side or take turns."""
    if level == "within":
        rule, leaf = rules.two_level(rules.one_bit(min_size=0), rules.mean(), group_size=3), shape
    else:
        rule = rules.two_level(rules.mean(), rules.one_bit(min_size=0), group_size=2)
        leaf = *shape[:-1], 2 * shape[-1]
    like = map_per_replica(lambda x: np.zeros((6, *x.shape), "f4"), rule.init(jnp.zeros(leaf)))
    (rows, columns), owed = matrix, normal(0, 2, *matrix)
    rooms, width = np.zeros((2, 3, rows, -(-columns // 2)), np.float32), -(-columns // 3)
    for owner in range(3):
        stripe = owed[..., owner * width : (owner + 1) * width]
        rooms[:, owner, :, : stripe.shape[-1]] = stripe
    rooms = (rooms if level == "within" else rooms.swapaxes(0, 1)).reshape(6, rows, -1)
    old = iter([np.int32(1), np.zeros((6, *matrix), np.float32), rooms])
    stored = jax.tree.map(lambda _: next(old), like)

    new = jax.jit(lambda x: rules.upgraded(x, like))(stored)
    halves = list(owed.reshape(2, *shape))
    expected = np.mean(halves, 0) if level == "within" else np.concatenate(halves, -1)
    assert_close(jax.jit(lambda x: rule.residual(jnp.zeros(leaf), x))(new), expected)
