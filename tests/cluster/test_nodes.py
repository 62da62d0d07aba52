"""Several launchers in one job, on loopback, with children that need no JAX."""

import os
import signal
import socket

import pytest

from fnpar.cluster.addresses import free_port
from tests.cluster.processes import is_alive, python, wait_until

UNTIL_RESTART = python("""
    print("place", *(os.environ[f"FNPAR_{x}"] for x in ("RANK", "PROCESSES", "COORDINATOR")))
    ready()
    time.sleep(0 if RESTARTS else 600)
""")


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def node(start, port):
    def launch(rank, program=UNTIL_RESTART, options="-n 1 --nodes 2", **env):
        place = f"--node-rank {rank} --coordinator 127.0.0.1:{port}"
        return start.launch(f"{options} {place}", *program, env=env)

    return launch


def test_hosts_restart_together(node):
    second = node(1, options="-n 2 --nodes 2")  # Before there is anyone to answer it.
    second.expect("Logs are in")
    first = node(0)
    first.pids(1)
    os.kill(second.pids(2)[2], signal.SIGKILL)
    for launcher in (first, second):
        assert "Rank 2 was killed by SIGKILL" in launcher.exits_with(0).output
    places = [launcher.find(r"place (\d) 3 (\S+)") for launcher in (first, second)]
    assert [sorted(rank for rank, _ in found) for found in places] == [["0"] * 2, list("1122")]
    assert {address for _, address in places[0]} == {address for _, address in places[1]}


def test_a_mistake_on_one_host_ends_all(node):
    program = python("sys.exit(2) if RANK else time.sleep(600)")
    for launcher in [node(0, program), node(1, program)]:
        assert "Rank 1 exited with code 2" in launcher.exits_with(2).output


def test_a_host_that_has_finished_waits_for_the_outcome(node, tmp_path):
    program = python("ready(); RANK or wait_for('gone'); sys.exit(RANK == RESTARTS == 0)")
    launchers = [node(0, program), node(1, program)]
    pid = launchers[1].pids(1)[1]
    wait_until(lambda: not is_alive(pid))
    (tmp_path / "gone").touch()
    for launcher in launchers:
        assert len(launcher.exits_with(0).find("ready")) == 2


def test_sigterm_to_one_launcher_stops_all(node):
    launchers = [node(0), node(1)]
    for launcher in launchers:
        launcher.pids(1)
    launchers[1].signal(signal.SIGTERM)
    for launcher in launchers:
        assert "Restart" not in launcher.exits_with(143).output


def test_a_host_that_comes_back_rejoins(node):
    first, second = node(0), node(1)
    first.pids(1)
    second.pids(1)
    second.signal(signal.SIGKILL)
    node(1).exits_with(0)
    assert "Lost the launcher of node 1" in first.exits_with(0).output


@pytest.mark.slow
def test_the_job_goes_on_without_a_lost_host(node):
    first = node(0, options="-n 1 --nodes 2 --min-processes 1", FNPAR_STALL_TIMEOUT=1)
    second = node(1)
    second.pids(1)
    second.signal(signal.SIGKILL)
    assert first.exits_with(0).find(r"place 0 (\d)") == ["2", "1"]


@pytest.mark.slow
def test_a_host_that_loses_node_0_kills_its_ranks_and_gives_up(node):
    first = node(0)
    first.expect("Logs are in")
    second = node(1, FNPAR_STALL_TIMEOUT=1, FNPAR_JOIN_TIMEOUT=1)
    pid = second.pids(1)[1]
    first.signal(signal.SIGKILL)
    assert "Node 0 has not answered" in second.exits_with(1).output
    assert not is_alive(pid)


def test_an_absent_host_is_named(node):
    assert "No launcher for node 1" in node(0, FNPAR_JOIN_TIMEOUT=1).exits_with(1).output


def test_a_port_in_use_is_a_mistake(node, port):
    with socket.create_server(("127.0.0.1", port)):
        assert "Cannot listen on --coordinator" in node(0).exits_with(2).output
