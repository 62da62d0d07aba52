"""Work on files that all processes share, with one outcome for all of them.

A process that raised alone would leave the others waiting for it, so errors travel like results.
"""

import errno
from collections.abc import Callable
from typing import Any, TypeVar

from fnpar._errors import UsageError
from fnpar.cluster import agreement

T = TypeVar("T")
Exchange = Callable[[Any, Callable[[list[Any]], Any]], Any]


def _on_main_thread(value: Any, reduce: Callable[[list[Any]], Any]) -> Any:
    import jax

    values = agreement.gather(value)
    return agreement.broadcast(reduce(values) if jax.process_index() == 0 else None)


def on_first_process(action: Callable[[], T]) -> T:
    """Runs `action` on process 0, and gives all processes its JSON result or its error."""
    return together(lambda: None, lambda _: action())


def together(
    act: Callable[[], Any],
    decide: Callable[[list[Any]], T],
    *,
    undo: Callable[[], None] = lambda: None,
    exchange: Exchange = _on_main_thread,
) -> T:
    """Every process runs `act`, process 0 runs `decide` on their results, and all get its result.

    Results must be JSON. If either function raises anywhere, process 0 runs `undo`, and then all
    processes raise.
    """
    import jax

    own_errors: list[Exception] = []

    def outcome_of(function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        try:
            return {"result": function(*args)}
        except Exception as error:  # Any error must reach the others. It is raised again below.
            own_errors.append(error)
            return _packed(error)

    def conclude(outcomes: list[dict[str, Any]]) -> dict[str, Any]:
        failures = [outcome for outcome in outcomes if "error" in outcome]
        last = failures[0] if failures else outcome_of(decide, [o["result"] for o in outcomes])
        if "error" in last:
            outcome_of(undo)
        return last

    own = outcome_of(act)
    outcome = exchange(own, conclude) if jax.distributed.is_initialized() else conclude([own])
    if "error" not in outcome:
        return outcome["result"]
    if outcome["rank"] == jax.process_index():
        raise own_errors[0]
    if outcome["kind"] == "UsageError":
        raise UsageError(outcome["error"])
    if outcome["kind"] == "OSError":
        raise OSError(outcome["errno"], f"{outcome['error']} (on rank {outcome['rank']})")
    raise RuntimeError(f"Rank {outcome['rank']} failed with {outcome['kind']}: {outcome['error']}")


def _packed(error: Exception) -> dict[str, Any]:
    import jax

    packed = {"rank": jax.process_index(), "kind": type(error).__name__, "error": str(error)}
    if isinstance(error, OSError):
        reason = error.strerror or str(error)
        packed |= {"kind": "OSError", "errno": error.errno or errno.EIO, "error": reason}
    return packed
