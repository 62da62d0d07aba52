"""Small image classification sets, with pixels standardized by the training images."""

from __future__ import annotations

import importlib.resources
import os
from pathlib import Path

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._arrays.examples import array_preprocessing
from fnpar.data._arrays.files import read_array
from fnpar.data._dataset import Dataset

_Split = tuple[np.ndarray, np.ndarray]

_DIGITS = tuple("0123456789")
_CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
# The labels of Fashion-MNIST's first training images, which tell it from its look-alikes.
_FIRST_CLOTHES = [9, 0, 0, 3, 0, 2, 7, 2, 5, 5]


def digits() -> Dataset:
    """The UCI handwritten digits (Alpaydin and Kaynak, 1998), which ship with fnpar.

    Images of shape (8, 8, 1) in 10 classes. Every fifth of the 1,797 is held out: 1,437 to train
    on and 360 to test on.
    """
    resource = importlib.resources.files("fnpar.data") / "digits.csv.gz"
    with importlib.resources.as_file(resource) as path:
        table = np.loadtxt(path, delimiter=",", dtype=np.uint8)
    images, labels = table[:, :-1].reshape(-1, 8, 8), table[:, -1]
    test = np.arange(len(table)) % 5 == 0
    return _standardized((images[~test], labels[~test]), (images[test], labels[test]), _DIGITS)


def fashion_mnist(*, path: str | os.PathLike[str] = "/usr/share/datasets/fashion-mnist") -> Dataset:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017).

    Images of shape (28, 28, 1) in 10 classes: 60,000 to train on and 10,000 to test on.

    Args:
        path: The folder with the four IDX files, compressed or not. The default is where Debian's
            `dataset-fashion-mnist` puts them. MNIST has the same layout and can be read too;
            its classes, and those of any other such set, are named by their numbers.
    """
    folder = Path(path).expanduser()
    train = _read_split(folder, "train")
    names = _CLOTHES if train[1][:10].tolist() == _FIRST_CLOTHES else _DIGITS
    return _standardized(train, _read_split(folder, "t10k"), names)


def _read_split(folder: Path, prefix: str) -> _Split:
    return _read_bytes(folder, f"{prefix}-images", 3), _read_bytes(folder, f"{prefix}-labels", 1)


def _read_bytes(folder: Path, stem: str, dimensions: int) -> np.ndarray:
    # Some unpacking tools restore the name with a dot that MNIST's archives have inside.
    names = [f"{stem}{joint}idx{dimensions}-ubyte{end}" for joint in "-." for end in (".gz", "")]
    path = next((folder / name for name in names if os.path.isfile(folder / name)), None)
    if path is None:
        raise UsageError(
            f"Fashion-MNIST's {names[0]} is not in {folder}. On Debian or Ubuntu, run "
            "`apt install dataset-fashion-mnist`. Elsewhere, download the four files listed at "
            "https://github.com/zalandoresearch/fashion-mnist and give their folder as the path "
            "(`--set data.path=FOLDER`)."
        )
    array = read_array(path)
    if array.dtype != np.uint8 or array.ndim != dimensions or not array.size:
        raise UsageError(
            f"{path} holds {array.dtype} values of shape {array.shape}, but should hold uint8 "
            f"values in {dimensions} dimensions, at least one; were the files mixed up?"
        )
    return array


def _standardized(train: _Split, test: _Split, names: tuple[str, ...]) -> Dataset:
    """Ten classes of 8-bit gray images, scaled so that training pixels have mean 0, variance 1."""
    # Working from a histogram is exact, and needs no floating-point copy of the images.
    levels = np.arange(256)
    parts = np.array_split(train[0].ravel(), 64)
    counts = sum(np.bincount(part, minlength=256) for part in parts)
    mean = np.average(levels, weights=counts)
    deviation = np.sqrt(np.average((levels - mean) ** 2, weights=counts)) or 1.0
    scaled = ((levels - mean) / deviation).astype(np.float32)

    def split(images: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        return {"inputs": scaled[images][..., None], "labels": labels.astype(np.int32)}

    return Dataset(
        train=split(*train),
        validation=split(*test),
        classes=10,
        class_names=names,
        preprocessing=array_preprocessing(train[0], mean, deviation),
    )
