"""Compiles a step for GPUs that this machine need not have, with XLA's own GPU compiler."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import importlib.resources
import math
import re
from typing import Any

import jax
from jax.experimental import topologies

from fnpar import kernels
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.step import ParallelStep, TrainState

_DEVICES_A_HOST, _MOST_DEVICES = 8, 4096


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A kind of GPU, from its description in `gpus/`."""

    description: str

    @classmethod
    def named(cls, name: str) -> Gpu:
        folder = importlib.resources.files("fnpar.experiments") / "gpus"
        known = {file.name.removesuffix(".txtpb"): file for file in folder.iterdir()}
        if name.lower() not in known:
            raise UsageError(f"There is no description of a GPU {name!r}; use {sorted(known)}.")
        return cls(known[name.lower()].read_text("utf-8"))

    @property
    def title(self) -> str:
        return re.findall(r'device_description_str: "(.*)"', self.description)[0]

    @property
    def memory(self) -> int:
        return int(re.findall(r"device_memory_size: (\d+)", self.description)[0])

    def devices(self, count: int) -> list[Any]:
        """Devices to compile for. Nothing can run on them."""
        plugins = importlib.metadata.entry_points(group="jax_plugins").names
        if not any("cuda" in name for name in plugins):
            raise UsageError(
                "Compiling for a GPU needs JAX's CUDA plugin, though no GPU or driver. Install "
                'fnpar with its extra "cuda".'
            )
        if count > _MOST_DEVICES:
            raise UsageError(
                f"Compiling for {count:,} GPUs is past the limit of {_MOST_DEVICES:,}."
            )
        jax.devices()  # Loads the plugin.
        each = math.gcd(count, _DEVICES_A_HOST)
        options = {"target_config": self.description, "topology": f"1x{count // each}x{each}"}
        return topologies.get_topology_desc("gpus", "cuda", **options).devices


def compiled(step: ParallelStep, state: TrainState, batch: PyTree) -> jax.stages.Compiled:
    """For an abstract state on such devices, with the CUDA kernel if it is installed."""
    with kernels.compiling_for("cuda"):
        return step.lower(state, batch).compile()
