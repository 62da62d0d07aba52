"""Examples and labels from files of arrays."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fnpar._checks import check_choice
from fnpar._errors import UsageError
from fnpar.data._arrays.files import is_npz, read_array
from fnpar.data._arrays.labels import Convert, Pair, as_classes, as_targets, infer_task
from fnpar.data._dataset import Dataset
from fnpar.data._files import PathLike
from fnpar.data._labels import Task
from fnpar.data._rows import Array, Rows, check_finite, first_where, moments, select, standardized
from fnpar.data._splits import split

_log = logging.getLogger("fnpar.data")

_FAR, _SAMPLE = 20, 1 << 20  # Standard deviations, on average over the first values.
_INPUT_KEYS = ("x", "inputs", "images", "features", "data")
_LABEL_KEYS = ("y", "labels", "targets", "target")


def arrays(
    *,
    path: PathLike,
    labels_path: PathLike | None = None,
    inputs_key: str | None = None,
    labels_key: str | None = None,
    task: Task | None = None,
    class_names: Sequence[str] | None = None,
    standardize: Literal["all", "last_axis", "none"] | None = None,
    input_shape: Sequence[int] | None = None,
    validation_fraction: float = 0.1,
    split_seed: int = 0,
    validation_path: PathLike | None = None,
    validation_labels_path: PathLike | None = None,
    validation_inputs_key: str | None = None,
    validation_labels_key: str | None = None,
) -> Dataset:
    """Reads `.npy`, `.npz` or IDX files, with one example in each row.

    A file that is not compressed is memory-mapped, and may exceed the memory. Nothing is unpickled.

    Args:
        path: The file with the inputs.
        labels_path: The file with the labels, unless they are in the same `.npz`.
        inputs_key: The inputs' name in an `.npz`. The names `x`, `inputs`, `images`, `features` and
            `data` are found without it, also with `train_` or `_train`.
        labels_key: The labels' name, unless it is likewise `y`, `labels`, `target` or `targets`.
        task: By default strings, one-hot rows, integer rows and small integers of 0 or more are
            classes. Numbers with a fraction are targets, which are standardized. The label -100 is
            left out.
        class_names: What to call classes 0, 1 and so on.
        standardize: `"all"` gives the inputs one mean and scale, and `"last_axis"` one for each
            column or channel. With `"none"`, integers become int32 and the rest float32. The
            default is `"last_axis"` for vectors, and otherwise `"all"`.
        input_shape: The shape to give each example, for instance to add an axis for channels.
        validation_fraction: The share of the examples that is held out, unless others are named.
        split_seed: Chooses those examples, in the same way on every machine.
        validation_path: A file with the inputs to hold out.
        validation_labels_path: A file with their labels.
        validation_inputs_key: Their name in `validation_path`, or else in `path`.
        validation_labels_key: Their labels' name.
    """
    check_choice("task", task, "classification", "regression", None)
    check_choice("standardize", standardize, "all", "last_axis", "none", None)
    train = _read_pair(path, labels_path, inputs_key, labels_key, prefix="")
    if validation_path is not None:
        held = _read_pair(
            validation_path,
            validation_labels_path,
            validation_inputs_key or (inputs_key if is_npz(_path(validation_path)) else None),
            validation_labels_key or (None if validation_labels_path else labels_key),
            prefix="validation_",
        )
    elif validation_inputs_key and validation_labels_key:
        keys = validation_inputs_key, validation_labels_key
        held = _read_pair(path, validation_labels_path or labels_path, *keys, prefix="validation_")
    elif validation_labels_path or validation_inputs_key or validation_labels_key:
        raise UsageError(
            "To name the examples to hold out, set validation_path, or both validation_inputs_key "
            "and validation_labels_key."
        )
    else:
        held = train
    if held is train:
        rows = split(len(train.inputs), validation_fraction, split_seed, path)
    else:
        rows = np.arange(len(train.inputs)), np.arange(len(held.inputs))
    if held.labels.shape[1:] != train.labels.shape[1:]:
        raise UsageError(
            f"A label has shape {held.labels.shape[1:]} in {held.source} and "
            f"{train.labels.shape[1:]} in {train.source}; they must be equal."
        )

    shape = tuple(train.inputs.shape[1:] or (1,) if input_shape is None else input_shape)
    if min(shape, default=0) < 1 or math.prod(shape) != math.prod(train.inputs.shape[1:]):
        raise UsageError(
            f"input_shape is {list(shape)}, but must have as many values as the examples of "
            f"{path}, whose shape is {list(train.inputs.shape[1:])}."
        )
    preprocessing = array_preprocessing(train.inputs)
    dtype: np.dtype = np.dtype(np.float32)
    if standardize != "none":
        by_last = standardize == "last_axis" or (standardize is None and len(shape) == 1)
        examples = Rows(train.inputs.__getitem__, rows[0])
        preprocessing |= moments(examples, shape[-1] if by_last else 1)
    elif train.inputs.dtype.kind in "iu":
        dtype = np.dtype(np.int32)

    classes, names = None, None
    if (task or ("classification" if class_names else infer_task(train))) == "classification":
        convert, classes, names = as_classes(train, held, class_names)
    elif class_names is not None:
        raise UsageError('class_names is set, but task is "regression"; remove one of them.')
    else:
        convert, preprocessing["target"] = as_targets(train, held, rows[0])

    def part(pair: Pair, rows: np.ndarray) -> dict[str, Array]:
        read = _converter(pair.inputs, preprocessing, shape, dtype, pair.source)
        return {
            "inputs": select(read, rows, pair.inputs),
            "labels": select(lambda rows: convert(pair.labels[rows]), rows, pair.labels),
        }

    return Dataset(
        train=part(train, rows[0]),
        validation=part(held, rows[1]),
        classes=classes,
        class_names=names,
        preprocessing=preprocessing,
    )


def array_preprocessing(raw: np.ndarray, mean: float = 0.0, scale: float = 1.0) -> dict[str, Any]:
    return {
        "kind": "array",
        "shape": list(raw.shape[1:]),
        "dtype": raw.dtype.name,
        "mean": [float(mean)],
        "scale": [float(scale)],
    }


def _converter(
    raw: np.ndarray,
    preprocessing: Mapping[str, Any],
    shape: tuple[int, ...],
    dtype: np.dtype,
    source: object,
) -> Convert:
    """Checks finite raw values, and returns the function from row numbers to a model's inputs."""
    wanted = tuple(preprocessing["shape"])
    if not raw.ndim or raw.shape[1:] not in (wanted, shape):
        raise UsageError(
            f"{source} has shape {raw.shape}, but should have one example of shape {wanted} in "
            f"each row: ({', '.join(['N', *map(str, wanted)])})."
        )
    whole = np.dtype(preprocessing["dtype"]).kind in "biu"
    if whole and raw.dtype.kind == "f" and (bad := first_where(raw, lambda x: x != np.round(x))):
        raise UsageError(
            f"Example {bad[0]} of {source} has the value {bad[1]}, but the training examples were "
            f"whole numbers ({preprocessing['dtype']}); give raw values, and not scaled ones."
        )
    if dtype.kind in "iu" and not np.can_cast(raw.dtype, dtype):
        low, high = np.int64(np.iinfo(dtype).min), np.uint64(np.iinfo(dtype).max)
        if bad := first_where(raw, lambda x: (x < low) | (x > high)):
            raise UsageError(
                f"Example {bad[0]} of {source} has the value {bad[1]}, which does not fit the "
                f"model's {dtype} inputs."
            )
    mean, scale = np.array(preprocessing["mean"]), np.array(preprocessing["scale"])
    unscaled = not mean.any() and (scale == 1).all()

    def read(rows: np.ndarray) -> np.ndarray:
        values = raw[rows].reshape(-1, *shape)
        return values.astype(dtype) if unscaled else standardized(values, mean, scale)

    return read


