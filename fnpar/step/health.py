"""`state.health`: the count of skipped updates."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fnpar.strategies import Outcome


class Health(NamedTuple):
    """Updates skipped for non-finite values."""

    skipped: jax.Array
    """How many in all."""
    streak: jax.Array
    """How many in a row, up to now."""
    replica: jax.Array
    """The replica last to blame, or -1 if none has been, or if only the combination overflowed."""

    def after(self, outcome: Outcome) -> Health:
        return Health(
            self.skipped + outcome.skipped,
            jnp.where(outcome.applied, 0, self.streak + outcome.streak),
            jnp.where(outcome.skipped > 0, outcome.culprit, self.replica),
        )
