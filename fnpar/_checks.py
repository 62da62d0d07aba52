"""Checks on arguments, which every layer shares."""

import numbers
import operator
from typing import Any

from fnpar._errors import UsageError

MOST_STEPS = 2**31 - 1


def is_number(value: Any, kind: Any = numbers.Real) -> bool:
    """Python takes booleans for integers, and we do not."""
    return isinstance(value, kind) and not isinstance(value, bool)


def whole_number(name: str, value: Any, *, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name}={value!r} must be a whole number of at least {least}.")
    return operator.index(value)


def positive_int(name: str, value: Any) -> int:
    return whole_number(name, value, least=1)


def step_count(name: str, value: Any, *, least: int = 0) -> int:
    """One that a state's 32-bit counters can be compared with."""
    if (count := whole_number(name, value, least=least)) > MOST_STEPS:
        raise UsageError(f"{name}={count} must be at most {MOST_STEPS:,} steps.")
    return count


def fraction(name: str, value: Any) -> float:
    if not is_number(value) or not 0 <= float(value) < 1:
        raise UsageError(f"{name}={value!r} must be a number from 0 up to, but not including, 1.")
    return float(value)


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        listed = " or ".join(repr(choice) for choice in choices if choice is not None)
        raise UsageError(f"{name} is {value!r}, but must be {listed}.")
