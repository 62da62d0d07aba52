"""A resume is the same run, and a folder's other files are left alone."""

import shutil

import grain
import numpy as np
import pytest

from fnpar import EarlyStopping, UsageError
from tests.loop import toy
from tests.replicas import assert_same_bits

FLIPPED = toy.DATA | {"y": -toy.DATA["y"]}
CRASH = [toy.at_step(5, lambda: 1 / 0)]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_other_values_seeds_and_facts_are_refused_even_when_the_run_is_finished(tmp_path):
    same = {"steps": 3, "directory": tmp_path, "identity": {"rate": 0.1, "betas": (0.9, 0.99)}}
    donated = toy.new_state()
    state = toy.fit(donated, **same)
    before = snapshot(tmp_path)
    for change, message in [
        ({"data": FLIPPED}, r"other values in \['y'\].*new_data=True"),
        ({"state": toy.new_state(seed=2**32 + 1)}, "the seed was 0, now 4294967297"),
        ({"identity": {"rate": 0.2}}, "rate was 0.1, now 0.2"),
        ({"data": FLIPPED, "new_data": True}, "no step on the new data"),
    ]:
        with pytest.raises(UsageError, match=message):
            toy.fit(**same | change)
    assert snapshot(tmp_path) == before
    for change in ({}, {"identity": {"decay": 1}}, {"new_data": True}, {"state": donated}):
        assert_same_bits(toy.fit(**same | change), state)


def test_new_data_gets_whole_epochs_and_patience_of_its_own_and_resumes_in_turn(tmp_path):
    options = {"evaluation": lambda state: {"loss": 1.0}, "eval_every": 1, "directory": tmp_path}
    assert int(toy.fit(steps=9, early_stopping=EarlyStopping(patience=2), **options).step) == 3
    fewer = {name: x[:32] for name, x in toy.DATA.items()}
    options |= {"data": fewer, "new_data": True, "epochs": 1, "checkpoint_every": 1}
    options["early_stopping"] = EarlyStopping(patience=4)
    with pytest.raises(ZeroDivisionError):
        toy.fit(callbacks=CRASH, **options)
    assert int(toy.fit(**options).step) == 3 + 4
    assert sorted(toy.ids_seen(tmp_path)[24:]) == list(range(32))
    assert toy.records(tmp_path)[-1]["examples"] == 24 + 32


def batches(data):
    return ({name: x[start : start + 8] for name, x in data.items()} for start in range(0, 48, 8))


def from_grain(data):
    examples = [{name: x[i] for name, x in data.items()} for i in range(48)]
    return grain.MapDataset.source(examples).to_iter_dataset(grain.ReadOptions(0, 0)).batch(8)


@pytest.mark.parametrize("make", [batches, from_grain])
@pytest.mark.parametrize("crashed", [False, True], ids=["finished", "crashed"])
def test_an_iterable_of_other_batches_is_refused_or_begun_on_request(tmp_path, make, crashed):
    def fit(data, **options):
        return toy.fit(data=make(data), directory=tmp_path, checkpoint_every=4, **options)

    if crashed:
        with pytest.raises(ZeroDivisionError):
            fit(toy.DATA, callbacks=CRASH)
    else:
        fit(toy.DATA, steps=4)
    with pytest.raises(UsageError, match=r"other batches.*new_data=True"):
        fit(FLIPPED, steps=4)
    for steps in (5, 6):  # The second time it is the checkpoint's data, and goes on in place.
        fit(FLIPPED, steps=steps, new_data=True)
    fit(FLIPPED, steps=7)
    assert toy.ids_seen(tmp_path).tolist() == [*range(32), *range(24)]


def test_a_loader_that_shuffles_without_a_seed_is_known_by_its_length(tmp_path):
    random = np.random.default_rng(0)

    class Loader(toy.Batches):
        def __len__(self):
            return len(self.ids) // self.size

        def __iter__(self):
            random.shuffle(self.ids)
            return super().__iter__()

    toy.fit(data=Loader(), steps=2, directory=tmp_path)
    with pytest.raises(UsageError, match="other batches"):
        toy.fit(data=Loader(ids=range(32)), steps=3, directory=tmp_path)
    with pytest.warns(RuntimeWarning, match="did not repeat"):
        assert int(toy.fit(data=Loader(), steps=3, directory=tmp_path).step) == 3


def test_an_iterator_with_a_state_and_unseeded_noise_resumes(tmp_path):
    random = np.random.default_rng(0)
    noisy = from_grain(toy.DATA).map(lambda b: b | {"y": np.float32(b["y"] + random.random())})
    for steps in (2, 4):
        toy.fit(data=noisy, steps=steps, directory=tmp_path)
    assert toy.ids_seen(tmp_path).tolist() == [*range(32)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metrics.jsonl", '{"step": 1, "loss": 0.5}\n'),
        ("metrics.jsonl", '{"step": 1, "examples": 8}'),
        ("events.jsonl", '{"event": "start", "user": "a"}\n{"event": "stop"}'),
        ("profile/rank0.json.gz", "mine"),
    ],
)
def test_a_users_file_under_one_of_our_names_is_left_alone(tmp_path, name, content):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    before = snapshot(tmp_path)
    with pytest.raises(UsageError, match=f"{name} is not as fnpar writes it"):
        toy.fit(steps=2, directory=tmp_path, profile=(1, 1))
    assert snapshot(tmp_path) == before


def test_the_log_of_a_finished_run_outlasts_its_checkpoints(tmp_path):
    toy.fit(steps=3, directory=tmp_path)
    log = toy.records(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    toy.fit(steps=1, directory=tmp_path)
    assert toy.records(tmp_path, "metrics-superseded-1.jsonl") == log
    assert len(toy.records(tmp_path)) == 1
