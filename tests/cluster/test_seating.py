"""Hosts that come and go, as the referee sees them on a clock of the test's own."""

import dataclasses
import itertools
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fnpar.cluster.launcher.messages import Exit, Order, Report
from fnpar.cluster.launcher.referee import Referee

STALL, JOIN = 10, 30


@dataclasses.dataclass
class Host:
    identity: str
    nodes: int
    code: int = 0  # What its rank exits with as soon as it starts.
    signal: int | None = None
    order: Order = dataclasses.field(default_factory=Order)
    attempt: str = ""


class Cluster:
    """Hosts of one process each, whose program takes `start_up` seconds to its first step."""

    def __init__(self, nodes, replicas=12, *, restarts=1, saves=True, start_up=2, absent=()):
        self.referee = Referee(nodes, restarts, 1, STALL, JOIN)
        self.replicas, self.saves, self.start_up = replicas, saves, start_up
        self.now, self.hosts, self.sizes, self.starts = 0.0, {}, [], []
        self._names, self._paused = map(str, itertools.count()), None
        for node in sorted(set(range(nodes)) - set(absent)):
            self.add(node)

    def add(self, node, **options):
        self.hosts[node] = Host(next(self._names), max(node + 1, self.referee.nodes), **options)
        return self.hosts[node]

    def run(self, seconds, until=lambda: False):
        """Returns the size of each attempt so far."""
        for _ in range(2 * seconds):
            self.now += 0.5
            for node, host in list(self.hosts.items()):
                self._exchange(node, host)
            if until():
                break
        return self.sizes

    def _exchange(self, node, host):
        report, order = Report(node, host.nodes, 1, host.identity, host.attempt), host.order
        report = dataclasses.replace(report, signal=host.signal)
        if order.action == "run" and (node, 0) in order.seats:
            whole = all(n in self.hosts and not self.hosts[n].code for n, _ in order.seats)
            trains = whole and self.now - self.starts[-1] >= self.start_up
            if node == 0 and order.pause and trains and self.saves:
                self._paused = order.attempt
            paused = self._paused == order.attempt
            # A rank with a mistake has another config too.
            replicas = 7 if host.code == 2 else self.replicas
            report = dataclasses.replace(
                report,
                running=not (paused or host.code),
                exits=[Exit(order.seats.index((node, 0)), host.code, 1)] if host.code else [],
                replicas=(replicas, len(order.seats)) if trains or host.code else None,
                can_pause=trains and self.saves and node == 0,
                paused=paused,
            )
        host.order = self.referee.hear(self.now, report)
        if host.order.action == "exit":
            del self.hosts[node]
        elif host.order.action == "run":
            host.attempt = host.order.attempt
            if host.order.restarts == len(self.sizes):
                self.sizes.append(len(host.order.seats))
                self.starts.append(self.now)

    @property
    def news(self):
        return "\n".join(self.referee.order.news)


def test_late_and_further_hosts_join_at_no_cost_in_restarts():
    job = Cluster(2, restarts=0, absent=[1])
    assert job.run(JOIN - 1) == []
    assert job.run(9) == [1]
    for node, sizes in [(1, [2]), (2, [2, 3]), (3, [2, 3, 4]), (4, [2, 3, 4]), (7, [2, 3, 4, 6])]:
        job.add(node)
        assert job.run(15) == [1, *sizes]
    assert job.news.count("spare") == 1
    assert "Keeping node 4 spare: the replicas split over no larger job." in job.news


def test_hosts_that_come_together_join_together_and_the_job_trains_between_joins():
    job = Cluster(1, start_up=100)
    job.run(110)
    for node in (1, 2):
        job.add(node)
        job.run(2)
    assert job.run(10) == [1, 3]
    job.add(3)
    assert job.run(180) == [1, 3]
    assert job.run(30) == [1, 3, 4]


def test_a_job_that_does_not_save_is_left_alone_until_it_fails():
    job = Cluster(1, saves=False)
    job.run(5)
    job.add(1)
    assert job.run(100, until=lambda: job.referee.order.pause) == [1]
    assert "only once it trains in a loop that saves" in job.news
    job.hosts[0].code = 1
    assert job.run(5, until=lambda: len(job.sizes) > 1) == [1, 2]


def test_a_spare_replaces_a_lost_host_at_once_and_may_itself_leave():
    job = Cluster(2, replicas=2)
    job.run(5)
    job.add(2)
    leaving = job.add(3)
    job.run(5)
    leaving.signal = signal.SIGINT
    assert (job.run(5), leaving.order.code, job.referee.order.action) == ([2], 130, "run")
    del job.hosts[1]
    assert job.run(STALL + 5) == [2, 2]
    assert job.referee.order.seats == [(0, 0), (2, 0)]


@pytest.mark.parametrize("moment", ["pause", "start"])
def test_a_host_that_dies_while_joining_costs_no_restart_and_waits_ever_longer(moment):
    job = Cluster(1, restarts=0)
    job.run(5)
    waits = []
    for _ in range(4):
        job.add(1)
        came = job.now
        job.run(999, until=lambda: job.referee.order.pause)
        waits.append(job.now - came)
        job.run(9 * (moment == "start"), until=lambda: job.sizes[-1] == 2)
        del job.hosts[1]
        assert job.run(8)[-1] == 1
    assert [wait // STALL for wait in waits] == [0, 0, 1, 3]
    job.add(1)
    assert job.run(99)[-1] == 2


def test_a_newcomer_with_a_mistake_ends_no_job_and_waits_until_it_is_mended():
    job = Cluster(2, restarts=0)
    job.run(5)
    job.add(2, code=2)
    assert job.run(200) == [2, 3, 2]
    assert "Rank 2 exited with code 2.\nThe join of node 2 has failed." in job.news
    job.add(2)
    assert job.run(15) == [2, 3, 2, 3]
    job.hosts[2].code = 2  # It is a member now.
    job.run(2)
    assert (job.referee.order.action, job.referee.order.code) == ("exit", 2)


@settings(max_examples=15)
@given(
    st.sampled_from([4, 12]),
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 2), st.integers(0, 25)), max_size=6),
)
def test_whatever_hosts_do_the_job_ends_up_as_large_as_it_can_be(replicas, events):
    job = Cluster(2, replicas, restarts=99)
    job.run(5)
    for node, event, seconds in events:
        job.hosts.pop(node, None)
        if event:
            job.add(node, code=event - 1)
        job.run(seconds)
    for node in [node for node, host in job.hosts.items() if host.code]:
        job.add(node)
    best = max(size for size in range(1, len(job.hosts) + 1) if replicas % size == 0)
    job.run(3 * STALL)
    job.run(4000, until=lambda: job.sizes[-1] == best)
    assert job.sizes[-1] == best
    assert all(replicas % size == 0 for size in job.sizes)
