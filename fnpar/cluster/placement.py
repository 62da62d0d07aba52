"""Finding this process's place in a job from its environment.

JAX's own detection asks cloud metadata services wherever it runs, and listens on every interface
even when the whole job is on one host.
"""

import dataclasses
import re
import urllib.error
import urllib.request
import warnings
import zlib
from collections.abc import Mapping

from fnpar._errors import UsageError
from fnpar.cluster.addresses import LOOPBACK, Address

Environment = Mapping[str, str]

_TPU_PORT = 8482


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a process stands in its job.

    Attributes:
        coordinator: Where rank 0 serves `jax.distributed`.
        size: The number of processes.
        rank: This one's number.
        gpu: The one GPU to use, where processes share a host and all see all its GPUs.
    """

    coordinator: Address
    size: int
    rank: int
    gpu: int | None = None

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
    if "TPU_ML_PLATFORM" in env or "TPU_WORKER_HOSTNAMES" in env:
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
        _gpu(env, "OMPI_COMM_WORLD_LOCAL_RANK") if local_size > 1 else None,
    )


def _slurm(env: Environment) -> Placement | None:
    size = _integer(env, "SLURM_STEP_NUM_TASKS")
    if size == 1:
        return None
    hosts = _integer(env, "SLURM_STEP_NUM_NODES")
    host = LOOPBACK if hosts == 1 else _first_host(env.get("SLURM_STEP_NODELIST", ""))
    port = _port_for(f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}")
    return Placement(
        _chosen(env) or Address(host, port),
        size,
        _integer(env, "SLURM_PROCID"),
        _gpu(env, "SLURM_LOCALID") if size > hosts else None,
    )


def _first_host(hosts: str) -> str:
    """The first of a list such as "rack[2-3]-node[07,09-12],spare"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _cloud_tpu(env: Environment) -> Placement | None:
    """Importing JAX sets TPU_ML_PLATFORM where it finds TPU chips; GKE sets the rest."""
    if "TPU_WORKER_HOSTNAMES" in env:
        workers, settings = env["TPU_WORKER_HOSTNAMES"], dict(env)
    elif "TPU_SKIP_MDS_QUERY" in env or not (workers := _metadata(env, "worker-network-endpoints")):
        return None
    else:
        settings = dict(re.findall(r"^(\w+): *'?(.*?)'?$", _metadata(env, "tpu-env"), re.MULTILINE))
        settings |= {"TPU_WORKER_ID": _metadata(env, "agent-worker-number"), **env}
    hosts = [worker.rpartition(":")[2] for worker in workers.split(",")]  # Or NAME:ID:ADDRESS.
    slices = int(settings.get("MEGASCALE_NUM_SLICES") or 1)
    if len(hosts) * slices == 1:
        return None
    first = (settings.get("MEGASCALE_COORDINATOR_ADDRESS") or hosts[0]).partition(":")[0]
    before = int(settings.get("MEGASCALE_SLICE_ID") or 0) * len(hosts)
    return Placement(
        _chosen(env) or Address(first, _TPU_PORT),
        len(hosts) * slices,
        before + _integer(settings, "TPU_WORKER_ID"),
    )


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


def _gpu(env: Environment, local_rank: str) -> int | None:
    visible = env.get("CUDA_VISIBLE_DEVICES")
    already_chosen = "JAX_LOCAL_DEVICE_IDS" in env or (visible is not None and "," not in visible)
    return None if already_chosen else _integer(env, local_rank)


def _integer(env: Environment, name: str) -> int:
    if not env.get(name, "").isdecimal():
        found = repr(env[name]) if name in env else "not set"
        raise UsageError(f"{name} is {found}, but this job needs a whole number there.")
    return int(env[name])
