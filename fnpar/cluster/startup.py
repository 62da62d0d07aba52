"""`fnpar.init`: joining the job that this process was started in."""

import contextlib
import importlib.metadata
import os
import platform
from importlib.util import find_spec

import fnpar
from fnpar._errors import UsageError
from fnpar.cluster import (
    agreement,
    allocator,
    compiled,
    exits,
    memory,
    notes,
    preemption,
    rendezvous,
    timeouts,
    watchdog,
)
from fnpar.cluster.job import Job
from fnpar.cluster.session import session

_PACKAGES = ("jax", "jaxlib", "numpy", "optax", "flax", "orbax-checkpoint")
_DETERMINISTIC = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"


def init(
    *,
    cpu_devices: int | None = None,
    tune_allocator: bool = True,
    stall_timeout: float | None = None,
    deterministic: bool = False,
) -> None:
    """Joins the job that started this process. Call it first, before JAX computes anything.

    It recognizes `fnpar launch`, Open MPI's `mpirun`, Slurm's `srun`, a Kubernetes indexed Job and
    Cloud TPU by their environment variables. In a lone process nothing distributed happens, and
    it opens no socket. Later calls do nothing.

    From then on compiled programs are kept in `FNPAR_CACHE`. Changed or damaged ones are compiled
    again, and on JAX 0.10 so are those with host callbacks. Beyond 4 GiB, the least recently used
    go. JAX's own cache settings win, such as `JAX_ENABLE_COMPILATION_CACHE=0`. Compiled programs
    and profiles carry no source lines, unless you set `JAX_TRACEBACK_IN_LOCATIONS_LIMIT=10`; CPU
    ranks must then call a step from the same line, or they hang.

    With several processes it also checks that all have the same software, starts a watchdog, and
    lets a rank exit promptly, with its own exit code, where JAX would wait for the others. Once
    one rank's program has ended, the others can go on only with work that needs no other rank.

    Args:
        cpu_devices: The number of CPU devices in this process. It is ignored on an accelerator,
            if JAX has been given a number already, and once JAX has started.
        tune_allocator: Whether, on a CPU, to make `malloc` keep freed memory, which spares large
            exchanges their page faults. The process then stays as large as it has ever been.
            `FNPAR_TUNE_ALLOCATOR=0` turns it off too.
        stall_timeout: How many seconds the ranks wait for one that is silent or stuck, before all
            exit with an error. The default is `FNPAR_STALL_TIMEOUT`, or else 60. `math.inf` waits
            for ever.
        deterministic: Whether a GPU gives the same bits in every run. XLA then avoids atomic
            additions, and picks its kernels by a model and not by timing them, so steps can be
            slower. It changes nothing on a CPU or a TPU.

    Raises:
        UsageError: If an argument or variable is invalid, if there are several processes and JAX
            has already started, if the ranks' versions differ, or if this jaxlib cannot be told
            which address to listen on.
    """
    if notes.VARIABLE in os.environ and not session.started:  # Under the launcher, even if alone.
        exits.report_at_exit()
    if cpu_devices is not None and (type(cpu_devices) is not int or not 1 <= cpu_devices <= 4096):
        raise UsageError(f"cpu_devices is {cpu_devices!r}, but must be a whole number, 1 to 4,096.")
    stall_timeout = timeouts.stall(stall_timeout)
    if deterministic:
        _make_deterministic()
    if session.started:
        return
    tune = tune_allocator and os.environ.get("FNPAR_TUNE_ALLOCATOR") != "0"
    # Best before JAX starts its threads, each of which would take an arena of its own.
    early = tune and _only_cpu_is_possible()
    if early:
        allocator.tune_allocator()

    import jax

    if cpu_devices is not None:
        _set_cpu_devices(cpu_devices)
    if not jax.distributed.is_initialized():
        if place := rendezvous.detect(os.environ):
            _join(place, stall_timeout)
        else:
            rendezvous.keep_nccl_on_loopback(os.environ, one_host=True)
    if tune and not early and jax.default_backend() == "cpu":
        allocator.tune_allocator()
    if jax.distributed.is_initialized():
        agreement.require_same(_versions())
    compiled.start()
    session.started = True


def _make_deterministic() -> None:
    from fnpar import _compat

    if _is_deterministic():
        return
    if _compat.has_started():
        raise UsageError(
            "deterministic=True must be set before JAX starts. Call fnpar.init() before "
            "jax.devices() and before making any array."
        )
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_DETERMINISTIC}".strip()


def _is_deterministic() -> bool:
    return _DETERMINISTIC in os.environ.get("XLA_FLAGS", "")


def _only_cpu_is_possible() -> bool:
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms == "cpu"
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return not (plugins or find_spec("jax_plugins") or find_spec("libtpu"))


def _set_cpu_devices(count: int) -> None:
    import jax

    flagged = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not flagged and jax.config.values["jax_num_cpu_devices"] < 0:
        if _only_cpu_is_possible():
            memory.require_room_for_devices(count)
        with contextlib.suppress(RuntimeError):  # JAX has started.
            jax.config.update("jax_num_cpu_devices", count)


def _join(place: rendezvous.Placement, stall_timeout: float) -> None:
    from fnpar import _compat

    exits.leave_at_exit()
    coordinator = rendezvous.connect(place, stall_timeout)
    job = session.job = Job(_compat.coordinator_client(), place.rank, place.size)
    watchdog.start(job, stall_timeout)
    preemption.start(job)
    with watchdog.meeting():
        rendezvous.take_own_gpus(job, place.gpus)
        _compat.start_backends(gloo_host=coordinator.local_end())


def _versions() -> dict[str, str]:
    import jax

    facts = {"Python": ".".join(platform.python_version_tuple()[:2]), "fnpar": fnpar.__version__}
    for package in _PACKAGES:
        try:
            facts[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            facts[package] = "(not installed)"
    for option in ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable"):
        facts[option] = str(jax.config.values[option])
    return facts | {
        "the back end": jax.default_backend(),
        "deterministic": str(_is_deterministic()),
    }
