"""Data sets, and readers for the files that they come in.

`__all__` is for users. The other names here are for the layers above.
"""

from fnpar.data._arrays import arrays
from fnpar.data._dataset import Dataset, describe
from fnpar.data._files import decode
from fnpar.data._images import digits, fashion_mnist
from fnpar.data._preprocessing import read_inputs
from fnpar.data._table import table
from fnpar.data._text import text, tokens

__all__ = ["Dataset", "arrays", "digits", "fashion_mnist", "table", "text", "tokens"]
