import pytest

from fnpar import UsageError
from fnpar.loop.feeds.position import Position


def test_a_newer_position_format_is_refused():
    extra = Position(1, 8).to_extra(50)
    extra["fit"]["format"] += 1
    with pytest.raises(UsageError, match="upgrade fnpar"):
        Position.from_extra(extra)
