import jax
import numpy as np

from fnpar.data import describe
from fnpar.experiments.building import Task, load_dataset
from fnpar.experiments.config import find_config, parse_config, read_tables


def test_dropout_follows_the_states_key():
    tables = read_tables(find_config("digits"), ["data.name=tests.experiments.own:line"])
    model = {"name": "tests.experiments.own:Normalized", "rate": 0.5}
    config = parse_config(tables | {"model": model})
    task = Task(config, describe(load_dataset(config.data)))
    variables = task.initialize(jax.random.key(0))

    @jax.jit
    def mask(seed):
        return task._assemble(*variables, jax.random.key(seed)).dropout(np.ones(64))

    np.testing.assert_array_equal(mask(0), mask(0))
    assert (mask(0) != mask(1)).any()
