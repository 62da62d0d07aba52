"""The ways in which a rank can end, with real processes.

With the stall time-out at infinity nothing else ends a wait, so these tests need no stopwatch.
"""

import shutil
import signal

import pytest

from tests.cluster.processes import MPIRUN, WORKER, is_alive, python, wait_until

PATIENT = {"FNPAR_STALL_TIMEOUT": "inf"}
slow = pytest.mark.slow

ENDINGS = {
    "return": ("return 7", 7),  # To `sys.exit(main())`, which looked `exit` up before `init`.
    "exit": ("sys.exit(259)", 3),
    "raise": ("raise SystemExit('why')", 1),
    "mistake": ("raise fnpar.UsageError('a mistake')", 2),
    "thread": ("threading.Thread(target=time.sleep, args=(600,)).start(); {}['key']", 1),
}
PEERS = {
    "asleep": "time.sleep(600)",
    "collective": "multihost_utils.process_allgather(RANK)",
    "meeting": "agreement.gather(RANK)",
}


def job_with(culprit, ending, peer):
    return python(f"""
        import threading, fnpar
        from fnpar.cluster import agreement
        from jax.experimental import multihost_utils
        def main():
            fnpar.init()
            multihost_utils.process_allgather(RANK)
            if RANK == {culprit}:
                print("leaving")
                {ending}
            {PEERS[peer]}
        sys.exit(main())
    """)


@slow
@pytest.mark.parametrize(
    ("starter", "culprit", "ending", "peer"),
    [
        ("launch", 0, "return", "asleep"),
        ("launch", 1, "exit", "collective"),
        ("launch", 1, "raise", "meeting"),
        ("launch", 0, "mistake", "asleep"),
        ("launch", 1, "thread", "asleep"),
        ("mpirun", 1, "exit", "collective"),
        ("mpirun", 0, "return", "meeting"),
        ("mpirun", 0, "raise", "asleep"),
        ("mpirun", 1, "mistake", "meeting"),
        ("hand", 1, "mistake", "collective"),
        ("hand", 0, "exit", "collective"),
        ("hand", 1, "return", "meeting"),
        ("hand", 0, "thread", "meeting"),
    ],
)
def test_a_failing_rank_ends_the_job_with_its_code(start, starter, culprit, ending, peer):
    statement, code = ENDINGS[ending]
    program = job_with(culprit, statement, peer)
    if starter == "launch":
        job = start.launch("-n 2 --max-restarts 0", *program, env=PATIENT)
        job.expect(f"fnpar: Rank {culprit} exited with code {code}")
    elif starter == "mpirun":
        if not shutil.which("mpirun"):
            pytest.skip("needs Open MPI's mpirun")
        job = start(*MPIRUN.split(), *program, env=PATIENT)
    else:
        ranks = start.by_hand(*program, env=PATIENT)
        job = ranks[culprit]
        # JAX aborts a rank whose coordinator has crashed.
        ranks[1 - culprit].exits_with(1, -signal.SIGABRT if ending == "thread" else 1)
    assert "leaving" in job.exits_with(code).output


@pytest.mark.parametrize(
    ("fault", "culprit", "code"),
    [
        ("return", 1, 7),
        pytest.param("return", 0, 7, marks=slow),
        pytest.param("short", 1, 0, marks=slow),
    ],
)
def test_a_rank_that_leaves_in_mid_training_keeps_its_code_and_is_named(
    start, fault, culprit, code
):
    ranks = start.by_hand(*WORKER, fault, culprit, env=PATIENT | {"HASTY_EXITS": 1})
    ranks[culprit].exits_with(code)
    output = ranks[1 - culprit].exits_with(1).output
    assert f"Unequal step counts: rank {culprit} finished after 5 steps" in output


@slow
def test_a_wait_that_never_fails_does_not_outlast_a_rank_that_has_left(start):
    program = python("""
        import fnpar
        from fnpar.cluster import watchdog
        fnpar.init(stall_timeout=4)
        if RANK:
            with watchdog.waiting():  # As in an accelerator's collective.
                time.sleep(600)
    """)
    job = start.launch("-n 2 --max-restarts 0", *program).exits_with(1)
    assert job.find("fnpar: Rank 1 .* rank 0 finished after 0 steps")


