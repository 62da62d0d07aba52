"""How long ranks and launchers wait for each other."""

import os

from fnpar._errors import UsageError

_LONGEST = 1e8  # Three years, which stands for inf where JAX wants an int32.


def stall(seconds: float | None = None) -> float:
    """The wait for a rank or launcher that has gone silent or got stuck."""
    return _choose("stall_timeout", seconds, 60.0)


def deadline(stall_timeout: float) -> float:
    """The wait for a rank that is late with work that may take long, such as a save."""
    return _choose("stall_deadline", None, 20 * stall_timeout)


def join() -> float:
    """The wait for all processes or hosts to turn up."""
    return _choose("join_timeout", None, 300.0)


def _choose(name: str, given: float | str | None, default: float) -> float:
    if given is None:
        name = f"FNPAR_{name.upper()}"
        given = os.environ.get(name) or default
    try:
        if float(given) >= 1:
            return min(float(given), _LONGEST)
    except (TypeError, ValueError):
        pass
    raise UsageError(f"{name} is {given!r}, but must be a number of seconds, 1 or more, or inf.")
