"""Where a job listens and calls. Names and interfaces are mocks, and sockets are on loopback."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from fnpar import UsageError
from fnpar.cluster.addresses import Address, free_port
from fnpar.cluster.rendezvous.connecting import bypass_proxy, keep_nccl_on_loopback
from tests.cluster.processes import python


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


def test_tasks_meet_past_a_proxy_and_share_out_their_gpus(start):
    program = python("""
        import fnpar, jax, urllib.request
        del os.environ["JAX_PLATFORMS"]  # JAX has read it, and fnpar is to believe in the GPUs.
        fnpar.init()
        print("GPU", jax.config.values["jax_cuda_visible_devices"], "of", jax.process_count())
        print("NCCL on", os.environ["NCCL_SOCKET_IFNAME"])
        print("Downloads by", urllib.request.getproxies()["https"])
    """)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {f"{kind}_proxy": url for kind in ("grpc", "https", "http", "all")}
        env |= {name.upper(): url for name in env} | {"no_proxy": "a.invalid", "NO_PROXY": None}
        env |= {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1, "FNPAR_JOIN_TIMEOUT": 120}
        env |= {"FNPAR_COORDINATOR": f"localhost:{free_port()}", "NCCL_SOCKET_IFNAME": None}
        env |= {"CUDA_VISIBLE_DEVICES": "4,5"}
        tasks = [start(*program, env=env | {"SLURM_PROCID": rank}) for rank in range(2)]
        for rank, task in enumerate(tasks):
            expected = f"GPU {rank} of 2\nNCCL on =lo,lo0\nDownloads by {url}\n"
            assert expected in task.exits_with(0).output
            assert "proxy" not in task.output
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
