import contextlib
import itertools
import threading

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh

import fnpar
from fnpar import UsageError
from fnpar.loop.feeds import Position, ShuffledFeed
from fnpar.loop.feeds.batches import read_batches
from fnpar.loop.feeds.shuffled import shuffled_batches
from tests.loop import toy


def stream(examples, batch_size, length, position=0):
    batches = shuffled_batches(examples, batch_size, seed=[0, 7], position=position)
    return list(itertools.islice(itertools.chain.from_iterable(batches), length))


@given(st.integers(1, 30), st.integers(1, 70), st.integers(0, 89))
def test_the_stream_ignores_batch_size_and_starting_point(examples, batch_size, position):
    epochs = position // examples + 6
    whole = stream(examples, 1, epochs * examples)
    assert (np.sort(np.reshape(whole, (epochs, examples))) == np.arange(examples)).all()
    assert stream(examples, batch_size, len(whole) - position, position) == whole[position:]


def test_the_order_is_frozen_so_that_old_runs_resume():
    assert stream(6, 4, 12) == [5, 2, 4, 0, 3, 1, 5, 3, 4, 2, 1, 0]


@given(st.integers(2, 300), st.integers(1, 70), st.integers(0, 700))
def test_a_computed_order_is_one_permutation_after_another(examples, batch_size, position):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fnpar.loop.feeds.shuffled._MOST_LISTED", 1)
        patch.setattr("fnpar.loop.feeds.shuffled._COMPUTED_AT_ONCE", 100)
        whole = stream(examples, 50, 3 * examples)
        assert (np.sort(np.reshape(whole, (3, examples))) == np.arange(examples)).all()
        position %= len(whole)
        assert stream(examples, batch_size, len(whole) - position, position) == whole[position:]


def test_a_trillion_examples_are_shuffled_well_and_in_a_frozen_order():
    examples = 10**12 + 7
    first, later = (np.array(stream(examples, 64, 10_000, x)) for x in (0, 5 * examples))
    assert first[:2].tolist() == [167982922986, 969466926591]
    counts = np.histogram2d(first[:-1], first[1:], 10, [[0, examples]] * 2)[0]
    assert np.square(counts - 100).sum() / 100 < 150  # Chi-squared, with 99 degrees of freedom.
    assert abs(np.corrcoef(first, later)[0, 1]) < 0.04


def test_a_position_of_format_1_keeps_its_listed_order():
    examples, stored = 2**20 + 1, {"format": 1, "step": 1, "examples": 8, "seconds": 0}
    position = Position.from_extra(Position.from_extra({"fit": stored}).to_extra(examples))
    state, sizes = toy.new_state(), {"batch_size_per_replica": 2, "steps": 2, "epochs": None}
    with contextlib.closing(ShuffledFeed(np.arange(examples), state, position, **sizes)) as feed:
        expected = np.random.RandomState([0, 0, 0]).permutation(examples)[8:16]
        np.testing.assert_array_equal(feed.take(), expected)
    assert not Position.from_extra(Position(1, 8).to_extra(examples)).listed


def test_a_global_batch_puts_each_slice_on_its_place_in_the_mesh():
    devices = np.array(jax.devices()[:6])[::-1].reshape(2, 3)
    mesh = Mesh(devices, ("model", "data"))
    assert fnpar.local_rows(6, mesh).tolist() == list(range(6))
    batch = fnpar.global_batch({"x": np.arange(6)}, mesh)["x"]
    held = {shard.device: shard.data.tolist() for shard in batch.addressable_shards}
    assert [held[device] for device in devices.flat] == [[0, 1], [2, 3], [4, 5]] * 2


def test_indivisible_batches_are_refused():
    with pytest.raises(UsageError, match="100 does not split over 8 devices; use 96 or 104"):
        fnpar.local_rows(100, toy.mesh_of(8))
    with pytest.raises(UsageError, match="5 rows do not split over its 2 devices"):
        fnpar.global_batch(np.zeros(5), toy.mesh_of(2))


class Source:
    shape = (100,)

    def __init__(self):
        self.second_read = threading.Event()

    def __getitem__(self, rows):
        if rows[0] == 2:
            self.second_read.set()
        if rows[0] == 4:
            raise OSError("unreadable")
        return rows


def test_batches_are_read_ahead_and_errors_arrive_in_turn():
    source = Source()
    batches = read_batches(source, np.arange(100).reshape(-1, 2), toy.mesh_of(2))
    assert next(batches).tolist() == [0, 1]
    assert source.second_read.wait(60)
    assert next(batches).tolist() == [2, 3]
    with pytest.raises(OSError, match="unreadable"):
        next(batches)
    assert not [thread for thread in threading.enumerate() if "fnpar-data" in thread.name]
