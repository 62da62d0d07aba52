"""`init`, `should_stop` and the ways to exit, in a process that is alone."""

import concurrent.futures
import signal
import sys

import pytest

import fnpar
from fnpar.cluster import agreement, preemption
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
        ({"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}, "", 2, 1),
        ({"JAX_PLATFORMS": "cpu,cpu"}, "jax.devices()", 1, 1),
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
            pool.apply_async(time.sleep, (600,))
            time.sleep(0.2)
        assert not fnpar.should_stop(1)
    """)
    start(*program).exits_with(0)


@pytest.mark.parametrize("number", STOPS)
def test_catching_leaves_all_as_it_was(monkeypatch, number):
    monkeypatch.setattr(preemption, "_state", preemption._State())
    handlers = list(map(signal.getsignal, STOPS))
    with preemption.catching():
        assert not preemption.should_stop(0)
        signal.raise_signal(number)
        assert preemption.should_stop(1)
    assert list(map(signal.getsignal, STOPS)) == handlers
    assert preemption.exit_code() == 128 + number

    def fit():
        with preemption.catching():
            return preemption.should_stop(0)

    assert not fit()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert not pool.submit(fit).result()
    assert list(map(signal.getsignal, STOPS)) == handlers


@pytest.mark.parametrize(
    ("ending", "seen"),
    [
        ("main(); sys.exit(3)", [3]),
        ("main(); raise SystemExit('why')", [1]),
        ("main(); exit(258)", [2]),
        ("sys.exit(main())", [4]),
        ("sys.exit((lambda: main() + 1)())", [5]),
        ("main(); sys.exit()", [0]),
        ("main()\ntry: sys.exit(3)\nexcept SystemExit as error: assert error.code == 3", []),
        ("main(); [(lambda: 0)() for _ in range(20_000)]; sys.exit(bool(sys.gettrace()))", [0]),
    ],
)
def test_the_code_of_a_system_exit_is_seen(start, tmp_path, ending, seen):
    (tmp_path / "program.py").write_text(
        "import sys\n"
        "from fnpar.cluster import system_exit\n"
        "def main():\n"
        "    system_exit.watch(lambda code: print('code', code))\n"
        "    return 4\n" + ending
    )
    for way in (["program.py"], ["-m", "program"]):
        process = start(sys.executable, *way).exits_with(*seen or [0])
        assert process.find(r"code (\d+)") == list(map(str, seen))
