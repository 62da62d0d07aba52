"""Two network namespaces joined by a veth pair, with no route to anywhere else. Needs root."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

WIRE = "wire"
COORDINATOR = "10.0.0.1:29500"


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def two_hosts() -> Iterator[list[str]]:
    """The namespaces' names. They are removed on leaving the block."""
    hosts = [f"fnpar-{os.getpid()}-{rank}" for rank in (0, 1)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            _run(f"ip netns add {host}")
            stack.callback(_run, f"ip netns delete {host}")
        _run(f"ip link add {WIRE} netns {hosts[0]} type veth peer name {WIRE} netns {hosts[1]}")
        for rank, host in enumerate(hosts):
            _run(f"ip -n {host} address add 10.0.0.{rank + 1}/24 dev {WIRE}")
            _run(f"ip -n {host} link set lo up")
            _run(f"ip -n {host} link set {WIRE} up")
        yield hosts


def run_on_both(hosts: Sequence[str], command: Sequence[str]) -> None:
    """Runs `command` as the two ranks of a job, each on a core of its own."""
    cores = sorted(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, host in enumerate(hosts):
            job = {"FNPAR_PROCESSES": "2", "FNPAR_RANK": str(rank), "JAX_PLATFORMS": "cpu"}
            inside = ["ip", "netns", "exec", host, "taskset", "-c", str(cores[rank % len(cores)])]
            env = os.environ | job | {"FNPAR_COORDINATOR": COORDINATOR}
            ranks.append(stack.enter_context(subprocess.Popen([*inside, *command], env=env)))
            stack.callback(ranks[-1].kill)
        if any(rank.wait() for rank in ranks):
            raise SystemExit("A rank failed.")


def limit(megabits: int | None, host: str | None = None) -> None:
    """Limits what `host`, or else this process's namespace, sends in a second."""
    # The bucket holds one of TCP's 64 KiB segments, or a millisecond's worth if that is more.
    burst = megabits and max(66_000, 125 * megabits)
    queue = f"tbf rate {megabits}mbit burst {burst} latency 100ms" if megabits else "pfifo"
    _run(f"tc {f'-n {host}' if host else ''} qdisc replace dev {WIRE} root {queue}")


def sent(host: str | None = None) -> tuple[int, int]:
    """The bytes and packets that `host`'s end of the link has sent, or else this process's."""
    files = [f"/sys/class/net/{WIRE}/statistics/tx_{unit}" for unit in ("bytes", "packets")]
    if host is None:
        size, packets = (Path(file).read_text() for file in files)
    else:
        inside = ["ip", "netns", "exec", host]
        size, packets = subprocess.check_output([*inside, "cat", *files], text=True).split()
    return int(size), int(packets)
