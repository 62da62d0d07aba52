"""Jobs of real JAX processes. Start-up is slow, so one job may go through several faults."""

import os
import signal
import socket
import time
from pathlib import Path

import pytest

from fnpar.cluster.addresses import free_port
from tests.cluster.processes import WORKER, python

IMPATIENT = {"FNPAR_STALL_TIMEOUT": 4}
RESULT = r"result \[2.5 2.5\]"


def listening(pid):
    """The local addresses, as in /proc/net, of a process's listening or bound sockets."""
    own = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6", "udp", "udp6")]
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()[1:]]
    mine = [row for row in rows if f"socket:[{row[9]}]" in own and row[3] in ("0A", "07")]
    return [row[1].partition(":")[0] for row in mine]


def test_a_job_agrees_on_loopback_and_dies_on_sigterm_if_it_never_asks(start, tmp_path):
    program = python("""
        import fnpar
        fnpar.__version__ = f"1.{RANK}"
        try:
            fnpar.init(cpu_devices=2)
        except fnpar.UsageError as error:
            print(error)
        fnpar.__version__ = "1.0"
        fnpar.init()
        fnpar.init()
        import jax, numpy as np
        from jax.experimental.multihost_utils import process_allgather
        from fnpar.cluster import agreement
        assert (jax.device_count(), jax.process_index()) == (6, RANK)
        assert process_allgather(np.int32(RANK)).tolist() == [0, 1, 2]
        for i in range(12):
            assert agreement.broadcast({"from": [RANK, i]}) == {"from": [0, i]}
        assert agreement.gather(RANK) == [0, 1, 2]
        agreement.require_same({"seed": "0"})
        try:
            agreement.require_same({"rate": "1", "seed": "0" if RANK else "7"})
        except fnpar.UsageError as error:
            print(error)
        ready()
        time.sleep(600)
    """)
    cache = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    job = start.launch("-n 3", *program, env=cache)
    pids = job.pids(3)
    addresses = [address for pid in pids.values() for address in listening(pid)]
    assert len(addresses) >= 4  # The coordinator, and Gloo on each rank.
    assert set(addresses) <= {"0100007F", "0000000000000000FFFF00000100007F"}
    assert len(job.find("seed is 7 on rank 0, but 0 on ranks 1, 2")) == 3
    assert len(job.find("fnpar is 1.1 on rank 1, but 1.0 on rank 0")) == 3
    assert list(tmp_path.glob("cache/*-cache"))  # JAX's own, as the user has asked.
    os.kill(pids[2], signal.SIGTERM)
    assert "Restart" not in job.exits_with(143).output


def test_tasks_meet_past_a_proxy_share_out_their_gpus_and_stop_at_the_same_step(start):
    program = python("""
        import itertools, urllib.request, fnpar, jax
        from jax.experimental.multihost_utils import process_allgather
        del os.environ["JAX_PLATFORMS"]  # JAX has read it, and fnpar is to believe in the GPUs.
        fnpar.init()
        print("GPU", jax.config.values["jax_cuda_visible_devices"], "of", jax.process_count())
        print("NCCL on", os.environ["NCCL_SOCKET_IFNAME"])
        print("Downloads by", urllib.request.getproxies()["https"])
        for step in itertools.count():
            process_allgather(step)
            if fnpar.should_stop(step):
                break
            step == 5 and ready()
        print("stopped at", step)
    """)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {f"{kind}_proxy": url for kind in ("grpc", "https", "http", "all")}
        env |= {name.upper(): url for name in env} | {"no_proxy": "a.invalid", "NO_PROXY": None}
        env |= {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1, "FNPAR_JOIN_TIMEOUT": 120}
        env |= {"FNPAR_COORDINATOR": f"localhost:{free_port()}", "NCCL_SOCKET_IFNAME": None}
        env |= {"CUDA_VISIBLE_DEVICES": "4,5"}
        tasks = [start(*program, env=env | {"SLURM_PROCID": rank}) for rank in range(2)]
        tasks[1].expect("ready")
        tasks[1].signal(signal.SIGTERM)
        for rank, task in enumerate(tasks):
            expected = f"GPU {rank} of 2\nNCCL on =lo,lo0\nDownloads by {url}\n"
            assert expected in task.exits_with(0).output
            assert "proxy" not in task.output
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert tasks[0].find(r"stopped at \d+") == tasks[1].find(r"stopped at \d+") != []


@pytest.mark.slow
@pytest.mark.parametrize(("target", "number"), [(1, signal.SIGTERM), ("launcher", signal.SIGINT)])
def test_all_ranks_stop_at_the_same_step(start, target, number):
    job = start.launch("-n 2", *WORKER, "endless", 0)
    os.kill(job.pids(2).get(target, job.popen.pid), number)
    first, second = job.exits_with(0).find(r"stopped at (\d+) with (\d+)")
    assert len({*first, *second}) == 1


