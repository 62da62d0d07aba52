"""`init`, `should_stop` and the ways to exit, in a process that is alone."""

import concurrent.futures
import signal

import pytest

import fnpar
from fnpar.cluster import agreement, preemption
from fnpar.cluster.session import Stops, session
from tests.cluster.processes import python

STOPS = [signal.SIGTERM, signal.SIGINT]


def test_init_opens_no_socket_and_changes_no_handler(start):
    program = python("""
        import pathlib, jax, fnpar
        hooks = lambda: (sys.excepthook, sys.exit, signal.getsignal(15), signal.getsignal(2))
        before = hooks()
        fnpar.init(cpu_devices=3)
        fnpar.init(cpu_devices=5)
        assert jax.device_count() == 3 and not jax.distributed.is_initialized()
        assert hooks() == before
        assert not any(path.is_socket() for path in pathlib.Path("/proc/self/fd").iterdir())
    """)
    start(*program).exits_with(0)


@pytest.mark.parametrize(
    ("env", "before", "devices", "tunings"),
    [
        ({"JAX_NUM_CPU_DEVICES": 2, "FNPAR_TUNE_ALLOCATOR": 0}, "", 2, 0),
        pytest.param(
            {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"},
            "",
            2,
            1,
            marks=pytest.mark.slow,
        ),
        pytest.param({"JAX_PLATFORMS": "cpu,cpu"}, "jax.devices()", 1, 1, marks=pytest.mark.slow),
    ],
)
def test_init_respects_what_is_already_set(start, env, before, devices, tunings):
    program = python(f"""
        import jax, fnpar, fnpar.cluster.allocator
        fnpar.cluster.allocator.tune_allocator = lambda: print("tuned")
        {before}
        fnpar.init(cpu_devices=3)
        assert jax.device_count() == {devices}
    """)
    assert len(start(*program, env=env).exits_with(0).find("tuned")) == tunings


@pytest.mark.parametrize(
    "options", [{"cpu_devices": 0}, {"cpu_devices": 1.5}, {"stall_timeout": 0}]
)
def test_init_refuses_bad_arguments(options):
    with pytest.raises(fnpar.UsageError, match=f"{next(iter(options))} is"):
        fnpar.init(**options)


def test_agreement_is_trivial():
    agreement.require_same({"seed": "1"})
    assert agreement.broadcast({"a": [1]}) == {"a": [1]}


def test_a_difference_names_the_odd_rank():
    same, odd = {"seed": "0", "jax": "1"}, {"seed": "7", "jax": "1", "extra": "x"}
    assert agreement.describe_difference([same] * 3) is None
    message = agreement.describe_difference([odd, same, same])
    assert "seed is 7 on rank 0, but 0 on ranks 1, 2; extra is x on rank 0" in message
    assert "jax" not in message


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
