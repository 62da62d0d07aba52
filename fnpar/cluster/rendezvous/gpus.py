"""Which GPUs a rank takes when a scheduler has put several ranks on its host.

They may all see every GPU, each see its own, or see them in groups, as with Slurm's
`--gpu-bind=closest`. No rank can tell which from its own variables, so they compare.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fnpar._errors import UsageError
from fnpar.cluster.job import Job


class View(NamedTuple):
    """The GPUs that a rank sees.

    Attributes:
        host: Tells its host from the others.
        gpus: Their names, or none if it sees all of the host's.
        physical: Whether those names mean the same GPUs on all ranks. A cgroup numbers each
            rank's from 0.
    """

    host: str
    gpus: Sequence[str]
    physical: bool = False


def view(env: Mapping[str, str], host: str) -> View | None:
    """What this rank sees, or None if there is nothing to choose."""
    if env.get("JAX_LOCAL_DEVICE_IDS") or env.get("JAX_PLATFORMS") == "cpu":
        return None
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in env:
            gpus = env[name].split(",")
            return View(host, gpus) if len(gpus) > 1 else None
    return View(host, [])


def slurm_view(env: Mapping[str, str], host: str) -> View | None:
    """As `view`, with what Slurm adds about the GPUs that it has bound to the task."""
    seen = view(env, host)
    if seen is None or not seen.gpus:
        return seen
    count = len(seen.gpus)
    if env.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] == str(count):  # Or TYPE:COUNT.
        return None
    physical = env.get("SLURM_STEP_GPUS", "").split(",")
    if len(physical) == count:
        return View(host, physical, physical=True)
    on_node = env.get("SLURM_GPUS_ON_NODE", "")
    return None if on_node.isdecimal() and int(on_node) > count else seen


def share_out(views: Sequence[View | None]) -> list[int | None]:
    """For each rank, the place of its GPU among those that it sees, or None for all of them.

    If any ranks see the same GPUs then all take one, so that all have as many devices.
    """
    groups = collections.defaultdict(list)
    for rank, seen in enumerate(views):
        if seen:
            groups[seen.host, tuple(seen.gpus), seen.physical].append(rank)
    places: dict[int, int] = {}
    for (_, gpus, physical), ranks in groups.items():
        if not gpus or len(ranks) <= len(gpus):
            places |= {rank: place for place, rank in enumerate(ranks)}
        elif physical:
            raise UsageError(
                f"{len(ranks)} tasks share the GPUs {','.join(gpus)} of one node, but each needs "
                "its own. Give srun --gpus-per-task, or fewer tasks."
            )
    shared = any(places.values())
    return [places.get(rank) if shared else None for rank in range(len(views))]


def take_own_gpus(job: Job, seen: View | None) -> None:
    """Hides the other ranks' GPUs from JAX. Every rank calls it, before JAX has a back end."""
    import jax

    place = share_out([row and View(*row) for row in job.gather("gpus", seen)])[job.rank]
    if place is not None:
        for platform in ("cuda", "rocm", "oneapi"):
            if (option := f"jax_{platform}_visible_devices") in jax.config.values:
                jax.config.update(option, str(place))
