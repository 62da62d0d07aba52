import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnpar import UsageError, data
from fnpar.data import describe, read_inputs
from fnpar.experiments.building.lookups import input_limits

TABLES = [jax.ShapeDtypeStruct((rows, 2), np.float32) for rows in (5, 9)]


@pytest.mark.parametrize(
    ("forward", "limits"),
    [
        (lambda a, b, x: jnp.take(a, x, axis=0) + b[jnp.arange(3)], [5]),
        (lambda a, b, x: jax.checkpoint(lambda t, x: t[x.reshape(-1)])(b, x), [9]),
        (lambda a, b, x: a[x[:, 0]] + b[x[:, 2]], [5, None, 9]),
        (lambda a, b, x: b[x] + a[jnp.unstack(x, axis=1)[1]][:, None], [9, 5, 9]),
        (lambda a, b, x: a[x % 5] + a[x + 1] + a[jnp.where(x < 5, x, 0)], [None]),
        (lambda a, b, x: a.at[x].get(mode="clip") + jnp.take(a, x, 0, fill_value=0), [None]),
    ],
)
def test_the_limits_are_the_rows_of_what_the_inputs_index(forward, limits):
    assert input_limits(forward, TABLES, jax.ShapeDtypeStruct((2, 3), np.int32)) == limits


def test_training_names_a_token_beyond_the_embedding(cli):
    tokens = np.full((20, 6), 3)
    tokens[:, 4] = 89
    np.savez("tags.npz", x=tokens, y=tokens % 4)
    with open("a.toml", "w") as file:
        file.write("""
            data = {name="arrays", path="tags.npz", standardize="none", batch_size_per_replica=8}
            model = {name="transformer", layers=1, width=8, heads=2}
            optimizer = {name="adam", learning_rate=0.001}
            strategy = {name="mean"}
            run = {steps=30}
        """)
    code, _, errors = cli("train", "a.toml")
    assert code == 2
    assert "token number 89 at position 4, but the model's embedding has 4 rows" in errors


def test_predicting_names_one_too(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=[[1, 8], [4, 2], [5, 0]], y=[0, 1, 0])
    description = describe(data.arrays(path=path, standardize="none"))
    assert len(read_inputs(path, description | {"input_limits": [6, None]})) == 3
    with pytest.raises(UsageError, match=r"Example 2 of .* number 5 at position 0, .* has 5 rows"):
        read_inputs(path, description | {"input_limits": [5, 9]})
