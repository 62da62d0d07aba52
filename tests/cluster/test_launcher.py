"""`fnpar launch` on one host, with children that need no JAX."""

import os
import signal
import sys
import tempfile

import pytest

from fnpar import UsageError
from fnpar.cli.main import main
from fnpar.cluster.launcher import gpus
from tests.cluster.processes import FNPAR, is_alive, python, wait_until

SLEEP = python("ready(); time.sleep(600)")
SAVES = python("""
    def save(number, frame):
        time.sleep(0.3 + RANK)
        print("saved after", signal.Signals(number).name)
        sys.exit(128 + number)
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGINT, save)
    signal.signal(signal.SIGUSR1, lambda *_: print("got USR1"))
    ready()
    time.sleep(600)
""")


def test_output_is_prefixed_in_whole_lines_and_logged_as_it_is(start, tmp_path):
    program = python("""
        for i in range(300):
            os.write(1, b"%d:" % i)
            os.write(1, str(RANK).encode() * 500 + b"\\n")
        os.write(2, b"[bold]\\xff no newline")
    """)
    job = start.launch("-n 3 --log-dir logs", *program).exits_with(0)
    for rank in range(3):
        lines = [f"{i}:" + str(rank) * 500 for i in range(300)]
        assert job.find(rf"(?m)^\[rank {rank}\] (\d+:\d*)$") == lines
        assert f"[rank {rank}] [bold]\ufffd no newline\n" in job.output
        log = (tmp_path / f"logs/rank-{rank}.log").read_bytes()
        assert b"[bold]\xff no newline" in log
        assert log.count(str(rank).encode() * 500) == 300
    assert sorted(os.listdir(tmp_path / "logs")) == [f"rank-{rank}.log" for rank in range(3)]


def test_arguments_reach_the_command_untouched(start):
    arguments = ["-n", "--", "a b", "$HOME;", "--max-restarts", ""]
    job = start.launch("-n 1", *python("print(sys.argv[1:])"), *arguments).exits_with(0)
    assert f"[rank 0] {arguments}" in job.output


def test_the_launcher_imports_no_jax(start):
    job = start(sys.executable, "-X", "importtime", *FNPAR[1:], "launch", "-n", "1", "--", "true")
    imported = set(job.exits_with(0).find(r"\| +(\w+)\S*\n"))
    assert "fnpar" in imported
    assert not imported & {"jax", "jaxlib", "numpy"}


def test_the_first_failure_is_reported_and_restarts_run_out(start, tmp_path):
    program = python("""
        from pathlib import Path
        if RANK == 2:
            Path(f"pid{RESTARTS}").write_text(str(os.getpid()))
            raise OSError("the disk is on fire")
        pid = Path(f"pid{RESTARTS}")
        while not (pid.exists() and pid.read_text()) or Path("/proc", pid.read_text()).exists():
            time.sleep(0.01)
        time.sleep(0.3 + 600 * RANK)
        sys.exit(9)
    """)
    job = start.launch("-n 3 --log-dir logs", *program).exits_with(1)
    assert len(job.find("fnpar: Rank 2 exited with code 1: OSError: the disk is on fire")) == 4
    assert job.find(r"Restart (\d) of 3") == ["1", "2", "3"]
    assert (tmp_path / "logs/rank-2.log").read_text().count("OSError: the disk") == 4


@pytest.mark.parametrize(("options", "code"), [("", 2), ("--max-restarts 0", 7)])
def test_no_restart_after_a_mistake_or_when_none_is_allowed(start, options, code):
    program = python(f"ready(); sys.exit({code}) if RANK else time.sleep(600)")
    job = start.launch(f"-n 2 {options}", *program).exits_with(code)
    assert len(job.find(r"\[rank 1\] ready")) == 1


