"""Numbers as people read them."""

from __future__ import annotations

import math

MISSING = "\u2013"


def plain(value: float, digits: int = 4) -> str:
    """With `digits` significant digits, and a prefix from 10,000 on.

    >>> plain(0.098077), plain(1437), plain(43008, 3), plain(3e20)
    ('0.09808', '1,437', '43k', '3e20')
    """
    if not math.isfinite(value):
        return "not finite"
    value = float(f"{value:.{digits}g}") + 0.0
    if 1e4 <= abs(value) < 1e15:
        power = int(math.log10(abs(value)) // 3)
        return f"{value / 1000**power:.{digits}g}{' kMGT'[power]}"
    if 1e3 <= abs(value) < 1e4:
        return f"{value:,.{max(digits, 4)}g}"
    mantissa, _, exponent = f"{value:.{max(digits, 3)}g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def tick(value: float) -> str:
    thousands = 1000 <= abs(value) < 10_000 and value % 100 == 0
    return f"{value / 1000:g}k" if thousands else plain(value, 8)


def size(count: float, digits: int = 3) -> str:
    """Bytes, in powers of 1,000 so that an axis's round numbers stay round."""
    power = min(int(math.log10(max(count, 1)) // 3), 5)
    return f"{plain(count / 1000**power, digits)} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def duration(seconds: float) -> str:
    unit, length = time_unit(seconds)
    return f"{plain(seconds / length, 3)} {unit}"


def time_unit(seconds: float) -> tuple[str, int]:
    return ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 300 else ("s", 1)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def metric(name: str) -> str:
    return "AUC" if name == "auc" else name


def is_fraction(name: str, low: float, high: float) -> bool:
    """Whether a metric is an accuracy to show in percent, rather than one logged in percent."""
    return name.endswith("accuracy") and low >= 0 and high <= 1
