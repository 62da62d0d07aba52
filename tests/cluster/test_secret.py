"""Who gets into a job. Every socket here is the test's own, or its own launcher's."""

import contextlib
import json
import os
import socket
import threading
import time

import pytest

from fnpar import UsageError
from fnpar.cluster.addresses import Address, free_port
from fnpar.cluster.launcher import door, wire
from fnpar.cluster.launcher.link import LocalLink, RemoteLink
from fnpar.cluster.launcher.messages import Report
from fnpar.cluster.launcher.referee import Referee
from fnpar.cluster.launcher.secret import Secret
from tests.checkpoints.support import files_limited_to
from tests.cluster.processes import python

KEY = b"a secret of some length"
STOP = Report(1, 2, 1, "b", signal=15)


def link_to(address, key=KEY):
    return RemoteLink(address, Secret(None, key), stall_timeout=60, join_timeout=60)


def rest(line):
    """All that the other end sends until it hangs up."""
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := line.recv(4096):
            data += chunk
    return data


@pytest.fixture
def node_0():
    """Its address, and its referee, whose order becomes "exit" if `STOP` gets in."""
    referee = Referee(2, 0, None, 60, 60)
    server = socket.create_server(("127.0.0.1", 0), backlog=1024)
    with server, LocalLink(referee).serving(server, KEY):
        yield Address(*server.getsockname()), referee


class Tap:
    """A socket that keeps what it sends, and may `change` it first."""

    def __init__(self, line, change=bytes):
        self.sent, self._line, self._change = b"", line, change
        self.recv, self.settimeout = line.recv, line.settimeout

    def sendall(self, data):
        self.sent += data
        self._line.sendall(self._change(data))


def call(line, port, report):
    caller = wire.Call(line, port, time.monotonic() + 30)
    caller.hear_greeting()
    caller.prove(KEY)
    caller.send(b"report", report)
    return json.loads(caller.receive(b"order"))


def test_only_the_secret_lets_a_report_in(node_0, capfd):
    address, referee = node_0
    for _ in range(2):
        order = link_to(address, b"another secret, as long").exchange(STOP)
        assert (order.action, order.code) == ("exit", 2)
        assert "has another secret. Give every host the same FNPAR_SECRET" in order.news[0]
    with address.call(30) as line, pytest.raises(wire.Unproven):
        call(line, address.port + 1, b"{}")  # Meant for another job of the same user.
    assert referee.order.action == "wait"
    assert link_to(address).exchange(STOP).code == 143
    assert capfd.readouterr().err.count("Turned away") == 1


def test_a_call_can_be_neither_repeated_nor_changed(node_0):
    address, referee = node_0
    with address.call(30) as line:
        tap = Tap(line)
        assert "another version" in call(tap, address.port, b"{}")["news"][0]
    assert KEY not in tap.sent
    with address.call(30) as line:
        line.sendall(tap.sent)
        assert b"version" not in rest(line)
    report = json.dumps(vars(STOP) | {"signal": 0}).encode()
    with address.call(30) as line, pytest.raises(ConnectionError, match="hung up"):
        call(Tap(line, lambda x: x.replace(b'"signal": 0', b'"signal": 2')), address.port, report)
    assert referee.order.action == "wait"


def test_idle_strangers_are_bounded_and_keep_no_launcher_out(node_0):
    address, _ = node_0
    with contextlib.ExitStack() as stack:
        lines = [stack.enter_context(address.call(4)) for _ in range(door.MOST_UNPROVEN + 20)]
        assert link_to(address).exchange(STOP).code == 143
        for line in lines[:20]:
            rest(line)  # It times out unless node 0 has hung up.


def test_a_stranger_that_keeps_sending_a_little_is_cut_off(node_0, monkeypatch):
    monkeypatch.setattr(door, "_CALL_SECONDS", 0.2)

    def drip(line):
        for _ in range(60):  # Fewer bytes than a proof.
            line.sendall(b"x")
            time.sleep(0.1)

    with node_0[0].call(30) as line, pytest.raises(ConnectionError):
        drip(line)


