"""`should_stop` in a process that is alone."""

import concurrent.futures
import signal

import pytest

from fnpar.cluster import preemption
from fnpar.cluster.session import Stops, session
from tests.cluster.processes import python

STOPS = [signal.SIGTERM, signal.SIGINT]


@pytest.mark.parametrize("number", STOPS)
def test_a_loop_of_ones_own_is_asked_to_stop(start, number):
    program = python("""
        import itertools, fnpar
        assert not fnpar.should_stop(0)
        ready()
        step = next(step for step in itertools.count(1) if fnpar.should_stop(step))
        assert fnpar.should_stop(step + 1)
        print("saved")
    """)
    process = start(*program)
    process.expect("ready")
    process.signal(number)
    assert "saved" in process.exits_with(0).output


def test_a_second_ctrl_c_ends_it(start):
    process = start(*python("import fnpar; fnpar.should_stop(0); ready(); time.sleep(600)"))
    process.expect("ready")
    process.signal(signal.SIGINT)
    process.expect("Ctrl-C again")
    process.signal(signal.SIGINT)
    process.exits_with(-signal.SIGINT)


def test_a_program_that_has_ceased_to_ask_still_ends(start):
    program = python("""
        from fnpar.cluster import preemption
        preemption._GRACE_SECONDS = 0.1
        preemption.should_stop(0)
        signal.raise_signal(signal.SIGTERM)
        time.sleep(600)
    """)
    start(*program).exits_with(143)


def test_a_forked_worker_still_obeys_sigterm(start):
    program = python("""
        import multiprocessing, fnpar
        fnpar.should_stop(0)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(os.getpid)
            pool.apply_async(exec, ("open('busy', 'w'); import time; time.sleep(600)",))
            wait_for("busy")
        assert not fnpar.should_stop(1)
    """)
    start(*program).exits_with(0)


@pytest.mark.parametrize("number", STOPS)
def test_catching_leaves_all_as_it_was(monkeypatch, number):
    monkeypatch.setattr(session, "stops", Stops())
    handlers = list(map(signal.getsignal, STOPS))
    with preemption.catching():
        assert not preemption.should_stop(0)
        signal.raise_signal(number)
        assert preemption.should_stop(1)
    assert list(map(signal.getsignal, STOPS)) == handlers
    assert preemption.heed() == 128 + number

    def fit():
        with preemption.catching():
            return preemption.should_stop(0)

    assert not fit()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert not pool.submit(fit).result()
    assert list(map(signal.getsignal, STOPS)) == handlers
