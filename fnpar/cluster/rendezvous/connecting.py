"""Starting `jax.distributed` on one address, with no proxy in between."""

import math
import os
import time
from collections.abc import MutableMapping

from fnpar._errors import UsageError
from fnpar.cluster import timeouts
from fnpar.cluster.addresses import Address, is_loopback
from fnpar.cluster.rendezvous.placement import Placement

# All that gRPC's C core reads. It ignores the spellings in capitals.
_PROXIES = ("grpc_proxy", "https_proxy", "http_proxy")
# Spelled as a user would not, so that a process can tell that it has inherited fnpar's choice.
_ONLY_LOOPBACK = "=lo,lo0"


def connect(place: Placement, stall_timeout: float) -> Address:
    """Connects this process to the coordinator, and returns that one's numeric address."""
    import jax

    join_timeout = timeouts.join()
    coordinator = (_claim if place.rank == 0 else _wait_for)(place, join_timeout)
    keep_nccl_on_loopback(os.environ, one_host=is_loopback(coordinator.host))
    bypass_proxy(os.environ, coordinator.host)
    jax.config.update("jax_check_proxy_envs", False)
    # JAX's service would swallow SIGTERM in a program that never asks whether to stop.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator_address=str(coordinator),
            coordinator_bind_address=str(coordinator),
            num_processes=place.size,
            process_id=place.rank,
            cluster_detection_method="deactivate",
            initialization_timeout=math.ceil(join_timeout),
            # Only a last resort: the watchdog comes first, and says more.
            heartbeat_timeout_seconds=math.ceil(2 * stall_timeout + 10),
        )
    except RuntimeError as error:
        if "must be called before" not in str(error):
            raise
        raise UsageError(
            f"This is one of {place.size} processes, but JAX has already started without the "
            "others. Call fnpar.init() before jax.devices() and before making any array."
        ) from None
    return coordinator


def bypass_proxy(env: MutableMapping[str, str], host: str) -> None:
    """Exempts `host` from gRPC's proxy. Other hosts, and other libraries, keep theirs."""
    if any(map(env.get, _PROXIES)):
        exempt = env.get("no_grpc_proxy", env.get("no_proxy"))  # The first hides the second.
        env["no_grpc_proxy"] = f"{exempt},{host}" if exempt else host


def keep_nccl_on_loopback(env: MutableMapping[str, str], *, one_host: bool) -> None:
    """NCCL listens even for the GPUs of one process, and takes loopback only as a last resort."""
    if one_host:
        env.setdefault("NCCL_SOCKET_IFNAME", _ONLY_LOOPBACK)
    elif env.get("NCCL_SOCKET_IFNAME") == _ONLY_LOOPBACK:
        del env["NCCL_SOCKET_IFNAME"]


def _claim(place: Placement, timeout: float) -> Address:
    """gRPC would share a port with another job's coordinator, and crash on any other failure."""
    try:
        with place.coordinator.listen(timeout, peer=place.peer) as server:
            return Address(*server.getsockname()[:2])
    except OSError as error:
        raise RuntimeError(
            f"Rank 0 cannot listen on {place.coordinator}: {error.strerror}. "
            "Set FNPAR_COORDINATOR to a free port on rank 0's host."
        ) from None


def _wait_for(place: Placement, timeout: float) -> Address:
    """Left to itself, gRPC backs off for ever longer, and in the end aborts the process."""
    coordinator, deadline = place.coordinator, time.monotonic() + timeout
    while True:
        try:
            with coordinator.call(5, peer=place.peer) as line:
                return Address(*line.getpeername()[:2])
        except OSError as error:
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"Rank 0 did not answer at {coordinator} within {timeout:g} s ({error}). "
                    "Check that it runs and that the port is open, or raise FNPAR_JOIN_TIMEOUT."
                ) from None
        time.sleep(0.02 if is_loopback(coordinator.host) else 0.2)
