"""`fnpar check`: what is installed, what will run, and whether it computes the right answer."""

import argparse
import platform
from collections import Counter
from typing import Any

import fnpar

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_TOLERANCE = 1e-5
_REPLICAS_PER_DEVICE = 2  # so that a single device has something to combine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    """Prints the report. Returns 0 if the Adasum was right, on whichever kernel, and else 1."""
    import jax

    _show("fnpar", f"{fnpar.__version__}, Python {platform.python_version()}")
    _show("packages", ", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    kinds = Counter(device.device_kind for device in jax.local_devices())
    _show("devices", ", ".join(f"{count} x {kind}" for kind, count in kinds.items()))
    _show("kernel", _kernel())
    replicas, error, agree = _try_adasum()
    passed = error <= _TOLERANCE and agree
    _show(
        "adasum",
        f"{'ok' if passed else 'FAILED'}: {replicas} replicas, relative error {error:.1e} "
        f"against NumPy, {'the same' if agree else 'DIFFERENT'} bits on all replicas",
    )
    return 0 if passed else 1


def _show(label: str, text: str) -> None:
    print(f"{label:<9} {text}", flush=True)


def _version(package: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(missing)"


def _kernel() -> str:
    import jax

    from fnpar import kernels
    from fnpar.kernels import library

    if reason := kernels.unavailable_reason():
        return f"xla (the portable path), because {reason}"
    if jax.default_backend() == "cpu":
        return f"native, vector path {library.vector_paths()[0]}"
    return "native, CUDA"


def _try_adasum() -> tuple[int, float, bool]:
    """The number of replicas, the largest relative error, and whether all got the same bits."""
    import jax
    import numpy as np

    from fnpar import collectives

    devices = jax.local_devices()
    replicas = len(devices) * _REPLICAS_PER_DEVICE
    random = np.random.default_rng(0)
    leaves = [random.normal(1, 1, (replicas, size)).astype(np.float32) for size in (9, 5_000)]
    combine = jax.shard_map(
        jax.vmap(lambda tree: collectives.adasum(tree, ("device", "local")), axis_name="local"),
        mesh=jax.sharding.Mesh(np.array(devices), ("device",)),
        in_specs=jax.P("device"),
        out_specs=jax.P("device"),
        check_vma=False,
    )
    results = jax.device_get(jax.jit(combine)(leaves))
    expected = [_numpy_adasum(leaf.astype(np.float64)) for leaf in leaves]
    errors = [abs(x - y).max() / abs(y).max() for x, y in zip(results, expected, strict=True)]
    agree = all(row.tobytes() == result[0].tobytes() for result in results for row in result)
    return replicas, float(np.max(errors)), agree


def _numpy_adasum(rows: Any) -> Any:
    if len(rows) == 1:
        return rows[0]
    half = 1 << (len(rows) - 1).bit_length() - 1
    a, b = _numpy_adasum(rows[:half]), _numpy_adasum(rows[half:])
    return (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b
