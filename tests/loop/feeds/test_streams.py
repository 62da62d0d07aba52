"""Iterators and other iterables of batches. ../test_processes.py has them on several ranks."""

import itertools
import json

import grain
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import fnpar
from fnpar import UsageError
from fnpar.loop.feeds.encoding import decode, encode
from fnpar.loop.feeds.parts import Part, check_parts
from tests.loop import toy
from tests.loop.toy import ITEMS, at_step
from tests.replicas import assert_same_bits

CRASH = [at_step(5, lambda: 1 / 0)]


def seen(data, **options):
    """The ids that `fit` trains on, in order."""
    ids = []
    options = {"batch_size_per_replica": None} | options
    toy.fit(data=data, callbacks=[lambda report: ids.append(report.metrics["ids"])], **options)
    return np.ravel(ids).tolist()


def dataset(note=lambda example: example):
    shuffled = grain.MapDataset.source(ITEMS).shuffle(seed=3).map(note)
    return shuffled.to_iter_dataset(grain.ReadOptions(0, 0)).batch(8)


def loader(note):
    class Note(grain.transforms.Map):
        def map(self, example):
            return note(example)

    return grain.DataLoader(
        data_source=ITEMS,
        sampler=grain.samplers.IndexSampler(50, shuffle=True, seed=3),
        operations=[Note(), grain.transforms.Batch(8)],
        read_options=grain.ReadOptions(0, 0),
    )


def test_an_iterator_is_momentum_sgd_to_its_end_without_the_short_batch(tmp_path, capsys):
    def reusing_its_buffers():
        buffers = {name: x[:8].copy() for name, x in toy.DATA.items()}
        for batch in toy.Batches():
            for name, x in batch.items():
                buffers[name][: len(x)] = x
            yield {name: x[: len(batch["y"])] for name, x in buffers.items()}

    options = {"batch_size_per_replica": None, "evaluation": lambda state: {"at": state.step}}
    state = toy.fit(data=reusing_its_buffers(), directory=tmp_path, progress=True, **options)
    weights, velocity = np.ones(3), np.zeros(3)
    for batch in toy.Batches(ids=range(48)):
        velocity = (
            toy.MOMENTUM * velocity + 2 * (batch["x"] @ weights - batch["y"]) @ batch["x"] / 8
        )
        weights -= toy.RATE * velocity
    np.testing.assert_allclose(state.params["w"], weights, atol=1e-5)
    last = toy.records(tmp_path)[-1]
    assert (last["examples"], last["eval"], toy.saved_steps(tmp_path)) == (48, {"at": 6}, [6])
    assert "Leaving out the last 2 examples" in capsys.readouterr().err
    assert_same_bits(toy.fit(data=toy.Batches(), directory=tmp_path, callbacks=CRASH), state)


def test_an_iterable_is_read_again_for_epochs_or_steps():
    assert seen(toy.Batches(), epochs=2) == [*range(48)] * 2
    assert seen(toy.Batches(), steps=8) == [*range(48), *range(16)]


def test_data_that_ends_early_or_loses_whole_batches_is_a_warning():
    class Once:
        batches = iter(toy.Batches())

        def __iter__(self):
            return self.batches

    for data, length in ((iter(toy.Batches()), {"steps": 9}), (Once(), {"epochs": 2})):
        with pytest.warns(RuntimeWarning, match="ended after step 6, short of"):
            assert seen(data, **length) == [*range(48)]
    with pytest.warns(RuntimeWarning, match="last 50 examples, which come in batches of under 8"):
        seen(itertools.chain(toy.Batches(ids=range(8)), toy.Batches(4)))


@pytest.mark.parametrize(
    ("make", "steps"),
    [(dataset, 9), (lambda note: iter(dataset(note)), 6), (loader, 9)],
    ids=["dataset", "iterator", "loader"],
)
def test_grain_resumes_in_place_to_the_same_bits(tmp_path, make, steps):
    read = []

    def run(**options):
        read.clear()
        data = make(lambda example: read.append(int(example["id"])) or example)
        return toy.fit(data=data, steps=steps, checkpoint_every=4, **options)

    whole, all_read = run(), read.copy()
    with pytest.raises(ZeroDivisionError):
        run(directory=tmp_path, callbacks=CRASH)
    assert_same_bits(run(directory=tmp_path), whole)
    assert read == all_read[32:]


def test_the_callers_iterator_is_left_at_the_first_unused_batch():
    plain, stateful = iter(toy.Batches()), iter(dataset())
    toy.fit(data=plain, steps=2)
    assert next(plain)["id"][0] == 16
    with pytest.raises(ZeroDivisionError):
        toy.fit(data=stateful, callbacks=CRASH)
    assert next(stateful)["id"].tolist() == list(dataset())[5]["id"].tolist()


