"""Which examples are held out."""

from hypothesis import given
from hypothesis import strategies as st

from fnpar.data._splits import split


def test_the_split_follows_the_published_splitmix64():
    # From 1234567 it starts 6457827717110365317, 3203168211198807973, 9817491932198370423,
    # 4593380528125082431, 16408922859458223821.
    held = [split(5, size / 5, 1234567, "")[1].tolist() for size in (1, 2, 3, 4)]
    assert held == [[1], [1, 3], [0, 1, 3], [0, 1, 2, 3]]


@given(st.integers(2, 300), st.floats(0.001, 0.999), st.integers(0, 2**64 - 1))
def test_every_row_is_in_one_split(count, fraction, seed):
    train, held = split(count, fraction, seed, "")
    assert sorted([*train, *held]) == list(range(count))
    assert 0 < len(held) < count
    assert abs(len(held) - count * fraction) <= 1
