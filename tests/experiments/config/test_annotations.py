import datetime
import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import pytest

from fnpar import UsageError
from fnpar.experiments.config.annotations import check

DAY = datetime.date(2024, 1, 2)
ARRAY_LIKE, UNSET = jax.typing.ArrayLike, inspect.Parameter.empty


def argument(annotation, default=UNSET):
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter("x", kind, default=default, annotation=annotation)


@pytest.mark.parametrize(
    ("parameter", "good", "bad", "message"),
    [
        (argument(float), 1, math.nan, "x is nan, but must be a number."),
        (argument(float | None), math.inf, True, "must be a number."),
        (argument(int), 10**30, 1.0, "must be an integer."),
        (argument(str | os.PathLike[str]), "a", DAY, "x is 2024-01-02, but must be a string."),
        (argument(datetime.date), DAY, "2024-01-02", "must be a date."),
        (argument(ARRAY_LIKE), 1, True, "must be a number."),
        (argument(tuple[ARRAY_LIKE, ARRAY_LIKE]), [1, 0.5], [1, True], "of 2, each item a number"),
        (argument(list[tuple[int, int]]), [[1, 2]], [[1]], "a list, each item a list of 2"),
        (argument(Iterable[int]), [], ["a"], "a list, each item an integer."),
        (argument(Sequence[str]), ["a"], "a", 'Did you mean ["a"]?'),
        (argument(Mapping[str, int]), {"a": 1}, [], "must be a table."),
        (argument(Literal["min", "max"] | None), "min", "mx", "did you mean max?"),
        (argument(Literal[8, 16]), 8, 8.0, "x is 8.0, but must be 8 or 16."),
        (argument(Literal[1] | None), 1, True, "x is true, but must be 1."),
        (argument(Literal[True, 0]), True, 1, "must be true or 0."),
        (argument(Sequence[Literal[0, 1]]), [0, 1], [False], "each item 0 or 1."),
        (argument(jax.typing.DTypeLike), "float16", 16, "must be a string."),
        (argument(UNSET, default=3), 0.5, "3", "must be a number."),
        (argument(Any, default=False), True, 1, "must be true or false."),
    ],
)
def test_a_value_must_be_of_the_type_as_it_stands(parameter, good, bad, message):
    check("x", good, parameter)
    with pytest.raises(UsageError) as caught:
        check("x", bad, parameter)
    assert message in str(caught.value)


@pytest.mark.parametrize("annotation", [Callable[[int], int] | None, Path, jax.Array])
def test_only_an_open_type_takes_a_string_for_an_object(annotation):
    for anything in (UNSET, Any, annotation | Any):
        check("x", "a", argument(anything, default=None))
    with pytest.raises(UsageError, match="takes a Python object"):
        check("x", "a", argument(annotation))
