"""The devices, and the split of each replica over them, that a config's [mesh] describes."""

from __future__ import annotations

from typing import Any

import jax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.collectives import axes_of
from fnpar.experiments.config import Config
from fnpar.experiments.wording import show
from fnpar.step import DATA_AXIS, fully_sharded, make_mesh, nearest_multiples


def axis_sizes(config: Config, devices: int) -> dict[str, int]:
    """The mesh's axes. "model", which talks most, comes last and so gets neighbouring devices."""
    fsdp, model, replicas = config.mesh.fsdp, config.mesh.model, config.run.replicas
    span = fsdp * model
    if span == 1:
        return {DATA_AXIS: devices}
    product = f"A replica spans mesh.fsdp x mesh.model = {fsdp} x {model} = {span} devices"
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
    return {DATA_AXIS: data, "fsdp": fsdp, "model": model}


def real_mesh(config: Config, devices: int) -> Mesh:
    return make_mesh(jax.devices()[:devices], **axis_sizes(config, devices))


def describe(mesh: Mesh | AbstractMesh) -> str:
    return " x ".join(f"{name} {size:,}" for name, size in mesh.shape.items())


def specs(config: Config, params: PyTree, frozen: PyTree) -> dict[str, Any]:
    """For `TrainState.create`: the model's own annotations, and full sharding on top of them."""
    section = config.mesh
    if section.fsdp * section.model == 1:
        return {}
    trees = {"param_specs": params} | ({"extras_specs": frozen} if frozen else {})
    given = {name: nnx.get_partition_spec(tree) for name, tree in trees.items()}
    if section.model > 1 and not any("model" in axes_of(x) for x in jax.tree.leaves(given)):
        raise UsageError(
            f"mesh.model is {section.model}, but the model {show(config.model.name)} has no "
            'parameter annotated with the axis "model"; use mesh.fsdp, which needs no annotations.'
        )
    return {name: fully_sharded("fsdp", x) if section.fsdp > 1 else x for name, x in given.items()}


def warning(config: Config) -> str | None:
    """What is right but wasteful, if anything."""
    if config.microbatch_size % config.mesh.fsdp == 0:
        return None
    return (
        f"Warning: a replica works on {config.microbatch_size} examples at a time, which do not "
        f"split over mesh.fsdp = {config.mesh.fsdp} devices, so each of those holds them all."
    )
