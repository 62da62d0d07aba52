"""Arrays to and from Orbax's format. Nothing else in fnpar knows of Orbax.

It uses Orbax's handlers and not its checkpointers, whose barriers leave the other processes waiting
when one of them fails. Orbax takes as long to import as JAX, so that waits until it is needed.
Sparse tables alone are stored without it, in `pieces`.
"""

from fnpar.checkpoints.arrays.errors import unlogged
from fnpar.checkpoints.arrays.parking import set_aside
from fnpar.checkpoints.arrays.pieces import Writer as PieceWriter
from fnpar.checkpoints.arrays.pieces import find as find_pieces
from fnpar.checkpoints.arrays.reading import Stored, is_checkpoint, outline, placed, read
from fnpar.checkpoints.arrays.writing import Writer, names_a_part, part_name

__all__ = [
    "PieceWriter",
    "Stored",
    "Writer",
    "find_pieces",
    "is_checkpoint",
    "names_a_part",
    "outline",
    "part_name",
    "placed",
    "read",
    "set_aside",
    "unlogged",
]