@pytest.mark.parametrize("early", [0, pytest.param(1, marks=slow)])
def test_a_rank_that_succeeds_does_its_part_and_leaves_the_other_in_peace(start, tmp_path, early):
    program = python(f"""
        import atexit, fnpar, fnpar.cluster.stalls, jax, numpy as np
        fnpar.cluster.stalls.PARTING_SECONDS = 0.5
        atexit.register(print, "clean exit")
        hooks = lambda: (sys.exit, sys.excepthook, sys.gettrace(), dict(vars(SystemExit)))
        before = hooks()
        fnpar.init()
        assert hooks() == before
        ready()
        mesh = jax.sharding.Mesh(jax.devices(), "x")
        jax.set_mesh(mesh)
        split = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
        x = jax.make_array_from_process_local_data(split, np.ones((100, 100), np.float32))
        total = jax.jit(lambda x: x.sum()).lower(x).compile()  # On one line for both ranks.
        if RANK == {early}:
            total(x)  # Dispatched, and never waited for.
            open("ended", "w").close()
            sys.exit(0)
        wait_for("ended")
        time.sleep(1.5)  # Longer than a finished rank would wait, had it nothing left to do.
        print("total " + str(total(x)))
        wait_for("gone")
        assert not fnpar.should_stop(0)
        signal.raise_signal(signal.SIGTERM)
        assert fnpar.should_stop(1)
    """)
    job = start.launch("-n 2 --max-restarts 0", *program, env=PATIENT)
    pid = job.pids(2)[early]
    wait_until(lambda: not is_alive(pid), lambda: job.output)
    (tmp_path / "gone").touch()
    assert len(job.exits_with(0).find("clean exit")) == 2
    assert "total 20000.0" in job.output


@slow
def test_a_rank_may_compute_on_shared_arrays_for_long_after_another_has_left(start):
    program = python("""
        import fnpar, jax, numpy as np
        fnpar.init(stall_timeout=5)
        whole = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P())
        w = jax.make_array_from_process_local_data(whole, np.eye(300, dtype=np.float32))
        sample = jax.jit(lambda w: jax.lax.fori_loop(0, 300, lambda _, x: jax.nn.tanh(x @ w), w))
        end = time.monotonic() + 12
        while RANK == 0 and time.monotonic() < end:
            result = sample(w)
            result.block_until_ready()
        print("done")
    """)
    assert len(start.launch("-n 2 --max-restarts 0", *program).exits_with(0).find("done")) == 2


@slow
@pytest.mark.parametrize("starter", ["launch", "mpirun"])
def test_after_a_stop_one_rank_may_go_on_for_long(start, starter):
    if starter == "mpirun" and not shutil.which("mpirun"):
        pytest.skip("needs Open MPI's mpirun")
    program = python("""
        import itertools, fnpar
        from fnpar.cluster import agreement, preemption
        fnpar.init()
        with preemption.catching():
            signal.raise_signal(signal.SIGTERM)
            for step in itertools.count():
                agreement.gather(step)
                if fnpar.should_stop(step):
                    break
        if RANK == 0:
            time.sleep(15)  # Longer than the launcher lets a rank be that knows of no stop.
            print("report written")
        sys.exit(143)
    """)
    job = (
        start.launch("-n 2", *program) if starter == "launch" else start(*MPIRUN.split(), *program)
    )
    assert "report written" in job.exits_with(143).output


def test_a_lone_rank_with_a_mistake_is_not_restarted_and_cleans_up(start):
    program = python("""
        import atexit, fnpar
        atexit.register(print, "cleaned up")
        fnpar.init(cpu_devices=0)
    """)
    job = start.launch("-n 1", *program).exits_with(2)
    assert job.find("fnpar: Rank 0 exited with code 2: UsageError: cpu_devices is 0")
    assert len(job.find("cleaned up")) == 1


def test_an_exception_that_was_only_recorded_is_not_the_cause(start):
    program = python("""
        import code, fnpar
        try:
            fnpar.init(cpu_devices=0)
        except fnpar.UsageError:
            code.InteractiveInterpreter().runsource("raise fnpar.UsageError('old')")
        sys.exit("the real cause")
    """)
    job = start.launch("-n 1 --max-restarts 0", *program).exits_with(1)
    assert job.find("fnpar: Rank 0 exited with code 1: the real cause")
