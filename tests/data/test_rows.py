"""Lazy views, and sums over their parts."""

import numpy as np
import pytest

from fnpar.data._rows import Rows, moments
from tests.data.arrays.test_arrays import X, Y


@pytest.mark.parametrize("rows", [range(20), np.arange(20)])
def test_a_lazy_view_is_indexed_like_an_array(rows):
    view = Rows(X.__getitem__, rows)
    for index in (3, -1, slice(4, None, -2), slice(30, 40), np.array([[1, -2]]), Y == 1, []):
        np.testing.assert_array_equal(view[index], X[index], strict=True)
    with pytest.raises(IndexError):
        view[20]


def test_moments_survive_a_large_offset_and_many_parts(monkeypatch):
    monkeypatch.setattr("fnpar.data._rows._PART_VALUES", 6)
    values = np.stack([np.arange(20.0) + 1e9, np.full(20, 0.1)], 1)
    assert moments(values, 2) == {"mean": [1e9 + 9.5, 0.1], "scale": [pytest.approx(33.25**0.5), 1]}
