"""The watchdog's judgment, on a clock of the test's own."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnpar.cluster.stalls import Judge, Parting, Pulse

TIMEOUT = 10
WAITS = Pulse(steps=5, waiting=True)
DONE = Pulse(steps=5, finished=True)


def watch(pulses, *, frozen=(), seconds=150):
    """The time of the first verdict, and that verdict, for ranks that stay as they are."""
    judge = Judge(len(pulses), TIMEOUT)
    for now in range(seconds):
        reports = {
            rank: pulse._replace(serial=min(now, 2) if rank in frozen else now)
            for rank, pulse in enumerate(pulses)
        }
        if verdict := judge.review(now, reports):
            return now, verdict
    return None, None


@pytest.mark.parametrize(
    ("pulses", "when", "blamed", "words"),
    [
        ([WAITS, Pulse(steps=5, place="load.py:3"), WAITS], 10, [1], "rank 1 .* at load.py:3"),
        # Dispatch is asynchronous, so the others may be waiting for a result in their own code.
        ([Pulse(steps=6), Pulse(steps=5)], 10, [1], "rank 1 made no progress"),
        ([Pulse(steps=5), Pulse(steps=9, excused=True)], 10, [0], "rank 0 made no progress"),
        ([Pulse(steps=5), WAITS._replace(calls=1, excused=True)], 10, [0], "rank 0 made no"),
        ([WAITS, WAITS], 10, [], "every rank has waited"),
        ([Pulse(calls=1, waiting=True), Pulse()], 100, [1], "after 0 steps"),
    ],
)
def test_a_stall_is_blamed_on_the_rank_behind(pulses, when, blamed, words):
    now, verdict = watch(pulses)
    assert (now, verdict.blamed) == (when, blamed)
    assert re.search(words, verdict.cause)


@pytest.mark.parametrize(
    "pulses",
    [
        [Pulse(steps=5), Pulse(steps=5)],
        [WAITS, Pulse(steps=5, excused=True)],
        [WAITS._replace(calls=1), Pulse(steps=5, excused=True)],
    ],
)
def test_idle_and_excused_ranks_are_no_stall(pulses):
    assert watch(pulses) == (None, None)


@pytest.mark.parametrize(
    ("pulses", "when", "ranks"),
    [
        ([DONE, DONE], 0, [0, 1]),
        ([Pulse(steps=5), DONE], 2, [1]),
        ([WAITS, DONE], 2, [1]),
        ([DONE, Pulse(steps=6)], 0, [0]),
        ([DONE._replace(steps=6), DONE], 0, [1]),
    ],
)
def test_ranks_part_soon_after_one_has_finished(pulses, when, ranks):
    assert watch(pulses) == (when, Parting(ranks, 5))


def test_after_a_stop_ranks_part_only_when_all_are_done_or_one_needs_another():
    done, busy, waits = (x._replace(stopped=True) for x in (DONE, Pulse(steps=5), WAITS))
    assert watch([busy, done]) == (None, None)
    assert watch([done, done]) == (0, Parting([0, 1], 5))
    assert watch([waits, done]) == (2, Parting([1], 5))


@pytest.mark.parametrize(("other", "asks"), [(WAITS, True), (Pulse(steps=5), False)])
def test_places_are_asked_for_only_before_a_verdict(other, asks):
    judge, asked = Judge(2, TIMEOUT), []
    for now in range(TIMEOUT):
        judge.review(now, {0: other._replace(serial=now), 1: Pulse(now, steps=5)})
        asked.append(judge.suspicious)
    assert asked == [False] * 5 + [asks] * 5


def test_ranks_do_not_try_to_part_from_a_silent_one():
    judge = Judge(2, TIMEOUT)
    verdicts = [judge.review(now, {0: DONE._replace(serial=now), 1: WAITS}) for now in range(11)]
    assert not any(verdicts[:10])
    assert "No sign of life from rank 1" in verdicts[10].cause


@pytest.mark.parametrize("others", [WAITS, Pulse(steps=5, excused=True), Pulse(steps=1)])
def test_a_silent_rank_is_found_whatever_it_last_said(others):
    now, verdict = watch([others, WAITS._replace(excused=True), others], frozen=[1])
    assert (now, verdict.blamed) == (2 + TIMEOUT, [1])
    assert "No sign of life from rank 1" in verdict.cause


@given(st.lists(st.integers(1, TIMEOUT - 1), min_size=1, max_size=20))
def test_slow_progress_is_no_stall(durations):
    judge = Judge(2, TIMEOUT)
    steps = [step for step, duration in enumerate(durations, 1) for _ in range(duration)]
    for now, step in enumerate(steps):
        reports = {0: Pulse(now, step + 8, waiting=True), 1: Pulse(now, step)}
        assert judge.review(now, reports) is None


def test_steps_that_never_finish_are_a_stall_and_slow_ones_are_not():
    def verdicts(running):
        judge = Judge(2, 10.0)
        for now, count in enumerate(running):
            yield judge.review(4.0 * now, dict.fromkeys((0, 1), Pulse(now + 1, 9, running=count)))

    assert not any(verdicts([4, 4, 3, 3, 2, 2, 1, 1, 0, 0, 0, 0, 0]))
    assert "every rank has waited" in list(verdicts([4, 4, 4, 4]))[-1].cause
