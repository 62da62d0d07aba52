"""The watchdog's judgment, on a clock of the test's own."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnpar.cluster.stalls import BLOCKED, IN_CALLBACK, Judge, Parting, Pulse

TIMEOUT, DEADLINE = 10, 200
WAITS = Pulse(steps=5, waiting=True)
SAVES = Pulse(steps=5, doing="saving", place="a.py:1", spot="a:1")
DONE = Pulse(steps=5, finished=True)


def watch(pulses, *, frozen=(), seconds=150):
    """The time of the first verdict, and that verdict, for ranks that stay as they are."""
    judge = Judge(len(pulses), TIMEOUT, DEADLINE)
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
        ([Pulse(steps=5), Pulse(steps=9, doing="saving")], 10, [0], "rank 0 made no progress"),
        ([Pulse(steps=5), WAITS._replace(calls=1, doing="saving")], 10, [0], "rank 0 made no"),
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
        [WAITS, Pulse(steps=5, doing="saving")],
        [WAITS._replace(calls=1), Pulse(steps=5, doing="saving")],
    ],
)
def test_idle_and_excused_ranks_are_no_stall(pulses):
    assert watch(pulses) == (None, None)


@pytest.mark.parametrize(
    ("pulses", "blamed", "words"),
    [
        ([WAITS._replace(calls=1), SAVES], [1], "rank 1 made no .* while saving, at a.py:1"),
        ([SAVES, SAVES._replace(waiting=True)], [0], "rank 0 made no .* while saving"),
        ([SAVES._replace(looks=BLOCKED), SAVES], [1], "rank 1 made no .* while saving"),
        ([SAVES._replace(waiting=True, looks=x) for x in (IN_CALLBACK, BLOCKED)], [0], "rank 0"),
        ([SAVES._replace(waiting=True)] * 2, [], "every rank has waited .* while saving"),
        (
            [SAVES, SAVES._replace(place="b.py:2", spot="b:2"), SAVES],
            [],
            "rank 1 at b.py:2, and ranks 0, 2 at a.py:1",
        ),
    ],
)
def test_long_work_that_hangs_is_named_at_each_time_out_until_the_deadline(pulses, blamed, words):
    judge, notices = Judge(len(pulses), TIMEOUT, DEADLINE), {}
    for now in range(DEADLINE + 1):
        verdict = judge.review(now, {r: x._replace(serial=now) for r, x in enumerate(pulses)})
        assert bool(verdict) == (now == DEADLINE)
        notices |= {now: judge.notice} if judge.notice else {}
    assert list(notices) == list(range(TIMEOUT, DEADLINE, TIMEOUT))
    assert all(re.search(words, text) and f"for {at} s" in text for at, text in notices.items())
    assert verdict.blamed == blamed
    assert re.search(f"{words}.* FNPAR_STALL_DEADLINE", verdict.cause)


@pytest.mark.parametrize(
    "pulses_at",
    [
        lambda now: [SAVES, SAVES._replace(place="elsewhere/a.py:1")],
        lambda now: [SAVES._replace(looks=BLOCKED)] * 2,
        lambda now: [SAVES._replace(waiting=True, looks=IN_CALLBACK)] * 2,
        lambda now: [SAVES, SAVES._replace(spot=f"b:{now // 50}")],
        lambda now: [WAITS._replace(calls=1), SAVES._replace(work=now // 150)],
        lambda now: [SAVES, Pulse(steps=5, spot="b:2")],
        lambda now: [SAVES, SAVES._replace(looks=BLOCKED) if now % 50 < 5 else SAVES],
    ],
    ids=["alike", "devices", "callbacks", "moving", "advancing", "not waited for", "by turns"],
)
def test_work_that_is_only_slow_outlasts_the_deadline(pulses_at):
    judge = Judge(2, TIMEOUT, DEADLINE)
    for now in range(3 * DEADLINE):
        reports = {rank: pulse._replace(serial=now) for rank, pulse in enumerate(pulses_at(now))}
        assert judge.review(now, reports) is None


def test_a_rank_has_the_whole_time_out_after_its_long_work():
    judge = Judge(2, TIMEOUT, DEADLINE)
    for now in range(50 + TIMEOUT + 1):
        late = SAVES if now < 50 else Pulse(steps=5)
        verdict = judge.review(now, {0: WAITS._replace(serial=now), 1: late._replace(serial=now)})
        assert bool(verdict) == (now == 50 + TIMEOUT)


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
    judge, asked = Judge(2, TIMEOUT, DEADLINE), []
    for now in range(TIMEOUT):
        judge.review(now, {0: other._replace(serial=now), 1: Pulse(now, steps=5)})
        asked.append(judge.suspicious)
    assert asked == [False] * 5 + [asks] * 5


def test_ranks_do_not_try_to_part_from_a_silent_one():
    judge = Judge(2, TIMEOUT, DEADLINE)
    verdicts = [judge.review(now, {0: DONE._replace(serial=now), 1: WAITS}) for now in range(11)]
    assert not any(verdicts[:10])
    assert "No sign of life from rank 1" in verdicts[10].cause


@pytest.mark.parametrize("others", [WAITS, Pulse(steps=5, doing="saving"), Pulse(steps=1)])
def test_a_silent_rank_is_found_whatever_it_last_said(others):
    now, verdict = watch([others, WAITS._replace(doing="saving"), others], frozen=[1])
    assert (now, verdict.blamed) == (2 + TIMEOUT, [1])
    assert "No sign of life from rank 1" in verdict.cause


@given(st.lists(st.integers(1, TIMEOUT - 1), min_size=1, max_size=20))
def test_slow_progress_is_no_stall(durations):
    judge = Judge(2, TIMEOUT, DEADLINE)
    steps = [step for step, duration in enumerate(durations, 1) for _ in range(duration)]
    for now, step in enumerate(steps):
        reports = {0: Pulse(now, step + 8, waiting=True), 1: Pulse(now, step)}
        assert judge.review(now, reports) is None


def test_steps_that_never_finish_are_a_stall_and_slow_ones_are_not():
    def verdicts(running):
        judge = Judge(2, 10.0, DEADLINE)
        for now, count in enumerate(running):
            yield judge.review(4.0 * now, dict.fromkeys((0, 1), Pulse(now + 1, 9, running=count)))

    assert not any(verdicts([4, 4, 3, 3, 2, 2, 1, 1, 0, 0, 0, 0, 0]))
    assert "every rank has waited" in list(verdicts([4, 4, 4, 4]))[-1].cause