def test_a_killed_rank_stops_the_others_and_all_start_again(start):
    program = python("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ready()
        time.sleep(0 if RESTARTS else 600)
    """)
    job = start.launch("-n 3", *program)
    pids = job.pids(3)
    os.kill(pids[1], signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, pids.values())))
    assert "Rank 1 was killed by SIGKILL" in job.exits_with(0).output
    assert len(job.find("ready")) == 6


@pytest.mark.parametrize(
    ("sent", "received"),
    [
        (signal.SIGTERM, signal.SIGTERM),
        pytest.param(signal.SIGINT, signal.SIGINT, marks=pytest.mark.slow),
        pytest.param(signal.SIGHUP, signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_signals_are_passed_on_once_and_ranks_get_time_to_save(start, sent, received):
    job = start.launch("-n 2", *SAVES)
    job.pids(2)
    job.signal(signal.SIGUSR1)
    job.expect("got USR1", 2)
    os.killpg(job.popen.pid, sent)  # As a terminal does.
    job.exits_with(128 + received)
    assert job.find(r"saved after (\w+)") == [received.name] * 2
    assert "Restart" not in job.output


def test_a_program_under_a_shell_gets_the_signal_and_time_to_save(start):
    job = start.launch("-n 2", "sh", "-c", '"$@"; echo after', "sh", *SAVES)
    job.pids(2)
    job.signal(signal.SIGTERM)
    assert len(job.exits_with(143).find("saved after SIGTERM")) == 2


def test_a_rank_that_sigterm_kills_ends_the_job_without_a_restart(start):
    job = start.launch("-n 2", *SLEEP)
    os.kill(job.pids(2)[1], signal.SIGTERM)
    assert "Restart" not in job.exits_with(143).output


def test_a_failure_while_stopping_is_reported_and_not_restarted(start):
    program = python("""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("could not save" if RANK else 143))
        ready()
        time.sleep(600)
    """)
    job = start.launch("-n 2", *program)
    job.pids(2)
    job.signal(signal.SIGTERM)
    assert "Rank 1 exited with code 1: could not save" in job.exits_with(1).output
    assert "Restart" not in job.output


def test_a_second_ctrl_c_kills(start):
    job = start.launch(
        "-n 2", *python("signal.signal(2, signal.SIG_IGN); ready(); time.sleep(600)")
    )
    pids = job.pids(2)
    job.signal(signal.SIGINT)
    job.expect("Ctrl-C again")
    job.signal(signal.SIGINT)
    job.exits_with(130)
    assert not any(map(is_alive, pids.values()))


@pytest.mark.parametrize("ending", ["launcher killed", "group killed", "success"])
def test_nothing_is_left_behind(start, ending):
    program = python(f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = os.fork()
        if child:
            print("pids", os.getpid(), child)
        time.sleep(0 if child and {ending == "success"} else 600)
    """)
    job = start.launch("-n 2", *program)
    pids = [int(pid) for pair in job.expect(r"pids (\d+) (\d+)", 2) for pid in pair]
    if ending == "success":
        job.exits_with(0)
    else:
        job.signal(signal.SIGTERM)  # What kills the ranks later must survive this.
        job.expect("asking the ranks to stop")
        (os.kill if ending == "launcher killed" else os.killpg)(job.popen.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_command_that_makes_its_own_process_group_is_still_reached(start, number):
    job = start.launch("-n 2", "timeout", "150", *SLEEP)
    pids = job.pids(2).values()
    job.signal(number)
    wait_until(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize(
    ("replicas", "size"),
    [(12, 3), *(pytest.param(n, 2, marks=pytest.mark.slow) for n in (8, None))],
)
def test_a_rank_that_keeps_failing_is_dropped(start, replicas, size):
    program = python(f"""
        from fnpar.cluster import notes
        size, slot = int(os.environ["FNPAR_PROCESSES"]), os.environ["FNPAR_LOCAL_RANK"]
        if {replicas}:
            notes.declare_replicas({replicas}, devices=size)
        if size == 4:
            sys.exit(5) if slot == "1" else time.sleep(600)
        print("slot", slot, "of", size)
    """)
    job = start.launch("-n 4 --min-processes 2", *program).exits_with(0)
    assert "Dropping rank 1" in job.output
    expected = [(str(rank), slot, str(size)) for rank, slot in enumerate("023"[:size])]
    assert sorted(job.find(r"\[rank (\d)\] slot (\d) of (\d)")) == expected


def test_each_rank_gets_one_gpu(start):
    program = python("print('gpu', os.environ['CUDA_VISIBLE_DEVICES'])")
    env = {"CUDA_VISIBLE_DEVICES": "3,GPU-ab,5", "JAX_PLATFORMS": None}
    job = start.launch("-n 2", *program, env=env).exits_with(0)
    assert sorted(job.find(r"\[rank (\d)\] gpu (\S+)")) == [("0", "3"), ("1", "GPU-ab")]


def test_gpus_are_counted_by_nvidia_smi(tmp_path):
    env = {"PATH": str(tmp_path)}
    assert gpus.share_out(2, env) == [{}, {}]
    mock = tmp_path / "nvidia-smi"
    mock.write_text("#!/bin/sh\necho 'GPU 0: A (UUID: GPU-1)'\necho 'GPU 1: A (UUID: GPU-2)'\n")
    mock.chmod(0o755)
    assert gpus.share_out(2, env) == [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in "01"]
    assert gpus.share_out(1, env) == [{}]
    assert gpus.share_out(3, env | {"JAX_PLATFORMS": "cpu"}) == [{}] * 3
    assert gpus.share_out(3, env | {"CUDA_VISIBLE_DEVICES": "-1"}) == [{}] * 3
    with pytest.raises(UsageError, match=r"-n is 3, .* shows 2"):
        gpus.share_out(3, env)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-n 0 -- true", "-n is 0"),
        ("-n 2 --max-restarts -1 -- true", "--max-restarts is -1"),
        ("-n 2 --min-processes 3 -- true", "--min-processes is 3, but the job has 2"),
        ("-n 2", "No command"),
        ("-n 2 -- train.py", "try: python train.py"),
        ("-n 2 --nodes 2 -- true", "needs this host's --node-rank"),
        ("-n 1 --nodes 2 --node-rank 2 --coordinator 127.0.0.1:1 -- true", "from 0 to 1"),
        ("-n 1 --nodes 2 --node-rank 0 --coordinator 127.0.0.1 -- true", "must be HOST:PORT"),
        ("-n 1 --log-dir file/logs -- true", "Cannot write logs"),
        ("-n 2 -- ./file", "Cannot run './file'"),
    ],
)
def test_mistakes_exit_with_2(tmp_path, monkeypatch, capfd, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    (tmp_path / "file").touch(mode=0o755)
    assert main(["launch", *arguments.split()]) == 2
    assert message in capfd.readouterr().err
