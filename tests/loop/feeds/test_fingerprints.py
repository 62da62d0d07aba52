import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnpar import data
from fnpar.loop.feeds import as_rows, changed_fields, fingerprint, fingerprints, joined

ROWS = 3000
X = np.random.default_rng(0).normal(size=(ROWS, 2)).astype(np.float32)
Y = np.arange(ROWS) % 2


def changes(before, now):
    return changed_fields(*(fingerprint(as_rows(x)) for x in (before, now)))


class Corpus:
    """Tokens that are made when they are read, in rows of 2,048."""

    dtype = np.dtype(np.uint16)

    def __init__(self, rows, altered=range(0)):
        self.shape, self.altered, self.read = (rows, 2048), altered, 0

    def __array__(self, *args, **kwargs):
        raise AssertionError("All of it was asked for.")

    def __getitem__(self, rows):
        self.read += len(rows)
        altered = (self.altered.start <= rows) & (rows < self.altered.stop)
        return ((rows + altered)[:, None] + np.arange(2048)).astype(self.dtype)


@given(st.integers(0, ROWS - 1))
def test_any_one_corrected_label_shows(row):
    corrected = Y.copy()
    corrected[row] ^= 1
    assert changes({"x": X, "y": Y}, {"x": X, "y": corrected}) == ["['y']"]


def test_the_values_count_and_not_what_holds_them(tmp_path):
    np.save(tmp_path / "x.npy", X)
    examples = [{"x": x, "y": y} for x, y in zip(X.tolist(), Y.tolist(), strict=True)]
    for same in (
        {"x": np.load(tmp_path / "x.npy", mmap_mode="r"), "y": jnp.asarray(Y)},
        {"y": Y.astype(np.int32), "x": np.asfortranarray(X)},
        examples,
    ):
        assert changes({"x": X, "y": Y}, same) == []
    examples[1501]["y"] = 7
    assert changes({"x": X, "y": Y}, examples) == ["['y']"]
    assert changes({"x": X, "y": Y}, {"x": X[::-1], "z": Y}) == ["['x']", "['y']", "['z']"]


@pytest.mark.parametrize("shard", [0, 123, 499])
def test_of_terabytes_a_few_megabytes_are_read_and_one_shard_in_500_shows(shard):
    rows = 500 * 2**22  # 8.6 TB
    corpus = Corpus(rows)
    assert changes(corpus, Corpus(rows, range(shard << 22, shard + 1 << 22)))
    assert corpus.read < 1200


def test_a_readers_own_digest_covers_what_the_sample_misses():
    before, now = Corpus(10**9), Corpus(10**9)
    before.digest, now.digest = "a", "b"
    assert changes(before, now)
    assert not changes(before, Corpus(10**9))


@pytest.fixture
def _all_is_large(monkeypatch):
    monkeypatch.setattr(fingerprints, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(fingerprints, "_SAMPLE_ROWS", 2)
    monkeypatch.setattr(data._rows, "_EAGER_BYTES", 0)


SWAPPED = X[[0, 2, 1, *range(3, ROWS)]]


@pytest.mark.usefixtures("_all_is_large")
def test_an_array_in_memory_is_compared_whole_and_one_on_disk_is_sampled(tmp_path):
    assert changes(X[:, 0], SWAPPED[:, 0])
    np.save(tmp_path / "x.npy", SWAPPED)
    mapped = np.asarray(np.load(tmp_path / "x.npy", mmap_mode="r"))
    for large in (mapped, np.broadcast_to(X[0], (10**12, 2))):
        assert [list(x) for x in fingerprint(large).values()] == [["sample"]]


@pytest.mark.usefixtures("_all_is_large")
@pytest.mark.parametrize("suffix", ["npz", "csv"])
def test_a_small_edit_to_a_large_file_shows(tmp_path, suffix):
    def read(name, x):
        path = tmp_path / f"{name}.{suffix}"
        if suffix == "npz":
            np.savez(path, x=x, y=Y)
            return data.arrays(path=path).train
        np.savetxt(path, np.c_[x, Y], "%g", ",", header="a,b,y", comments="")
        return data.table(path=path, label="y").train

    assert changes(read("a", X), read("b", X)) == []
    assert changes(read("a", X), read("c", SWAPPED)) == ["['inputs']"]


def test_augmented_fields_are_left_out_and_the_others_still_count():
    noise = itertools.count()

    class Augmented:
        def __init__(self, labels):
            self.labels = labels

        def __len__(self):
            return 20

        def __getitem__(self, index):
            return {"x": X[index] + next(noise), "y": self.labels[index]}

    assert changes(Augmented(Y), Augmented(Y)) == []
    assert changes(Augmented(Y), Augmented(1 - Y)) == ["['y']"]


def test_one_host_with_another_copy_shows_and_the_number_of_hosts_does_not():
    good, stale = fingerprint(Y), fingerprint(1 - Y)
    assert not changed_fields(joined([good]), joined([good] * 3))
    assert changed_fields(joined([good] * 3), joined([good, good, stale]))
