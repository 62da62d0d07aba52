import jax
import numpy as np
import pytest

from tests.launching import on_two_ranks
from tests.sparse.two_ranks import results, train


@pytest.mark.slow
def test_two_processes_take_over_a_run_from_one_and_hand_it_back(tmp_path):
    one = jax.devices()[:1]
    train(tmp_path / "run", 2, one)
    output = on_two_ranks("tests.sparse.two_ranks", tmp_path)
    assert output.count("was given the id 1,001") == 2
    expected = results(train(tmp_path / "alone", 5, one))
    found = [dict(np.load(tmp_path / f"rank{rank}.npz")) for rank in (0, 1)]
    for theirs in (*found, results(train(tmp_path / "run", 5, one))):
        np.testing.assert_array_equal(theirs["keys"], expected["keys"])
        for name in ("rows", "all", "loss"):
            np.testing.assert_allclose(theirs[name], expected[name], atol=1e-6)
