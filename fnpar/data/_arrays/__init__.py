"""Examples from .npy, .npz and IDX files, and the ready-made sets of images."""

from fnpar.data._arrays.examples import array_inputs, arrays
from fnpar.data._arrays.files import is_npy, is_npz, read_array
from fnpar.data._arrays.images import digits, fashion_mnist

__all__ = ["array_inputs", "arrays", "digits", "fashion_mnist", "is_npy", "is_npz", "read_array"]