def _path(path: PathLike) -> Path:
    return Path(path).expanduser()


def _read_pair(
    path: PathLike,
    labels_path: PathLike | None,
    inputs_key: str | None,
    labels_key: str | None,
    *,
    prefix: str,
) -> Pair:
    splits = ("val", "valid", "validation") if prefix else ("train",)

    def usual(keys: Sequence[str]) -> list[str]:
        return [x for key in keys for s in splits for x in (key, f"{key}_{s}", f"{s}_{key}")]

    inputs = read_array(
        _path(path),
        inputs_key,
        usual=usual(_INPUT_KEYS),
        remedy=f"set {prefix}inputs_key to one of them",
    )
    if labels_path is None and not is_npz(_path(path)):
        raise UsageError(f"{path} holds one array; set {prefix}labels_path to the file of labels.")
    labels = read_array(
        _path(labels_path or path),
        labels_key,
        usual=usual(_LABEL_KEYS),
        remedy=f"set {prefix}labels_key to one of them",
        alone=labels_path is not None,
    )
    source = f"{path} with {labels_path}" if labels_path else str(path)
    if not all(x.ndim and x.size for x in (inputs, labels)) or len(inputs) != len(labels):
        raise UsageError(
            f"{source} has inputs of shape {inputs.shape} and labels of shape {labels.shape}; both "
            "need one row for each example, and neither may be empty."
        )
    check_finite(inputs, path)
    if labels.dtype.kind not in "US":
        check_finite(labels, f"the labels in {labels_path or path}")
    return Pair(inputs, labels[:, 0] if labels.shape[1:] == (1,) else labels, source)


def array_inputs(path: Path, description: Mapping[str, Any]) -> Array:
    shape, dtype = tuple(description["input_shape"]), np.dtype(description["input_dtype"])
    preprocessing = description["preprocessing"]
    if not preprocessing or preprocessing.get("kind") != "array":
        preprocessing = {"shape": shape, "dtype": dtype, "mean": [0], "scale": [1]}
    raw = read_array(path, usual=_INPUT_KEYS, remedy='save the examples alone, or call them "x"')
    check_finite(np.atleast_1d(raw), path)
    inputs = select(_converter(raw, preprocessing, shape, dtype, path), len(raw))
    if len(inputs) and preprocessing["scale"] != [1]:
        distance = abs(inputs[: _SAMPLE // math.prod(shape) + 1]).mean(dtype=np.float64)
        if distance > _FAR:
            _log.warning(
                f"The first values of {path} are {distance:,.0f} standard deviations from the "
                "training values on average; are they on the same scale?"
            )
    return inputs
