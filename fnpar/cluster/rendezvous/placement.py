"""Finding this process's place in a job from its environment.

JAX's own detection asks cloud metadata services wherever it runs, and listens on every interface
even when the whole job is on one host.
"""

import dataclasses
import re
import socket
import urllib.error
import urllib.request
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path

from fnpar._errors import UsageError
from fnpar.cluster.addresses import LOOPBACK, Address
from fnpar.cluster.rendezvous.gpus import View, slurm_view, view

Environment = Mapping[str, str]

_TPU_PORT = 8482
_TPU_LISTS = ("TPU_PROCESS_ADDRESSES_PATH", "TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES")


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a process stands in its job.

    Attributes:
        coordinator: Where rank 0 serves `jax.distributed`.
        size: The number of processes.
        rank: This one's number.
        gpus: The GPUs that it sees, if other processes on its host may see them too.
        peer: A host of the job other than rank 0's, if the starter names one.
    """

    coordinator: Address
    size: int
    rank: int
    gpus: View | None = None
    peer: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.size:
            raise UsageError(
                f"This process has rank {self.rank} in a job of {self.size}; "
                f"ranks run from 0 to {self.size - 1}. Check FNPAR_RANK and FNPAR_PROCESSES."
            )


def detect(env: Environment) -> Placement | None:
    """The innermost starter's placement, or None for a lone process."""
    if "FNPAR_PROCESSES" in env or "FNPAR_RANK" in env:
        return _explicit(env)
    if "OMPI_COMM_WORLD_SIZE" in env:
        return _open_mpi(env)
    if "SLURM_STEP_NUM_TASKS" in env:  # Set by srun, but not in the batch script itself.
        return _slurm(env)
    if "TPU_ML_PLATFORM" in env or any(map(env.get, _TPU_LISTS)):
        return _cloud_tpu(env)
    if "KUBERNETES_SERVICE_HOST" in env and "JOB_COMPLETION_INDEX" in env:
        warnings.warn(
            "This pod of an indexed Kubernetes Job runs alone. To train with the others, set "
            "FNPAR_PROCESSES and FNPAR_COORDINATOR; to silence this, set FNPAR_PROCESSES=1.",
            stacklevel=3,
        )
    return None


def _explicit(env: Environment) -> Placement | None:
    """`fnpar launch`, a Kubernetes indexed Job, or a starter of the user's own."""
    size = _integer(env, "FNPAR_PROCESSES")
    if size == 1:
        return None
    indexed = "FNPAR_RANK" not in env and "JOB_COMPLETION_INDEX" in env
    rank = _integer(env, "JOB_COMPLETION_INDEX" if indexed else "FNPAR_RANK")
    return Placement(_chosen(env) or _no_coordinator(f"A job of {size} processes"), size, rank)


