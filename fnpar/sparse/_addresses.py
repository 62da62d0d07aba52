"""Where an id lives. It does not depend on the devices, and checkpoints rely on it.

A table is a sequence of blocks with equally many slots, and each device holds a run of blocks. Row
numbers are scrambled over the blocks, or the frequent low ones would all be on the first device. A
key is hashed to a block, and may be in any slot there.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from fnpar.sparse._ids import Keys

Address = tuple[Any, ...]
"""Arrays of uint32, which sort by device: `(position,)` for a row, `(block, slot)` if there are too
many rows for that, and `(block, high, low)` for a key."""

NOWHERE = np.uint32(2**32 - 1)
"""Each word of the address of padding."""

MOST_ON_A_DEVICE = 2**31 - 1
MOST_NARROW_ROWS = 2**31
_MOST_BLOCKS_OF_ROWS = 2**16  # So that the product of two of their numbers fits in a word.
_MOST_SLOTS_FOR_A_KEY = 64  # With half of all slots in use, one block in 5 million overflows.


@dataclasses.dataclass(frozen=True)
class Geometry:
    size: int
    is_keyed: bool

    @property
    def blocks(self) -> int:
        most = _MOST_SLOTS_FOR_A_KEY if self.is_keyed else -(-self.size // _MOST_BLOCKS_OF_ROWS)
        return -(-self.size // most)

    @property
    def slots(self) -> int:
        return -(-self.size // self.blocks)

    @property
    def is_wide(self) -> bool:
        """Whether ids can have more than 32 bits."""
        return self.is_keyed or self.size > MOST_NARROW_ROWS

    @property
    def stride(self) -> int:
        """By how much an address's first word grows from block to block."""
        return 1 if self.is_wide else self.slots

    def share(self, devices: int) -> int:
        """The blocks on each device. Those beyond the table's last are never used."""
        return -(-self.blocks // devices)

    def address(self, ids: Keys) -> Address:
        """Of NumPy's arrays or JAX's. Row numbers must be in range."""
        blocks = np.uint32(self.blocks)
        if self.is_keyed:
            return mix(mix(ids.low) ^ ids.high) % blocks, ids.high, ids.low
        if self.is_wide:  # A long division, 16 bits at a time.
            upper, rest = divmod((ids.high % blocks) << 16 | ids.low >> 16, blocks)
            lower, rest = divmod(rest << 16 | ids.low & 0xFFFF, blocks)
            slot = upper << 16 | lower
        else:
            slot, rest = divmod(ids.low, blocks)
        block = (rest * np.uint32(self._factor) + mix(slot) % blocks) % blocks
        return (block, slot) if self.is_wide else (block * np.uint32(self.slots) + slot,)

    def rows_at(self, positions: np.ndarray) -> np.ndarray:
        """The row number at each position of the stored array; `size` or more where none is."""
        block, slot = np.divmod(positions, self.slots)
        shifted = (block - mix(slot.astype(np.uint32))) % self.blocks
        rows = slot * self.blocks + shifted * pow(self._factor, -1, self.blocks) % self.blocks
        return np.where(block < self.blocks, rows, self.size)

    @property
    def _factor(self) -> int:
        """Near the golden section of the blocks, so that any run of rows is spread evenly."""
        candidates = itertools.count(round(self.blocks * 0.618034))
        return next(x for x in candidates if math.gcd(x, self.blocks) == 1)


def mix(words: Any) -> Any:
    """MurmurHash3's finalizer: one to one, and each bit of a word moves half of the result's."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        words = (words ^ words >> shift) * np.uint32(factor)
    return words ^ words >> 16
