"""Comparing what the ranks hold. Real ranks do so in `test_jobs.py`."""

from fnpar.cluster import agreement


def test_agreement_is_trivial():
    agreement.require_same({"seed": "1"})
    assert agreement.broadcast({"a": [1]}) == {"a": [1]}


def test_a_difference_names_the_odd_rank():
    same, odd = {"seed": "0", "jax": "1"}, {"seed": "7", "jax": "1", "extra": "x"}
    assert agreement.describe_difference([same] * 3) is None
    message = agreement.describe_difference([odd, same, same])
    assert "seed is 7 on rank 0, but 0 on ranks 1, 2; extra is x on rank 0" in message
    assert "jax" not in message
