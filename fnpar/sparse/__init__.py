"""Embedding tables whose rows are split over all devices, and are updated only where they are used.

`_table` describes one and `_state` holds its arrays. `_ids` reads what users pass, `_addresses`
says where each id lives, and `_exchange` carries ids there, where `_reading`, `_writing` and
`_admission` work on one device's rows. `_operations` stands for all that in a traced step.

`__all__` is for users. The other names here are for the layers above.
"""

from fnpar.sparse._building import abstract, checked, create
from fnpar.sparse._ids import Bags, Keys, bags, keys, require_32_bits
from fnpar.sparse._operations import carry_out, is_operation, is_update
from fnpar.sparse._optimizers import adagrad, adam, sgd
from fnpar.sparse._pages import on_large_pages
from fnpar.sparse._state import (
    Change,
    TableState,
    change,
    is_table,
    require_in_range,
    stepped,
    stray_among,
)
from fnpar.sparse._storage import is_stored, spread
from fnpar.sparse._strays import OutOfRange, highest, require_none
from fnpar.sparse._table import Table

__all__ = [
    "Bags",
    "Keys",
    "OutOfRange",
    "Table",
    "TableState",
    "adagrad",
    "adam",
    "bags",
    "keys",
    "sgd",
]