def test_a_launcher_obeys_no_impostor():
    def pose(server):
        """Hands back the caller's own proof, and then an order."""
        with server.accept()[0] as line:
            line.sendall(b"fnpar launcher 2\n" + bytes(32))
            proof = line.recv(64, socket.MSG_WAITALL)[32:]
            order = b'{"action": "exit", "code": 9}'
            line.sendall(proof + len(order).to_bytes(4) + order + proof)
            heard.append(rest(line))

    heard, running = [], Report(1, 2, 1, "b", running=True)
    with socket.create_server(("127.0.0.1", 0)) as server:
        link, referee = link_to(Address(*server.getsockname())), Referee(2, 0, None, 60, 60)
        with LocalLink(referee).serving(server, KEY):
            assert link.exchange(running).action == "wait"
        server.settimeout(30)
        (impostor := threading.Thread(target=pose, args=(server,))).start()
        assert link.exchange(running) == referee.order
        impostor.join()
    assert heard == [b""]


def test_the_secret_is_made_once_and_private(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    waiting = Secret.find({}, create=False)
    assert waiting.value() is None
    made = Secret.find({}, create=True).value()
    assert len(made) == 64
    assert waiting.value() == Secret.find({}, create=True).value() == made
    assert made.decode() not in repr(waiting)
    assert [x.stat().st_mode & 0o777 for x in (waiting.path.parent, waiting.path)] == [0o700, 0o600]
    assert Secret.find({"FNPAR_SECRET": f" {made.decode()}\r\n"}, create=True).value() == made
    assert Secret.find({"FNPAR_SECRET_FILE": "~/a/b"}, create=True).value() not in (None, made)


def test_a_full_disk_is_named_and_leaves_no_empty_secret(tmp_path):
    env = {"FNPAR_SECRET_FILE": str(tmp_path / "secret")}
    with pytest.raises(UsageError, match=r"Cannot create .* too large"), files_limited_to(0):
        Secret.find(env, create=True)
    assert Secret.find(env, create=True).value()


@pytest.mark.parametrize(
    ("text", "mode", "message"),
    [
        ("hunter2" * 4, 0o640, "chmod 600"),
        ("hunter2\n", 0o600, "16 to 4,096 characters"),
        ("hunter2" * 1000, 0o600, "16 to 4,096 characters"),
    ],
    ids=["readable", "short", "long"],
)
def test_a_weak_secret_is_refused_and_not_shown(tmp_path, text, mode, message):
    (path := tmp_path / "secret").write_text(text)
    path.chmod(mode)
    with pytest.raises(UsageError, match=message) as caught:
        Secret.find({"FNPAR_SECRET_FILE": str(path)}, create=True).require()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "message"), [("file/secret", "Cannot create"), ("", "Cannot read"), ("link", "link")]
)
def test_a_path_that_cannot_hold_a_secret_is_named(tmp_path, name, message):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("nowhere")
    with pytest.raises(UsageError, match=message):
        Secret.find({"FNPAR_SECRET_FILE": str(tmp_path / name)}, create=True).require()


def test_hosts_with_no_folder_in_common_are_told_what_to_do(start, tmp_path):
    program = python("print(os.environ, sys.orig_argv)")
    place = f"-n 1 --log-dir logs --coordinator 127.0.0.1:{free_port()} --node-rank"
    first = start.launch(f"{place} 0 --nodes 2", *program)
    second = start.launch(f"{place} 1 --nodes 2", *program, env={"FNPAR_SECRET_FILE": "own"})
    second.expect("This host lacks the job's secret. Copy .*own from node 0")
    text = (tmp_path / "private/secret").read_text().strip()
    third = start.launch(f"{place} 1 --nodes 3", *program, env={"FNPAR_SECRET": text})
    assert "--nodes is 3 here" in third.exits_with(2).output
    os.link(tmp_path / "private/secret", tmp_path / "own")
    outputs = [launcher.exits_with(0).output for launcher in (first, second)]
    outputs += [path.read_text() for path in (tmp_path / "logs").iterdir()]
    alone = start.launch("-n 1", *program, env={"FNPAR_SECRET": text}).exits_with(0)
    assert not any(text in output for output in [*outputs, third.output, alone.output])
