"""From the options of `fnpar launch` to a running launcher."""

import os
import shutil
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fnpar._errors import UsageError
from fnpar.cluster import timeouts
from fnpar.cluster.addresses import LOOPBACK, Address
from fnpar.cluster.console import say
from fnpar.cluster.launcher import gpus, secret
from fnpar.cluster.launcher.link import LocalLink, RemoteLink
from fnpar.cluster.launcher.node import Node
from fnpar.cluster.launcher.referee import Referee
from fnpar.cluster.launcher.standbys import Standbys


def launch(
    command: Sequence[str],
    *,
    processes: int,
    max_restarts: int,
    min_processes: int | None,
    log_dir: Path | None,
    nodes: int,
    node_rank: int | None,
    coordinator: str | None,
) -> int:
    """Runs this host's share of a job to its end, and returns the code to exit with.

    The arguments are the options of `fnpar launch`, which the errors name.
    """
    for option, value, least in (
        ("-n", processes, 1),
        ("--max-restarts", max_restarts, 0),
        ("--min-processes", min_processes, 1),
        ("--nodes", nodes, 1),
    ):
        if value is not None and value < least:
            raise UsageError(f"{option} is {value}, but must be {least} or more.")
    for option, value, most in (("-n", processes, 1024), ("--nodes", nodes, 65_536)):
        if value > most:
            raise UsageError(f"{option} is {value:,}, but must be {most:,} or less.")
    if nodes > 1 and (node_rank is None or not coordinator):
        raise UsageError(
            f"--nodes {nodes} needs this host's --node-rank, and --coordinator HOST:PORT, "
            "a free port on the host whose node rank is 0."
        )
    if node_rank is not None and not 0 <= node_rank < nodes:
        raise UsageError(
            f"--node-rank is {node_rank}, but with --nodes {nodes} "
            f"it must be from 0 to {nodes - 1}."
        )
    if not command:
        raise UsageError("No command to run; try: fnpar launch -n 2 -- fnpar train digits")
    if shutil.which(command[0]) is None:
        hint = f"; try: python {command[0]}" if command[0].endswith(".py") else "."
        raise UsageError(f"Cannot run {command[0]!r}: there is no such program{hint}")
    address = Address.parse(coordinator, source="--coordinator") if coordinator else None
    stall_timeout, join_timeout = timeouts.stall(), timeouts.join()
    slots = gpus.share_out(processes, os.environ)

    given = dict(os.environ)
    os.environ.pop(secret.VARIABLE, None)  # The ranks have no use for it, and may log theirs.
    logs = _log_dir(log_dir)
    say(f"Logs are in {logs}")

    def run(host: str, link: LocalLink | RemoteLink) -> int:
        standbys = Standbys(command, slots, wanted=max_restarts > 0 or nodes > 1)
        return Node(standbys, node_rank or 0, nodes, host, logs).run(link)

    link = LocalLink(Referee(nodes, max_restarts, min_processes, stall_timeout, join_timeout))
    if address is None or nodes == 1:
        return run(LOOPBACK, link)
    shared = secret.Secret.find(given, create=not node_rank)
    if node_rank:
        return run(address.host, RemoteLink(address, shared, stall_timeout, join_timeout))
    with _listen(address, join_timeout) as server, link.serving(server, shared.require()):
        return run(server.getsockname()[0], link)


def _listen(address: Address, timeout: float) -> socket.socket:
    try:
        server = address.listen(timeout)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on --coordinator {address}: {error.strerror}. "
            "It must be a free port on the host with --node-rank 0."
        ) from None
    if (numeric := Address(*server.getsockname()[:2])) != address:
        say(f"Listening for the other hosts on {numeric}.")
    return server


def _log_dir(chosen: Path | None) -> Path:
    try:
        if chosen is None:
            return Path(tempfile.mkdtemp(prefix="fnpar-logs-"))
        chosen.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=chosen).close()
    except OSError as error:
        raise UsageError(
            f"Cannot write logs to {chosen or 'a temporary folder'}: {error.strerror}. "
            "Give another --log-dir."
        ) from None
    return chosen.resolve()