def test_a_stuck_rank_is_named(start):
    program = python("""
        import fnpar
        from fnpar.cluster import watchdog
        fnpar.init()
        watchdog.beat()
        time.sleep(600 * RANK)
        with watchdog.waiting():
            time.sleep(600)
    """)
    job = start.launch("-n 2 --max-restarts 0", *program, env=IMPATIENT).exits_with(1)
    (cause,) = job.find(r"(?m)^fnpar: (Rank .*)")
    assert "Stall: rank 1 made no progress for 4 s after 1 steps, at <string>" in cause


@pytest.mark.slow
def test_faults_are_named_and_long_work_is_not_one(start):
    faults = ["freeze", 0, "stick", 1, "short", 1, "raise", 0, "slow", 1]
    job = start.launch("-n 2 --max-restarts 4", *WORKER, *faults, env=IMPATIENT).exits_with(0)
    frozen, stuck, short, raised = job.find(r"(?m)^fnpar: (Rank .*)")
    assert "No sign of life from rank 0 for 4 s" in frozen
    assert "Stall: rank 1 made no progress for 4 s after 5 steps" in stuck
    assert "worker.py" in stuck
    assert "in misbehave" in stuck
    assert "Unequal step counts: rank 1 finished after 5 steps" in short
    assert "Rank 0 exited with code 1: KeyError: 'no such example'" in raised
    assert len(job.find(RESULT)) == 2


@pytest.mark.slow
def test_a_rank_that_uses_a_checkpointer_alone_is_a_stall(start):
    program = python("""
        import fnpar
        from fnpar.cluster import watchdog
        checkpoints = fnpar.Checkpointer("checkpoints")
        fnpar.init()
        for step in range(1 + RANK):  # An accelerator lets rank 1 queue steps without rank 0.
            watchdog.beat()
        time.sleep(600) if RANK else checkpoints.restore_params({})
    """)
    job = start.launch("-n 2 --max-restarts 0", *program, env=IMPATIENT)
    assert "Stall: rank 0 made no progress" in job.exits_with(1).output


@pytest.mark.slow
def test_a_rank_that_keeps_freezing_is_dropped_and_not_its_accuser(start):
    options = "-n 2 --min-processes 1"
    job = start.launch(options, *WORKER, "freeze", 1, "raise", 1, "none", 0, env=IMPATIENT)
    assert "No sign of life from rank 1" in job.exits_with(0).output
    assert "Dropping rank 1" in job.output
    assert len(job.find(RESULT)) == 1


@pytest.mark.slow
def test_ranks_with_different_programs_are_refused(start):
    for rank in start.by_hand(*WORKER, "program", 1):
        assert rank.exits_with(2).find(r"program is \w+ on rank 1, but \w+ on rank 0")


@pytest.mark.slow
def test_ranks_with_different_versions_are_not_restarted(start):
    program = python("import fnpar; fnpar.__version__ += '+x' * RANK; fnpar.init()")
    job = start.launch("-n 2", *program).exits_with(2)
    assert job.find(r"fnpar: Rank .* fnpar is \S+\+x on rank 1")
    assert "Restart" not in job.output


@pytest.mark.slow
def test_a_job_may_be_suspended_for_longer_than_the_time_out(start, tmp_path):
    program = python("import fnpar; fnpar.init(); ready(); wait_for('resumed')")
    job = start.launch("-n 2 --max-restarts 0", *program, env=IMPATIENT)
    pids = job.pids(2).values()
    for number, pause in (signal.SIGSTOP, 5), (signal.SIGCONT, 1):
        for pid in pids:
            os.kill(pid, number)
        time.sleep(pause)
    (tmp_path / "resumed").touch()
    job.exits_with(0)


@pytest.mark.slow
def test_a_program_may_leave_the_job_and_go_on(start):
    program = python("""
        import jax, fnpar
        fnpar.init(stall_timeout=4)
        jax.distributed.shutdown()
        time.sleep(5 * RANK)
    """)
    start.launch("-n 2 --max-restarts 0", *program).exits_with(0)


@pytest.mark.slow
def test_a_program_may_use_jax_distributed_itself(start):
    program = python("""
        import jax, fnpar._compat
        from fnpar.cluster import agreement
        address = os.environ["FNPAR_COORDINATOR"]
        jax.distributed.initialize(
            address, 2, RANK, coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        fnpar._compat.start_backends(gloo_host="127.0.0.1")
        fnpar.init()
        assert agreement.gather("x" * 40 * RANK) == ["", "x" * 40]
        assert not fnpar.should_stop(0)
    """)
    start.launch("-n 2 --max-restarts 0", *program).exits_with(0)
