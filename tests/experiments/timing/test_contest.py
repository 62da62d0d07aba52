"""The decisions, on a machine whose clock and noise are made up."""

import dataclasses
import math
import random

import pytest
from scipy import stats

from fnpar._errors import UsageError
from fnpar.experiments.timing.contest import Budget, Contest, Gain

A, A2, B, C = {"a": 1}, {"a": 2}, {"b": 1}, {"c": 1}
COMPILING = 10


class Machine:
    """A step takes a second, times the factors of its changes, times `noise(now)`."""

    def __init__(self, factors, noise=lambda now: 1):
        self.factors, self.noise, self.now, self.compiled = factors, noise, 0.0, []

    def prepare(self, changes):
        self.now += COMPILING
        self.compiled.append(changes)
        if (factor := self.factor(changes)) == math.inf:
            raise UsageError("No room.")
        return Step(self, changes, factor)

    def factor(self, changes):
        known = [factor for own, factor in self.factors if own == changes]
        return known[0] if known else math.prod(self.factor({k: x}) for k, x in changes.items())

    def run(self, seconds=10_000):
        budget = Budget(seconds, lambda: self.now)
        candidates = [changes for changes, _ in self.factors if len(changes) == 1]
        return Contest(Step(self, {}, 1), self.prepare, budget, COMPILING).run(candidates)


@dataclasses.dataclass(eq=False)
class Step:
    machine: Machine
    changes: dict
    turn_seconds: float

    def turn(self):
        seconds = self.turn_seconds * self.machine.noise(self.machine.now)
        self.machine.now += seconds
        return seconds


def noisy(seed):
    """It drifts by a half, jitters by 5%, and takes three times as long for one turn in twenty."""
    draw = random.Random(seed)
    return lambda now: (
        (1.25 + math.sin(now / 100) / 4)
        * draw.lognormvariate(0, 0.05)
        * (3 if draw.random() < 0.05 else 1)
    )


@pytest.mark.parametrize(
    ("factors", "winner", "gain"),
    [
        ([(A, 0.9), (A2, 0.8), (B, 1.1)], A2, 0.2),
        ([(A, 0.9), (A2, 0.8), (B, 0.5), (C, 1)], A2 | B, 0.6),
        ([(A, 0.8), (B, 0.9), (A | B, 1.2)], A, 0.2),
        ([(A, 0.8), (B, 0.9), (A | B, math.inf)], A, 0.2),
        ([(A, 0.97), (B, 0.97)], A | B, 1 - 0.97**2),
        ([(A, 0.97), (B, 1.5)], None, None),
        ([], None, None),
    ],
)
def test_the_winner(factors, winner, gain):
    found = Machine(factors).run().winner
    assert (found and (found[0], found[1].median)) == (winner and (winner, pytest.approx(gain)))


def test_noise_seldom_wins_and_seldom_hides_a_gain():
    def winners(factor):
        factors = [({key: 1}, 1) for key in "bcdefgh"] + [(A, factor)]
        return [Machine(factors, noisy(seed)).run().winner for seed in range(100)]

    assert sum(map(bool, winners(1))) <= 2
    assert sum(bool(x and "a" in x[0]) for x in winners(0.8)) >= 90


@pytest.mark.parametrize("seconds", [0, 15, 31, 45, 60, 90, 150])
def test_the_time_is_kept_and_every_candidate_is_accounted_for(seconds):
    candidates = [{"a": value} for value in range(6)]
    machine = Machine([(x, 0.9 - x["a"] / 100) for x in candidates])
    result = machine.run(seconds)
    assert machine.now <= seconds
    assert [changes for changes, _ in result.gains] == machine.compiled
    assert machine.compiled + result.untried == candidates
    assert (result.winner and [result.winner[0]]) == (machine.compiled[-1:] or None)
    assert bool(result.winner) == (seconds > 30)


def test_a_slow_compilation_makes_the_next_ones_seem_slow_too():
    machine = Machine([(A, 0.5), (B, 0.5)])
    budget = Budget(45, lambda: machine.now)
    result = Contest(Step(machine, {}, 2), machine.prepare, budget, 0.1).run([A, B])
    assert (machine.compiled, result.untried[0]) == ([A], B)


def test_a_machine_that_turns_slow_ends_the_rounds_without_a_verdict():
    result = Machine([(A, 0.5)], lambda now: 20).run(60)
    assert (result.winner, result.gains, result.untried) == (None, [], [A])


def test_a_candidate_that_runs_out_of_memory_in_a_later_turn_cannot_win(monkeypatch):
    def turn(self, turn=Step.turn):
        if self.changes == A and self.machine.now > 50:
            raise UsageError("No room.")
        return turn(self)

    monkeypatch.setattr(Step, "turn", turn)
    result = Machine([(A, 0.5), (B, 0.9)]).run()
    assert (result.winner[0], result.dropped) == (B, [(A, "No room.")])


@pytest.mark.parametrize("count", range(1, 14))
def test_the_range_is_that_of_the_sign_test(count):
    gains = random.Random(count).sample(range(count), count)
    interval = stats.quantile_test(gains, alternative="greater").confidence_interval(0.95)
    least = -math.inf if math.isnan(interval.low) else interval.low
    assert Gain.of(gains) == ((count - 1) / 2, least, count - 1 - least)
