"""The launcher's decisions, on a clock of the test's own."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnpar.cluster.launcher.messages import Exit, Report
from fnpar.cluster.launcher.referee import Referee


def referee(nodes=1, min_processes=None, max_restarts=9):
    return Referee(nodes, max_restarts, min_processes, stall_timeout=10, join_timeout=100)


def fail(judge, slots, exits, **more):
    """Runs one attempt on one host to its failure, and returns the order that follows."""
    idle = Report(0, 1, slots, "a", **more)
    attempt = judge.hear(0, idle).attempt
    judge.hear(0, Report(0, 1, slots, "a", attempt, exits=exits, ended=True, **more))
    return judge.hear(0, idle)


@pytest.mark.parametrize(
    ("effect", "cause"),
    [
        (Exit(0, 1, age=0.3), Exit(1, -9, age=0.1)),
        (Exit(0, -6, age=0.3), Exit(1, 1, age=0.1)),
        (Exit(0, 1, age=0.3), Exit(1, 2, age=0.1)),
        (Exit(0, 1, age=0.1), Exit(1, 3, age=0.3)),
        (Exit(0, 143, age=0.3), Exit(1, 1, age=0.1)),
    ],
)
def test_a_cause_is_told_from_its_effects(effect, cause):
    order = fail(referee(max_restarts=0), 2, [effect, cause])
    assert (order.action, order.code, order.news) == ("exit", cause.code, [str(cause)])


@given(st.integers(2, 12), st.integers(1, 3), st.integers(1, 6), st.data())
def test_the_new_size_is_the_largest_that_fits(size, per_process, multiple, data):
    least, bad = data.draw(st.integers(1, size)), data.draw(st.integers(0, size - 1))
    replicas = size * per_process * multiple
    judge, declared = referee(min_processes=least), (replicas, size * per_process)
    # The rank that exits is not the one at fault.
    exits = [Exit((bad + 1) % size, 1, blamed=[bad])]
    assert len(fail(judge, size, exits, replicas=declared).seats) == size
    seats = fail(judge, size, exits, replicas=declared).seats
    fitting = [n for n in range(least, size) if replicas % (n * per_process) == 0]
    assert len(seats) == max(fitting, default=size)
    assert ((0, bad) in seats) == (not fitting)


def test_without_min_processes_no_rank_is_dropped():
    judge = referee()
    assert [len(fail(judge, 4, [Exit(1, 1)]).seats) for _ in range(4)] == [4] * 4


def test_a_rival_for_a_node_rank_is_turned_away():
    judge = referee(nodes=2)
    judge.hear(0, Report(1, 2, 1, "b"))
    assert judge.hear(1, Report(1, 2, 1, "rival")).action == "taken"
    assert judge.hear(1, Report(0, 2, 1, "a")).action == "run"


def test_ranks_that_a_cut_off_launcher_killed_are_no_success():
    judge = referee(nodes=2)
    judge.hear(0, Report(1, 2, 1, "b"))
    attempt = judge.hear(0, Report(0, 2, 1, "a")).attempt
    judge.hear(1, Report(0, 2, 1, "a", attempt, ended=True))
    assert judge.hear(1, Report(1, 2, 1, "b", attempt, ended=True, cut_short=True)).action == "wait"


def test_ranks_that_outlive_a_stop_are_asked_and_then_killed():
    judge = referee()
    attempt = judge.hear(0, Report(0, 1, 2, "a")).attempt

    def at(now):
        exits = [Exit(0, 130, age=now)]
        return judge.hear(now, Report(0, 1, 2, "a", attempt, True, exits, ended=True))

    assert [at(now).action for now in (1, 6, 59, 62)] == ["run", "stop", "stop", "exit"]
    assert judge.order.code == 130
