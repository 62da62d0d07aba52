"""What a config would cost on some number of devices, from shapes alone."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from fnpar import models
from fnpar._errors import UsageError
from fnpar._trees import PyTree, is_per_replica
from fnpar.data import describe
from fnpar.experiments import compiling
from fnpar.experiments.building import (
    Task,
    build_growth,
    build_strategy,
    last_step,
    load_dataset,
    meshes,
    resolve,
    traffic_of,
)
from fnpar.experiments.config import Config
from fnpar.step import TrainState, make_mesh, memory, parallelize, with_room

_MOST_DEVICES, _MOST_PARAMETERS = 2**20, 10**14
# Of a GPU's memory: what JAX takes unless told otherwise, and what leaves the driver its own.
_SHARE_BY_DEFAULT, _LARGEST_SHARE = 0.75, 0.95
_OTHER_ATTENTION = (
    "It was compiled with XLA's attention, which stores the scores, since cuDNN's needs a GPU. A "
    "run uses cuDNN's, and should take less memory, above all with a long context."
)


def plan(config: Config, devices: int, gpu: str | None = None) -> tuple[dict[str, str], list[str]]:
    """The figures by their labels, and remarks on them. With `gpu`, the step is compiled too."""
    if devices > _MOST_DEVICES:
        raise UsageError(f"--devices is {devices:,}, but must be at most {_MOST_DEVICES:,}.")
    kind = compiling.Gpu.named(gpu) if gpu else None
    gpus = kind.devices(devices) if kind else None
    description = describe(load_dataset(config.data))
    task, epoch_size = Task(config, description), description["train_examples"]
    config = resolve(config, devices=devices, epoch_size=epoch_size)
    sizes = meshes.axis_sizes(config, devices)
    mesh = make_mesh(gpus, **sizes) if gpus else AbstractMesh(tuple(sizes.values()), tuple(sizes))
    state = task.abstract_state(build_strategy(config), mesh, config.run.replicas, config.schedule)
    state = with_room(state) if build_growth(config) else state
    parameters = sum(math.prod(x.shape) for x in jax.tree.leaves(state.params))
    if parameters > _MOST_PARAMETERS:
        raise UsageError(
            f"The model has {parameters:,} parameters, and a plan goes up to {_MOST_PARAMETERS:,}; "
            "check the sizes in [model]."
        )
    traffic = traffic_of(config, task, state)
    in_tables = sum(x.table.size * x.table.width for x in state.tables.values())
    marked = list(filter(is_per_replica, jax.tree.leaves(state, is_leaf=is_per_replica)))
    frozen = sum(x.size for x in jax.tree.leaves(state.extras))
    place = f"group of {config.mesh.span:,} devices" if config.mesh.span > 1 else "device"
    rows = {
        "Strategy": state.strategy.name,
        "Devices": f"{devices:,}",
        "Mesh": meshes.describe(mesh),
        **({"Pipeline": stages} if (stages := meshes.describe_pipeline(config)) else {}),
        "Replicas": f"{state.replicas:,} ({state.layout.per_device:,} on each {place})",
        "Steps": f"{last_step(config, epoch_size):,} of {config.batch_size:,} examples",
        "Parameters": f"{parameters + in_tables:,}",
        **({"  in sparse tables": f"{in_tables:,}"} if in_tables else {}),
        **({"Frozen parameters": f"{frozen:,}"} if frozen else {}),
        "State per device": _amount(memory.bytes_per_device(state)),
        **{label: _amount(size) for label, size in _working_copies(state).items()},
        "Checkpoint": _amount(_bytes(state)),
        "  parameters": _amount(_bytes(state.params)),
        **({"  sparse tables": _amount(_bytes(state.tables))} if in_tables else {}),
        "  per-replica state": _amount(_bytes(marked)),
        "  other state": _amount(_bytes(state) - _bytes((state.params, state.tables, marked))),
        "Sent per step and device": _amount(traffic.bytes),
        "Rounds per step": f"{traffic.rounds:g}",
    }
    remarks = ["Memory leaves out activations and temporary buffers; --gpu counts them."]
    if kind:
        rows |= _compiled_memory(kind, task, state, config.batch_size)
        remarks = ["The compiled step has not run, and leaves out the driver's and NCCL's memory."]
        if models.fuses_attention(task.model(*task.shapes), jnp.dtype(config.precision.compute)):
            remarks.append(_OTHER_ATTENTION)
    if state.layout.params:
        remarks.append("Traffic is between replicas, and leaves out what XLA sends within one.")
    if warning := meshes.warning(config):
        remarks.append(warning)
    return rows, remarks


def _compiled_memory(
    gpu: compiling.Gpu, task: Task, state: TrainState, rows: int
) -> dict[str, str]:
    examples = {f"{part}s": task.example(part) for part in ("input", "label")}
    batch = jax.tree.map(lambda x: x.update(shape=(rows, *x.shape[1:])), examples)
    size = memory.bytes_to_run(compiling.compiled(parallelize(task.train_step), state, batch))
    share, verdict = size / gpu.memory, "no"
    if share <= _SHARE_BY_DEFAULT:
        verdict = "yes"
    elif share <= _LARGEST_SHARE:
        verdict = f"only with XLA_PYTHON_CLIENT_MEM_FRACTION={_LARGEST_SHARE}"
    return {
        "Compiled step per device": _amount(size),
        "Fits": f"{verdict}: it takes {share:.0%} of an {gpu.title}",
    }


def _working_copies(state: TrainState) -> dict[str, int]:
    """The trees like the parameters that a device holds during a step, beside the state."""
    shards = memory.bytes_per_device(state.params)
    sizes = {"Gradients per device": shards * state.layout.per_device}
    if state.precision:
        compute = state.precision.compute
        copies = state.layout.per_device if state.strategy.period > 1 else 1
        sizes[f"{compute} copy per device"] = copies * shards // 4 * jnp.dtype(compute).itemsize
    return sizes


def _bytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _amount(size: float) -> str:
    exact = f"{size:,.0f} bytes"
    power = min(int(math.log(max(size, 1), 1024)), 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB ({exact})" if power else exact
