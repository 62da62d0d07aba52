import pytest

from fnpar.collectives import _adasum, _exchange


@pytest.fixture
def like_a_large_tree(monkeypatch):
    """Sends small test trees by the schedule that large ones take."""
    monkeypatch.setattr(_exchange, "GATHER_BYTES", 0)
    _adasum._over_axes.clear_cache()
    yield
    _adasum._over_axes.clear_cache()
