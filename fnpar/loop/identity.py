"""What makes a resumed run the same run: its data, its seeds, and whatever the caller names."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from fnpar._errors import UsageError
from fnpar.cluster import together, watchdog
from fnpar.loop.feeds import OTHER_DATA, Fingerprint, changed_fields, fingerprint, joined
from fnpar.loop.logs import jsonable
from fnpar.step import states_in


class Identity:
    """That of this call of `fit`, to be held against a checkpoint's. All processes make one."""

    def __init__(
        self, state: Any, rows: Any, facts: Mapping[str, Any] | None, known: Fingerprint | None
    ) -> None:
        """`rows` is None for an iterable, whose feed compares its batches. `known` is theirs."""
        self._seeds = _seeds(state)
        self._facts = jsonable(facts or {})
        self._data = known
        if rows is not None and known is None:
            with watchdog.excused("fingerprinting the data"):
                self._data = together(lambda: fingerprint(rows), joined)

    def to_json(self) -> dict[str, Any]:
        return {"facts": self._facts, "data": self._data}

    def require_same_run(self, saved: Mapping[str, Any], restored: Any) -> None:
        """`saved` is what `fit` stored with the state `restored`. Format 1 has no identity."""
        if "identity" not in saved:
            return
        before = saved["identity"]["facts"]
        pairs = [(name, before[name], now) for name, now in self._facts.items() if name in before]
        seeds = zip(_seeds(restored), self._seeds, strict=True)
        pairs += [("the seed", was, now) for was, now in seeds if None not in (was, now)]
        if changes := [
            f"{x} was {json.dumps(a)}, now {json.dumps(b)}" for x, a, b in pairs if a != b
        ]:
            raise UsageError(
                f"The checkpoint is of another run: {'; '.join(changes)}. Change it back, or start "
                "in a new folder."
            )

    def has_new_data(self, saved: Mapping[str, Any], size: int | None, *, allowed: bool) -> bool:
        """Whether the data, of `size` examples or an iterable, is other than the checkpoint's."""
        if (before := saved["epoch_size"]) != size:
            was = f"{before} examples" if before else "an iterable"
            change = (
                f"{was}, but the data now {f'has {size} examples' if size else 'is an iterable'}"
            )
        elif self._data is None:
            return False
        elif "identity" not in saved:
            return allowed
        elif fields := changed_fields(saved["identity"]["data"], self._data):
            change = f"other data, with other values in {', '.join(fields)}"
        else:
            return False
        if not allowed:
            raise UsageError(f"The checkpoint was trained on {change}. {OTHER_DATA}")
        return True


def _seeds(tree: Any) -> list[int | None]:
    """A state that is abstract, or was donated, is only a template and has none."""

    def seed(data: Any) -> int | None:
        if not isinstance(data, jax.Array) or data.is_deleted():
            return None
        high, low = np.asarray(data).tolist()
        return high << 32 | low

    return [seed(x.seed) for x in states_in(tree)]
