"""Data sets, and readers for the files that they come in."""

from fnpar.data._dataset import Dataset
from fnpar.data._idx import read_idx
from fnpar.data._images import digits, fashion_mnist
from fnpar.data._text import text

__all__ = ["Dataset", "digits", "fashion_mnist", "read_idx", "text"]
