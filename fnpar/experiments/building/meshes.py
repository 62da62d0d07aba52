"""The devices, and the split of each replica over them, that a config's [mesh] describes."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.collectives import axes_of
from fnpar.experiments.config import Config
from fnpar.experiments.wording import show
from fnpar.step import DATA_AXIS, Schedule, fully_sharded, make_mesh, nearest_multiples


def axis_sizes(config: Config, devices: int) -> dict[str, int]:
    """The mesh's axes. "model", which talks most, comes last and so gets neighbouring devices."""
    section, span, replicas = config.mesh, config.mesh.span, config.run.replicas
    if span == 1:
        return {DATA_AXIS: devices}
    sizes = {"stage": section.stage} if section.stage > 1 else {}
    sizes |= {"fsdp": section.fsdp, "model": section.model}
    names, factors = " x ".join(f"mesh.{x}" for x in sizes), " x ".join(map(str, sizes.values()))
    product = f"A replica spans {names} = {factors} = {span} devices"
    if devices % span:
        raise UsageError(
            f"{product}, but the job has {devices}; use {nearest_multiples(devices, span)} devices "
            "(on a CPU, set run.cpu_devices), or change [mesh]."
        )
    data = devices // span
    if replicas and replicas % data:
        raise UsageError(
            f"{product}, so there is room for {devices} / {span} = {data} side by side. But "
            f"run.replicas is {replicas}; use {nearest_multiples(replicas, data)}, or change "
            "[mesh]."
        )
    return {DATA_AXIS: data, **sizes}


def real_mesh(config: Config, devices: int) -> Mesh:
    return make_mesh(jax.devices()[:devices], **axis_sizes(config, devices))


def describe(mesh: Mesh | AbstractMesh) -> str:
    return " x ".join(f"{name} {size:,}" for name, size in mesh.shape.items())


def specs(config: Config, params: PyTree, frozen: PyTree) -> dict[str, Any]:
    """For `TrainState.create`: the model's own annotations, and full sharding on top of them."""
    section = config.mesh
    if section.span == 1:
        return {}
    trees = {"param_specs": params} | ({"extras_specs": frozen} if frozen else {})
    given = {name: nnx.get_partition_spec(tree) for name, tree in trees.items()}
    for axis, size in {"stage": section.stage, "model": section.model}.items():
        if size > 1 and not any(axis in axes_of(x) for x in jax.tree.leaves(given)):
            raise UsageError(
                f"mesh.{axis} is {size}, but the model {show(config.model.name)} has no parameter "
                f'annotated with the axis "{axis}"; use mesh.fsdp, which needs no annotations.'
            )
    return {name: fully_sharded("fsdp", x) if section.fsdp > 1 else x for name, x in given.items()}


def schedule(config: Config) -> Schedule:
    """Unless the config counts its microbatches, the least idle one that keeps `fsdp` busy."""
    section, rows = config.mesh, config.microbatch_size
    if section.stage == 1:
        return Schedule(1, 1, 1)
    if (count := section.microbatches) and rows % count:
        raise UsageError(
            f"A replica works on {rows} examples at a time, which do not split into "
            f"mesh.microbatches = {count}; use a count that divides {rows}, or leave it out."
        )
    each = rows // math.gcd(rows, section.fsdp)
    counts = [count] if count else range(1, min(each, 4 * section.stage) + 1)
    fitting = (Schedule(section.stage, n, section.repeats) for n in counts if count or not each % n)
    return min(fitting, key=lambda x: x.idle_share)


def pipeline_arguments(config: Config) -> dict[str, int]:
    """For a model's factory."""
    return {f"pipeline_{name}": x for name, x in dataclasses.asdict(schedule(config)).items()}


def describe_pipeline(config: Config) -> str | None:
    if (own := schedule(config)).stages == 1:
        return None
    kind = f"circular with {own.repeats} repeats" if own.repeats > 1 else "GPipe"
    return (
        f"{own.stages} stages, {own.microbatches} microbatch{'es' * (own.microbatches > 1)}, "
        f"{kind}; idle share {own.idle_share:.0%}"
    )


def warning(config: Config) -> str | None:
    """What is right but wasteful, if anything."""
    rows = config.microbatch_size // schedule(config).microbatches
    if rows % config.mesh.fsdp == 0:
        return None
    return (
        f"Warning: a replica works on {rows} examples at a time, which do not "
        f"split over mesh.fsdp = {config.mesh.fsdp} devices, so each of those holds them all."
    )
