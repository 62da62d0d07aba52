"""Where a job listens and calls. Names and interfaces are mocks, and sockets are on loopback."""

import os
import socket
from types import SimpleNamespace

import jax
import psutil
import pytest

from fnpar import UsageError
from fnpar.cluster import timeouts
from fnpar.cluster.addresses import Address, free_port
from fnpar.cluster.rendezvous import Placement, connect
from fnpar.cluster.rendezvous.connecting import bypass_proxy, keep_nccl_on_loopback


@pytest.fixture
def host(monkeypatch):
    """This host is "head", with the test's `names` and `addresses`."""
    mock = SimpleNamespace(names={}, addresses=[])

    def look_up(name, port, *args, **options):
        if not name[0].isdigit() and name not in mock.names:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        found = mock.names.get(name, [name])
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (one, port)) for one in found]

    def interfaces():
        own = ["127.0.0.1", "::1", "fe80::1%eth0", "02:42:ac:11:00:02", *mock.addresses]
        return {"eth0": [SimpleNamespace(address=address) for address in own]}

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(socket, "gethostname", lambda: "head.example")
    monkeypatch.setattr(psutil, "net_if_addrs", interfaces)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {"eth0": SimpleNamespace(isup=True)})
    return mock


@pytest.mark.parametrize(
    ("name", "found", "own", "expected"),
    [
        ("head", ["fd::1", "127.0.1.1", "10.0.0.1"], [], ["10.0.0.1", "fd::1"]),
        ("head", ["127.0.0.1"], ["10.0.0.1", "fd::1"], ["10.0.0.1"]),
        ("alias", ["127.0.1.1"], ["fd::1"], ["fd::1"]),
        ("head", ["127.0.1.1"], [], ["127.0.1.1"]),
        ("localhost.localdomain", ["127.0.0.1"], ["10.0.0.1"], ["127.0.0.1"]),
        ("127.0.1.1", [], ["10.0.0.1"], ["127.0.1.1"]),
    ],
)
def test_what_a_name_stands_for(host, name, found, own, expected):
    host.names, host.addresses = {name: found}, own
    assert Address(name, 5).resolved() == [(address, 5) for address in expected]


def test_among_several_networks_only_a_peer_can_choose(host):
    host.names = {"head": ["127.0.1.1"], "next": ["127.0.0.9"]}
    host.addresses = ["10.0.0.1", "172.17.0.1"]
    with pytest.raises(UsageError, match=r"head means 127.0.1.1, .* 10.0.0.1 or 172.17.0.1"):
        Address("head", 5).resolved()
    assert Address("head", 5).resolved("next") == [("127.0.0.1", 5)]


def test_a_name_is_waited_for_and_then_listened_on_alone(host, monkeypatch):
    address = Address("pod-0.job", free_port())
    with pytest.raises(socket.gaierror):
        address.listen(0)
    monkeypatch.setattr("time.sleep", lambda _: host.names.update({"pod-0.job": ["127.0.0.1"]}))
    with address.listen(60) as server, address.call(5) as line:
        assert server.getsockname() == line.getpeername() == ("127.0.0.1", address.port)


@pytest.mark.parametrize(
    ("env", "exempt"),
    [
        ({"HTTPS_PROXY": "p", "all_proxy": "p", "https_proxy": ""}, None),
        ({"grpc_proxy": "p"}, "10.0.0.1"),
        ({"http_proxy": "p", "no_proxy": "a,b"}, "a,b,10.0.0.1"),
        ({"https_proxy": "p", "no_proxy": "a", "no_grpc_proxy": "c"}, "c,10.0.0.1"),
    ],
)
def test_only_the_coordinator_is_exempt_from_the_proxy(env, exempt):
    changed = dict(env)
    bypass_proxy(changed, "10.0.0.1")
    assert changed == env | ({"no_grpc_proxy": exempt} if exempt else {})


def test_nccl_is_kept_on_loopback_only_on_one_host_and_unless_the_user_has_chosen():
    env, chosen = {}, {"NCCL_SOCKET_IFNAME": "eth0"}
    for one_host in (True, False):  # The second job is started from a process of the first.
        keep_nccl_on_loopback(env, one_host=one_host)
        keep_nccl_on_loopback(chosen, one_host=one_host)
        assert env == ({"NCCL_SOCKET_IFNAME": "=lo,lo0"} if one_host else {})
        assert chosen == {"NCCL_SOCKET_IFNAME": "eth0"}


def test_joining_fails_clearly(monkeypatch):
    jax.devices()
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    monkeypatch.setattr(timeouts, "join", lambda: 0.1)
    address = Address("127.0.0.1", free_port())
    with pytest.raises(UsageError, match=r"Call fnpar.init\(\) before"):
        connect(Placement(address, size=2, rank=0), 60)
    with pytest.raises(RuntimeError, match="Rank 0 did not answer"):
        connect(Placement(address, size=2, rank=1), 60)
    with socket.create_server(address), pytest.raises(RuntimeError, match="cannot listen on"):
        connect(Placement(address, size=2, rank=0), 60)
