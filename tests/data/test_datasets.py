import numpy as np
import pytest

from fnpar import UsageError
from fnpar.data import Dataset


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ((np.zeros(2), np.zeros(2, int)), "must be a dict"),
        ({"inputs": np.zeros(2), "labels": np.zeros(2)}, "float64, but class numbers"),
        ({"inputs": np.zeros(2), "labels": np.array([0, -1])}, "label -1"),
    ],
)
def test_a_users_dataset_is_checked(split, message):
    with pytest.raises(UsageError, match=message):
        Dataset(train=split, validation=split, classes=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"class_names": ["a"]}, "one string for each"), ({"preprocessing": {"a": {1}}}, "JSON")],
)
def test_what_an_export_would_carry_is_checked(options, message):
    split = {"inputs": np.zeros(2), "labels": np.arange(2)}
    with pytest.raises(UsageError, match=message):
        Dataset(train=split, validation=split, classes=2, **options)
