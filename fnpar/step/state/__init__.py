"""The state of a training run.

`train_state` is what users see. Behind its methods, `updating` takes steps and `editing` makes all
other changes, and `views` turns the whole state into one replica's and back. `tables` adds the
sparse tables' part to a step, and `accumulator` lets a batch span several steps.
"""

from fnpar.step.state.accumulator import accumulating, with_room
from fnpar.step.state.tables import (
    noting_strays,
    require_in_range,
    require_tables,
    with_row_numbers,
)
from fnpar.step.state.train_state import TrainState, is_state, map_states, states_in
from fnpar.step.state.views import enter, leave

__all__ = [
    "TrainState",
    "accumulating",
    "enter",
    "is_state",
    "leave",
    "map_states",
    "noting_strays",
    "require_in_range",
    "require_tables",
    "states_in",
    "with_room",
    "with_row_numbers",
]
