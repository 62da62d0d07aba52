"""Examples from the rows of a table."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fnpar._checks import check_choice
from fnpar._errors import UsageError
from fnpar.data._dataset import Dataset
from fnpar.data._files import PathLike
from fnpar.data._labels import LEFT_OUT, Targets, Task, evident_task
from fnpar.data._splits import split
from fnpar.data._tables.columns import fold_name, listed, quote
from fnpar.data._tables.decimals import training_marks
from fnpar.data._tables.delimited import Expected
from fnpar.data._tables.features import encode_file, encoder
from fnpar.data._tables.files import read_columns
from fnpar.data._tables.ids import check_bags, id_columns, id_feature
from fnpar.data._tables.inference import (
    categorical_feature,
    check_width,
    choose_features,
    numeric_feature,
    refuse_numeric_id,
)
from fnpar.data._tables.labels import class_numbers, class_words, find_classes, read_targets
from fnpar.data._tables.numbers import looks_numeric, read_numbers
from fnpar.data._tables.summaries import refuse_summaries, refuse_sums

_log = logging.getLogger("fnpar.data")

_NAMED_COLUMNS = 10


def table(
    *,
    path: PathLike,
    label: str | Sequence[str],
    task: Task | None = None,
    features: Sequence[str] | None = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    ids: Sequence[str] = (),
    ids_as: Literal["keys", "rows"] = "keys",
    bags: Sequence[str] = (),
    bag_separator: str = "|",
    bag_size: int | None = None,
    missing: Literal["fill", "error"] = "fill",
    unseen: Literal["fill", "error"] = "fill",
    validation_fraction: float = 0.1,
    split_seed: int = 0,
    validation_path: PathLike | None = None,
    header: bool | Sequence[str] | None = None,
    delimiter: str | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
) -> Dataset:
    """Reads a CSV, TSV, JSON Lines or Parquet file, with one example in each row.

    A column is numeric if half of its cells, or half of its different cells, look like numbers.
    Numeric columns are standardized and the others become one-hot, both by the training rows
    alone. Column names match in any letter case. Titles above the header and empty rows are
    skipped; every other row becomes an example, or is refused with its line.

    A number is missing if its cell is empty, `?`, `NA`, `<NA>`, `N/A`, `#N/A`, `NaN`, `null` or
    `None`, in any letter case. A column without any value in the training rows is left out. Text
    counts as free, and is refused, if it has over 1,000 different values, or over 20 with fewer
    than two rows for each.

    A clear number, such as `1,5`, settles its column's decimal mark. `1.234` is not clear: it means
    1234 only if semicolons and other columns both point to decimal commas. `fnpar predict` uses
    the marks of the run, unless the new file plainly has others.

    Labels that are whole numbers are classes if they have two values. They are also classes if they
    count up from 0 or 1 without a gap, and have at most 20 values or five rows for each value. They
    are regression targets if they have over 20 values and fewer than two rows for each.

    With `ids` or `bags`, the inputs are `{"values": array, "ids": {column: array}}`. The values are
    those of the other columns, if there are any. `table_ids` gives the ids to sparse tables.

    Args:
        path: The file. All but Parquet may be compressed with gzip.
        label: The column to predict. A list of columns is a regression on all of them.
        task: Needed only where the labels are whole numbers that could be classes or quantities.
            Text is classes, and numbers with a fraction are targets, which are standardized. The
            label -100 is left out.
        features: The columns to learn from, in that order. By default all but the label are used,
            without the row index that pandas or R writes.
        ignore: Columns to leave out.
        categorical: Columns whose cells are categories whatever they look like, such as postal
            codes. The label may be one of them.
        ids: Columns that name things, such as users, by text or by whole numbers. Letter case and
            leading zeros count. But if all have one length, a file to validate or predict on may
            drop the zeros. A cell that would be a missing number is padding.
        ids_as: With `"keys"`, a whole number is its own 64-bit key, and other ids are hashed. Two
            ids of a file that would share a key are refused. With `"rows"`, ids are row numbers.
        bags: Columns with any number of ids in a cell. In JSON Lines and Parquet they may be lists.
        bag_separator: What stands between those ids.
        bag_size: The most ids that a cell may hold. By default, the most that one in `path` has.
        missing: With `"fill"`, a missing number is read as the training mean, and an empty category
            as zeros. `"error"` refuses both. A missing label is always an error.
        unseen: With `"fill"`, a category that no training row has is read as zeros. `"error"`
            refuses it.
        validation_fraction: The share of the rows that is held out, without `validation_path`.
        split_seed: Chooses those rows, in the same way on every machine: it starts the generator
            SplitMix64, which ranks them.
        validation_path: A file with the rows to hold out.
        header: For a file without a header, the names of its columns; or false, and they are called
            `column 1`, `column 2` and so on. A file to predict for may then lack the header too. By
            default a header that looks like an example is refused, and true accepts it.
        delimiter: The character between cells, where a space stands for any run of blanks. By
            default it is whichever of comma, semicolon, tab, bar and blanks fits the file. Excel's
            `sep=;` line overrides it.
        decimal: The file's decimal mark, for columns whose numbers do not show it, such as `1.234`.
        encoding: The encoding of a file that has no byte-order mark, such as `"cp1250"`. By default
            such a file is read as UTF-8, or else as Windows-1252.
    """
    check_choice("task", task, "classification", "regression", None)
    check_choice("missing", missing, "fill", "error")
    check_choice("unseen", unseen, "fill", "error")
    check_choice("ids_as", ids_as, "keys", "rows")
    check_bags(bag_separator, bag_size)
    check_choice("decimal", decimal, ".", ",", None)
    delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n\0'):
        raise UsageError(f'delimiter is {delimiter!r}, but must be one character, such as ";".')
    names = _names(label)
    if not names or not all(map(fold_name, names)):
        raise UsageError(f"label is {label!r}, but must name a column.")

    given = [] if header is None or isinstance(header, bool) else _names(header)
    expected = Expected(
        wanted=given or names,
        labels=names,
        header=header if header is None else header is True,
        layouts=[given] * bool(given),
        delimiter=delimiter,
        encoding=encoding,
        ids=[*_names(ids), *_names(bags)],
        training=True,
    )
    columns = read_columns(Path(path).expanduser(), expected)
    labels = [columns.find(name, "the label") for name in names]
    declared = {columns.find(name, "in categorical") for name in _names(categorical)}
    places = choose_features(columns, labels, features and _names(features), _names(ignore))
    separators = id_columns(columns, _names(ids), _names(bags), bag_separator, {*labels, *declared})
    for name in _names(ignore):
        separators.pop(columns.find(name, "in ignore"), None)
    places += [column for column in separators if column not in places]
    refuse_summaries(columns, declared, separators)
    numeric = [x for x in places if x not in {*declared, *separators} and looks_numeric(columns, x)]
    counted = (
        task == "regression"
        or len(labels) > 1
        or (labels[0] not in declared and looks_numeric(columns, labels[0], label=True))
    )
    numeric += labels if counted else []
    marks = training_marks(columns, numeric, decimal)
    numbers = read_numbers(columns, numeric, marks)
    refuse_sums(columns, numbers)
    if validation_path is None:
        train, held = split(columns.count, validation_fraction, split_seed, path)
    else:
        train = np.arange(columns.count)

    described, problems, named = {}, [], {}
    feature: dict[str, Any] | None
    for column in places:
        try:
            if column in separators:
                kind, separator = ids_as.removesuffix("s"), separators[column]
                feature, named[column] = id_feature(columns, column, kind, separator, bag_size)
            elif column in numbers:
                if features is None:
                    refuse_numeric_id(columns, column, numbers[column])
                feature = numeric_feature(numbers[column][train])
            else:
                feature = categorical_feature(columns, column, train, declared=column in declared)
        except UsageError as error:  # Most tables have several such columns; name them at once.
            problems.append(str(error))
            if len(problems) == _NAMED_COLUMNS:
                break
            continue
        if feature:
            described[column] = {"name": columns.names[column], **feature}
        else:
            name = quote(columns.names[column])
            _log.warning(f"Column {name} of {path} is empty in all training rows, and is left out.")
    if problems:
        raise UsageError("\n".join(problems))
    check_width(columns, list(described.values()))
    preprocessing: dict[str, Any] = {
        "kind": "table",
        "features": list(described.values()),
        "labels": [columns.names[column] for column in labels],
        "missing": missing,
        "unseen": unseen,
        "delimiter": delimiter,
        "decimal": decimal,
        "encoding": encoding,
        "found": {
            "delimiter": columns.delimiter,
            "columns": columns.names if expected.header is False else None,
            "decimals": {columns.names[column]: mark.sign for column, mark in marks.items()},
        },
    }

    classes = None
    if counted:
        targets = read_targets(columns, labels, numbers)
        source = f"The label {quote(names[0])} of {path}"
        task = task or ("regression" if len(labels) > 1 else evident_task(targets[:, 0], source))
    if task == "regression":
        scaled = Targets(targets[train], len(labels), source)
        preprocessing["target"], answers = scaled.stored, scaled(targets)
    elif len(labels) > 1:
        raise UsageError(f"label names {len(labels)} columns, but classification takes one.")
    else:
        words = class_words(columns, labels[0], numbers, declared=labels[0] in declared)
        classes = find_classes(
            columns, labels[0], words, settled=bool(task) or labels[0] in declared
        )
        answers = class_numbers(words, classes)

    inputs = encoder(columns, list(described), numbers, named, preprocessing)
    if validation_path is None:
        validation = {"inputs": inputs(held), "labels": answers[held]}
    else:
        validation = _read_validation(validation_path, preprocessing, classes or scaled, counted)
    return Dataset(
        train={"inputs": inputs(train), "labels": answers[train]},
        validation=validation,
        classes=None if classes is None else len(classes),
        class_names=classes,
        preprocessing=preprocessing,
    )


def _names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _read_validation(
    path: PathLike, preprocessing: Mapping[str, Any], classes: list[str] | Targets, counted: bool
) -> dict[str, Any]:
    names = preprocessing["labels"]
    inputs, columns, numbers = encode_file(
        Path(path).expanduser(), preprocessing, also=names if counted else ()
    )
    labels = [columns.find(name, "the label") for name in names]
    if isinstance(classes, Targets):
        return {"inputs": inputs, "labels": classes(read_targets(columns, labels, numbers))}
    words = class_words(columns, labels[0], numbers, declared=True)
    answers = class_numbers(words, classes)
    if (unknown := (answers < 0) & (answers != LEFT_OUT)).any():
        row = int(unknown.argmax())
        raise UsageError(
            f"{columns.cell(row, labels[0])}: {quote(words.at(row))} is not "
            f"among the training classes, {listed(classes)}; correct it, or delete the row."
        )
    return {"inputs": inputs, "labels": answers}
