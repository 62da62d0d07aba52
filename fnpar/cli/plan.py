"""`fnpar plan`: what a config would cost on some number of devices, from shapes alone."""

from __future__ import annotations

import argparse
import math

import jax
from jax.sharding import AbstractMesh

from fnpar._trees import PyTree
from fnpar.cli import resuming
from fnpar.cli.config import parse_config
from fnpar.cli.optimization import build_strategy
from fnpar.cli.sources import find_config, read_tables
from fnpar.cli.task import Task
from fnpar.training.cost import exchange_cost
from fnpar.training.position import Position
from fnpar.training.state import TrainState


def run(args: argparse.Namespace) -> int:
    config = parse_config(read_tables(find_config(args.config), args.overrides))
    task = Task(config)
    epoch_size = len(task.dataset.train["labels"])
    config = resuming.resolve(config, devices=args.devices, epoch_size=epoch_size)
    params, model_state = task.shapes
    state = TrainState.abstract(
        params,
        build_strategy(config),
        mesh=AbstractMesh((args.devices,), ("data",)),
        replicas=config.run.replicas,
        model_state=model_state,
    )
    batch_size = state.replicas * config.data.batch_size_per_replica
    steps = Position(0, 0).last_step(
        steps=config.run.steps,
        epochs=config.run.epochs,
        epoch_size=epoch_size,
        batch_size=batch_size,
    )
    traffic = exchange_cost(state)
    rows = {
        "Strategy": state.strategy.name,
        "Devices": f"{args.devices:,}",
        "Replicas": f"{state.replicas:,} ({state.replicas // args.devices:,} on each device)",
        "Steps": f"{steps:,} of {batch_size:,} examples",
        "Parameters": f"{sum(x.size for x in jax.tree.leaves(state.params)):,}",
        "State per device": _amount(_bytes(state, per_device=True)),
        "Checkpoint": _amount(_bytes(state, per_device=False)),
        "  parameters": _amount(_bytes(state.params, per_device=False)),
        "  per-replica state": _amount(_bytes(state.per_replica, per_device=False)),
        "Sent per step and device": _amount(traffic.bytes),
        "Rounds per step": f"{traffic.rounds:g}",
    }
    for label, value in rows.items():
        print(f"{label:<26}{value}")
    print("\nState leaves out gradients, activations and the exchange's temporary buffers.")
    return 0


def _bytes(tree: PyTree, *, per_device: bool) -> int:
    return sum(
        math.prod(x.sharding.shard_shape(x.shape) if per_device else x.shape) * x.dtype.itemsize
        for x in jax.tree.leaves(tree)
    )


def _amount(size: float) -> str:
    exact = f"{size:,.0f} bytes"
    power = min(int(math.log(max(size, 1), 1024)), 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB ({exact})" if power else exact
