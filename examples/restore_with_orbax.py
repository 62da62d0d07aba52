"""Reads the parameters of a checkpoint with Orbax alone, onto any number of devices.

    fnpar train digits --out runs/digits
    python examples/restore_with_orbax.py runs/digits/checkpoints/STEP --devices 2

Nothing here imports fnpar, so nothing verifies the checksums: `Checkpointer.restore_params` does.
"""

import argparse
from pathlib import Path

import jax
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding, PartitionSpec

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("step", type=Path, help="a step's folder, such as checkpoints/500")
parser.add_argument("--devices", type=int, default=2, help="how many CPU devices to simulate")
arguments = parser.parse_args()
jax.config.update("jax_num_cpu_devices", arguments.devices)
path = arguments.step.absolute() / "params"

# This is all it takes to get a nested dict of NumPy arrays.
params = ocp.StandardCheckpointer().restore(path)

# Given shapes with shardings, Orbax reads straight onto the devices, whichever ones saved it.
sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), PartitionSpec())
shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), params)
params = ocp.StandardCheckpointer().restore(path, shapes)

for name, leaf in jax.tree.leaves_with_path(params):
    print(
        f"{jax.tree_util.keystr(name)}: {leaf.dtype}{list(leaf.shape)} "
        f"on {leaf.sharding.num_devices} devices, sum {leaf.sum():.4g}"
    )
