"""Which settings are faster by more than the noise, found within a limit on time.

A candidate is compared with the config's own step in the same round, so that a machine's drift
cancels. The best of many looks better than it is, so the winners must win again in fresh rounds.
All processes get the same times and the same time left, and so decide alike.
"""

from __future__ import annotations

import dataclasses
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from fnpar._errors import UsageError
from fnpar.cluster import agreement
from fnpar.experiments.config import Table

FEWEST_ROUNDS = 5
"""In fewer, chance wins them all more often than `_RISK`."""
LEAST_GAIN = 0.05
"""Two compilations of equal work can differ by a little, however long they are timed."""
_MOST_ROUNDS = 13
_RISK = 0.05


@dataclasses.dataclass(frozen=True)
class Budget:
    """The time until `clock` shows `end`."""

    end: float
    clock: Callable[[], float] = time.monotonic

    def left(self) -> float:
        """On the process that has the least. All must ask together."""
        return min(agreement.gather(self.end - self.clock()))

    def less(self, seconds: float) -> Budget:
        return Budget(self.end - seconds, self.clock)


class Entrant(Protocol):
    """A compiled step."""

    turn_seconds: float

    @property
    def changes(self) -> Table: ...

    def turn(self) -> float:
        """The seconds for a step on the slowest process, or a `UsageError` on all."""


class Gain(NamedTuple):
    """The share of a step's time that is saved, and the range in which the true median lies."""

    median: float
    least: float
    most: float

    @classmethod
    def of(cls, gains: Sequence[float]) -> Gain:
        """By the sign test, which assumes nothing of the noise and shrugs off a disturbed turn."""
        count, ordered = len(gains), [-math.inf, *sorted(gains), math.inf]
        rank = 0
        while sum(math.comb(count, k) for k in range(rank + 1)) <= _RISK * 2**count:
            rank += 1
        return cls(statistics.median(gains), ordered[rank], ordered[-1 - rank])


@dataclasses.dataclass
class Result:
    gains: list[tuple[Table, Gain]] = dataclasses.field(default_factory=list)
    dropped: list[tuple[Table, str]] = dataclasses.field(default_factory=list)
    untried: list[Table] = dataclasses.field(default_factory=list)
    winner: tuple[Table, Gain] | None = None


@dataclasses.dataclass
class Contest:
    """Candidates against the config's own step.

    Attributes:
        base: That step.
        prepare: Compiles it with some changes, or raises a `UsageError` on all processes.
        preparing: The seconds that this takes, as far as is known.
    """

    base: Entrant
    prepare: Callable[[Table], Entrant]
    budget: Budget
    preparing: float

    def run(self, candidates: Sequence[Table]) -> Result:
        """Each candidate changes one key. The likeliest come first, in case time runs out."""
        self._result, self._order = Result(), random.Random(0)
        entrants: list[Entrant] = []
        for changes in candidates:
            needed = self._least([*entrants, self.base]) + self._least([self.base])
            entrants += self._admitted(changes, needed)
        # What is left beyond the fewest rounds goes first to the final, and to its compilation.
        kept = self.preparing + 2 * self._least([self.base])
        first = self._rounds(entrants, kept)
        final = self._rounds(self._finalists(first), 0.0)
        self._result.gains = [(x.changes, gain) for x, gain in (first | final).items()]
        won = [x for x, gain in final.items() if gain.least > 0 and gain.median >= LEAST_GAIN]
        if best := max(won, key=final.__getitem__, default=None):
            self._result.winner = best.changes, final[best]
        return self._result

    def _finalists(self, gains: dict[Entrant, Gain]) -> list[Entrant]:
        """The best, and the best of each key together, which may undo each other."""
        ahead = sorted((x for x in gains if gains[x].least > 0), key=gains.__getitem__)
        joint = {key: value for x in ahead for key, value in x.changes.items()}
        if len(joint) < 2:
            return ahead[-1:]
        return ahead[-1:] + self._admitted(joint, self._least(ahead[-2:]))

    def _least(self, entrants: Sequence[Entrant]) -> float:
        """The seconds for the fewest rounds that can decide anything."""
        return FEWEST_ROUNDS * sum(x.turn_seconds for x in (self.base, *entrants))

    def _admitted(self, changes: Table, needed: float) -> list[Entrant]:
        before = self.budget.left()
        if before < self.preparing + needed:
            self._result.untried.append(changes)
            return []
        try:
            return [self.prepare(changes)]
        except UsageError as error:
            self._result.dropped.append((changes, str(error)))
            return []
        finally:
            self.preparing = max(self.preparing, before - self.budget.left())

    def _rounds(self, entrants: Sequence[Entrant], kept: float) -> dict[Entrant, Gain]:
        """In each round, all take a turn in a new order. `kept` seconds are left if possible."""
        gains: dict[Entrant, list[float]] = {x: [] for x in entrants}
        active = list(entrants)
        for number in range(_MOST_ROUNDS):
            spare = self.budget.left() - kept * (number >= FEWEST_ROUNDS)
            if not active or spare < self._least(active) / FEWEST_ROUNDS:
                break
            order = self._order.sample([self.base, *active], len(active) + 1)
            seconds = {x: self._turn(x) for x in order}
            for entrant in active:
                if own := seconds[entrant]:
                    gains[entrant].append(1 - own / seconds[self.base])
                else:
                    del gains[entrant]
            active = [x for x in active if x in gains and Gain.of(gains[x]).most > 0]
        self._result.untried += [x.changes for x in gains if len(gains[x]) < FEWEST_ROUNDS]
        return {x: Gain.of(own) for x, own in gains.items() if len(own) >= FEWEST_ROUNDS}

    def _turn(self, entrant: Entrant) -> float:
        """0 for a candidate that has run out of memory."""
        try:
            return entrant.turn()
        except UsageError as error:
            if entrant is self.base:
                raise
            self._result.dropped.append((entrant.changes, str(error)))
            return 0.0