def _open_mpi(env: Environment) -> Placement | None:
    size = _integer(env, "OMPI_COMM_WORLD_SIZE")
    if size == 1:
        return None
    local_size = _integer(env, "OMPI_COMM_WORLD_LOCAL_SIZE")
    port = _port_for(env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", ""))
    coordinator = _chosen(env)
    if coordinator is None and local_size == size:
        coordinator = Address(LOOPBACK, port)
    # Open MPI 4 gives mpirun's address, such as "1531576320.0;tcp://10.0.0.1,10.1.0.1:34911".
    if coordinator is None and (
        found := re.search(r"tcp://([\d.]+)", env.get("OMPI_MCA_orte_hnp_uri", ""))
    ):
        coordinator = Address(found[1], port)
    return Placement(
        coordinator or _no_coordinator("This Open MPI job on several hosts"),
        size,
        _integer(env, "OMPI_COMM_WORLD_RANK"),
        view(env, socket.gethostname()),
    )


def _slurm(env: Environment) -> Placement | None:
    size = _integer(env, "SLURM_STEP_NUM_TASKS")
    if size == 1:
        return None
    hosts = _integer(env, "SLURM_STEP_NUM_NODES")
    first, last = _first_and_last(env.get("SLURM_STEP_NODELIST", ""))
    chosen = _chosen(env)
    port = _port_for(f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}")
    return Placement(
        chosen or Address(LOOPBACK if hosts == 1 else first, port),
        size,
        _integer(env, "SLURM_PROCID"),
        slurm_view(env, env.get("SLURM_NODEID") or socket.gethostname()),
        peer=None if chosen or hosts == 1 else last,
    )


def _first_and_last(hosts: str) -> tuple[str, str]:
    """The ends of a list such as "rack[2-3]-node[07,09-12],spare"."""
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
    return first, re.sub(r"\[[^\]]*?(\d+)\]", r"\1", hosts).rpartition(",")[2]


def _cloud_tpu(env: Environment) -> Placement | None:
    """Importing JAX sets TPU_ML_PLATFORM where it finds TPU chips; GKE sets the rest."""
    if workers := _listed_workers(env):
        settings = dict(env)
    elif "TPU_SKIP_MDS_QUERY" in env or not (workers := _metadata(env, "worker-network-endpoints")):
        return None
    else:
        settings = dict(re.findall(r"^(\w+): *'?(.*?)'?$", _metadata(env, "tpu-env"), re.MULTILINE))
        settings |= {"TPU_WORKER_ID": _metadata(env, "agent-worker-number"), **env}
    hosts = [_host_of(worker) for worker in workers.replace(",", " ").split()]
    slices = int(settings.get("MEGASCALE_NUM_SLICES") or 1)
    if len(hosts) * slices == 1:
        return None
    first = _host_of(settings.get("MEGASCALE_COORDINATOR_ADDRESS") or hosts[0])
    before = int(settings.get("MEGASCALE_SLICE_ID") or 0) * len(hosts)
    chosen = _chosen(env)
    return Placement(
        chosen or Address(first, _TPU_PORT),
        len(hosts) * slices,
        before + _integer(settings, "TPU_WORKER_ID"),
        peer=None if chosen or hosts[-1] == first else hosts[-1],
    )


def _listed_workers(env: Environment) -> str:
    """The slice's processes, from the variable that JAX would take."""
    path, *lists = map(env.get, _TPU_LISTS)
    if not path:
        return next(filter(None, lists), "")
    try:
        if workers := Path(path).read_text("utf-8-sig").replace(",", " ").strip():
            return workers
        problem = "it is empty"
    except (OSError, UnicodeError) as error:
        problem = str(error)
    raise UsageError(
        f"{_TPU_LISTS[0]} is {path!r}, which must list the slice's processes, but {problem}."
    )


def _host_of(worker: str) -> str:
    """The host in HOST, HOST:PORT, [IPV6]:PORT, or the metadata service's NAME:ID:ADDRESS."""
    if worker.startswith("["):
        return worker[1:].partition("]")[0]
    parts = worker.split(":")
    return worker if "" in parts or len(parts) > 3 else parts[2 if len(parts) == 3 else 0]


def _metadata(env: Environment, key: str) -> str:
    """An attribute of this Google Cloud machine; empty if it has no such attribute."""
    server = env.get("GCE_METADATA_IP", "metadata.google.internal")
    request = urllib.request.Request(
        f"http://{server}/computeMetadata/v1/instance/attributes/{key}",
        headers={"Metadata-Flavor": "Google"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(request, timeout=30) as response:
            return response.read().decode().strip()
    except OSError as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
            if error.code == 404:
                return ""
        raise RuntimeError(
            f"This machine has TPUs, but its metadata service at {server} did not give {key} "
            f"({error}). Set FNPAR_PROCESSES, and if above 1, FNPAR_RANK and FNPAR_COORDINATOR."
        ) from error


def _chosen(env: Environment) -> Address | None:
    for name in ("FNPAR_COORDINATOR", "JAX_COORDINATOR_ADDRESS"):
        if env.get(name):
            return Address.parse(env[name], source=name)
    return None


def _no_coordinator(subject: str) -> Address:
    raise UsageError(f"{subject} needs FNPAR_COORDINATOR=HOST:PORT, a free port on rank 0's host.")


def _port_for(job: str) -> int:
    """A port that a job's ranks pick alike, below those that Linux gives to outgoing calls."""
    return 20000 + zlib.crc32(job.encode()) % 10000


def _integer(env: Environment, name: str) -> int:
    if not env.get(name, "").isdecimal():
        found = repr(env[name]) if name in env else "not set"
        raise UsageError(f"{name} is {found}, but this job needs a whole number there.")
    return int(env[name])
