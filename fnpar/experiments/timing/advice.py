"""The strategies that would spare a slow link, and the time that a step would then take.

Each is first estimated from its traced exchange, which also shows whether the config can use it.
That leaves out its arithmetic, so it is then compiled and timed, as far as there is time.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from fnpar._errors import UsageError
from fnpar.experiments.building import traffic_of
from fnpar.experiments.config import Config, Table
from fnpar.experiments.timing import settings
from fnpar.experiments.timing.bench import Bench, Pace, Variant, paces
from fnpar.experiments.timing.contest import Budget
from fnpar.experiments.timing.link import Link

# A longer period costs accuracy, so it ends where the syncs add this share to the steps.
_TOLERATED = 0.25
_LONGEST_PERIOD, _FEWEST_SYNCS = 64, 16
_LEAST_SPEEDUP = 1.2
# No other program takes turns with these, so their timing must outlast a slow spell of the machine.
_TURNS, _SECONDS = 7, 15.0
_ONE_BIT = {"rule": {"name": "one_bit"}}


@dataclasses.dataclass(frozen=True)
class Suggestion:
    variant: Variant
    pace: Pace
    is_timed: bool = False

    @property
    def period(self) -> int:
        """The least power of two that is long enough, and that a run has room for."""
        if self.variant.period == 1:
            return 1
        period, steps = 2, self.variant.config.schedule.steps or 0
        longest = min(_LONGEST_PERIOD, steps // _FEWEST_SYNCS)
        while 2 * period <= longest and self.pace.sync / period > _TOLERATED * self.pace.step:
            period *= 2
        return period

    @property
    def seconds(self) -> float:
        return self.pace.seconds(self.period)

    @property
    def changes(self) -> Table:
        period = {"period": self.period} if self.period > 1 else {}
        changes = self.variant.changes
        return changes | {"strategy": changes["strategy"] | period}


@dataclasses.dataclass
class Adviser:
    """For a config whose link is the limit.

    Attributes:
        own: The pace of the config as it is.
        computation: The seconds of a step that no strategy saves.
    """

    bench: Bench
    link: Link
    own: Pace
    computation: float

    def estimates(self) -> list[Suggestion]:
        """Of each way to spare the link, the first strategy that the config can use."""
        firsts = (next(self._usable(way), None) for way in _ways(self.bench.config))
        return list(filter(None, firsts))

    def timed(
        self, estimates: Sequence[Suggestion], budget: Budget, preparing: float
    ) -> list[Suggestion]:
        """Those that help. Each needs a state of its own, so this comes after all other timing."""
        found: list[Suggestion] = []
        longest = self.own.seconds(self.bench.original.period) / _LEAST_SPEEDUP
        for number, suggestion in enumerate(estimates):
            with contextlib.suppress(UsageError):  # It does not fit in memory.
                before = budget.left()
                if suggestion.seconds < longest and not suggestion.is_timed and before > preparing:
                    self.bench.release()
                    program = self.bench.step(suggestion.variant)
                    preparing = max(preparing, before - budget.left())
                    share = budget.left() / (len(estimates) - number) - preparing
                    (pace,) = paces([program], budget, _TURNS, min(_SECONDS, share))
                    suggestion = Suggestion(suggestion.variant, pace, is_timed=True)
                if suggestion.seconds < longest:
                    found.append(suggestion)
        return found

    def _usable(self, strategies: Sequence[Table]) -> Iterator[Suggestion]:
        config = self.bench.config
        for strategy in strategies:
            changes: Table = {"strategy": strategy}
            changes |= {"run.shard_gradients": False} if config.run.shard_gradients else {}
            try:
                variant = self.bench.variant(changes)
                traffic = traffic_of(variant.config, variant.task, variant.shapes)
            except UsageError:
                continue
            if variant.config.strategy == self.bench.original.config.strategy:
                yield Suggestion(variant, self.own, is_timed=True)  # Only its period is new.
            else:
                period = variant.shapes.strategy.period
                sync = period * self.link.seconds(traffic, period)
                yield Suggestion(variant, Pace(self.computation, sync))


def _ways(config: Config) -> list[list[Table]]:
    """Fewer exchanges, smaller ones, and both. A strategy that takes a period is kept."""
    own = config.strategy.model_dump()
    own |= {"adaptive": False} if own.get("adaptive") else {}  # It would soon be short again.
    periodic = [own] if settings.takes(config, "period") else []
    periodic += [{"name": "diloco"}, {"name": "local_sgd"}]
    periodic = [x | {"period": settings.TIMED_PERIOD} for x in periodic]
    compressed = [{"name": "one_bit_sgd"}, {"name": "power_sgd"}]
    return [periodic, compressed, [x | _ONE_BIT for x in periodic if "rule" not in x]]
