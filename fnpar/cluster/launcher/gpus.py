"""Sharing out a host's GPUs, without loading CUDA."""

import subprocess
from collections.abc import Mapping

from fnpar._errors import UsageError


def share_out(processes: int, env: Mapping[str, str]) -> list[dict[str, str]]:
    """For each process, the variables that leave it one GPU. A single process keeps them all."""
    found = _visible(env) if processes > 1 and env.get("JAX_PLATFORMS") != "cpu" else []
    if not found:
        return [{} for _ in range(processes)]
    if processes > len(found):
        raise UsageError(
            f"-n is {processes}, but each process needs a GPU and this host shows {len(found)}. "
            f"Use -n {len(found)}, or set JAX_PLATFORMS=cpu to leave the GPUs out."
        )
    return [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in found[:processes]]


def _visible(env: Mapping[str, str]) -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in env:
        listed = [name.strip() for name in env["CUDA_VISIBLE_DEVICES"].split(",")]
        return [name for name in listed if name.isdecimal() or name.startswith(("GPU-", "MIG-"))]
    try:
        answer = subprocess.run(
            ["nvidia-smi", "--list-gpus"], capture_output=True, text=True, env=env, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    count = sum(line.startswith("GPU ") for line in answer.stdout.splitlines())
    return [str(index) for index in range(count)]