def test_a_plain_iterable_is_skipped_forward_and_checked(tmp_path, capsys):
    class Reshuffling:
        def __init__(self, seed=0):
            self.random = np.random.default_rng(seed)

        def __iter__(self):
            yield from toy.Batches(ids=self.random.permutation(50))

    toy.fit(data=Reshuffling(), steps=8, directory=tmp_path)
    log = toy.records(tmp_path)
    for options, message in [
        ({"data": toy.DATA}, "trained on an iterable, but the data now has 50"),
        ({"data": toy.Batches()}, "trained on other batches"),
        ({"data": toy.Batches(ids=next(iter(Reshuffling()))["id"])}, "2 batches into .* after 1"),
        ({"data": toy.Batches(4), "batch_size_per_replica": 1}, "counts batches of 8 rows"),
        ({"steps": 7}, "already at step 8"),
        ({"steps": None, "epochs": 1}, "already in epoch 2"),
    ]:
        with pytest.raises(UsageError, match=message):
            toy.fit(**{"data": Reshuffling(), "steps": 14, "directory": tmp_path} | options)
    assert toy.records(tmp_path) == log

    resumed = toy.fit(data=Reshuffling(), steps=14, directory=tmp_path, progress=True)
    assert_same_bits(resumed, toy.fit(data=Reshuffling(), steps=14))
    assert "skipping the 2 batches" in capsys.readouterr().err
    with pytest.warns(RuntimeWarning, match="did not repeat"):
        toy.fit(data=Reshuffling(1), steps=15, directory=tmp_path)


def test_an_iterators_error_comes_after_the_steps_before_it(tmp_path):
    def failing():
        yield from toy.Batches(ids=range(16))
        raise OSError("unreadable")

    with pytest.raises(OSError, match="unreadable"):
        toy.fit(data=failing(), directory=tmp_path, checkpoint_every=2)
    assert toy.saved_steps(tmp_path) == [len(toy.records(tmp_path))] == [2]


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text("aé") | st.binary()
STATES = st.recursive(
    LEAVES | hnp.arrays("uint64", 2) | hnp.from_dtype(np.dtype("int64")),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner)
        | st.dictionaries(st.sampled_from([1, "1", "dict"]), inner)
    ),
    max_leaves=6,
)


@given(STATES)
def test_an_iterators_state_keeps_its_types_through_json(state):
    assert repr(decode(json.loads(json.dumps(encode(state))))) == repr(state)


def test_a_state_that_cannot_be_stored_is_refused_before_the_first_step(tmp_path):
    class Odd(itertools.chain):
        get_state = set_state = staticmethod(lambda: {"seen": {1}})

    with pytest.raises(UsageError, match="holds a set"):
        toy.fit(data=Odd(toy.Batches()), directory=tmp_path, step=lambda *_: 1 / 0)


def test_processes_that_share_a_replica_must_give_it_the_same_rows():
    parts = [Part(form="", blocks=[rank // 2], checksum=rank // 2) for rank in range(4)]
    check_parts(parts, first=True)
    parts[3]["checksum"] = 7
    with pytest.raises(UsageError, match="Ranks 2 and 3 hold shards of the same replica"):
        check_parts(parts, first=False)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (toy.Batches(4), {}, "4 rows, but batch_size_per_replica=2 and .* 4 replicas make 8"),
        (toy.Batches(6), {"batch_size_per_replica": None}, "4 replicas; use 4 or 8"),
        (itertools.chain(toy.Batches(), toy.Batches()), {}, "Batch 7 has 2 rows"),
        (iter(ITEMS), {}, "batch it first"),
        (iter(()), {}, "gives no batch"),
        (iter(toy.Batches()), {"epochs": 2}, "read only once"),
        (toy.Batches(), {"epochs": 1.5}, "whole number"),
        (list(toy.Batches()), {"steps": 1, "batch_size_per_replica": None}, r"iter\(data\)"),
    ],
)
def test_mistakes_are_explained(data, options, message):
    with pytest.raises(UsageError, match=message):
        toy.fit(data=data, **options)


@pytest.fixture(scope="module")
def state():
    return toy.new_state()


@given(st.lists(st.integers(0, 20), max_size=5))
def test_evaluation_counts_each_example_once_however_it_is_batched(state, sizes):
    batches = np.split(np.arange(8 + sum(sizes)), np.cumsum([8, *sizes])[:-1])
    result = fnpar.evaluate(_square, state, iter(batches), batch_size_per_replica=2)
    examples = 8 + sum(sizes)
    assert result == {"square": (examples - 1) * (2 * examples - 1) / 6, "examples": examples}


def _square(state, batch):
    return {"square": jax.numpy.square(batch)}


def test_evaluation_refuses_an_iterator_that_is_used_up(state):
    with pytest.raises(UsageError, match="only once"):
        fnpar.evaluate(toy.measure, state, iter(()))
