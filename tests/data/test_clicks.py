import numpy as np
import pytest

from fnpar import UsageError, data
from fnpar.data import describe


def test_clicks_follow_zipfs_law_and_depend_on_the_ids():
    clicks = data.clicks(columns=1, numbers=2, ids=99, examples=20_000)
    ids, labels = (
        np.asarray(clicks.train["inputs"]["ids"]["id1"])[:, 1],
        np.asarray(clicks.train["labels"]),
    )
    assert (ids.min(), ids.max()) == (1, 99)
    assert (ids < 10).mean() == pytest.approx(0.5, abs=0.02)
    assert np.ptp([labels[ids == x].mean() for x in range(1, 10)]) > 0.5
    assert (np.asarray(clicks.validation["labels"]) != labels[:10_000]).any()


def test_clicks_are_described_without_being_made():
    description = describe(data.clicks(columns=2, examples=10**14))
    assert description["input_shape"] == {"values": [13], "ids": {"id1": [2], "id2": [2]}}
    with pytest.raises(UsageError, match="columns is 0, but must be from 1"):
        data.clicks(columns=0)
