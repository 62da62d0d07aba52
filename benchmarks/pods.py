"""Compiles the Adasum exchange for large pods from shapes alone, and reads off its traffic.

python -m benchmarks.pods [DEVICES ...]
"""

import math
import sys
import time

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fnpar
from benchmarks.speed.inputs import resnet50
from fnpar.collectives._traffic import count_traffic
from tests import hlo


def main(sizes):
    jax.config.update("jax_enable_compilation_cache", False)  # Compiling is timed.
    fnpar.init(cpu_devices=max(sizes))
    # One stage's leaves: more would only repeat buckets, and take longer to compile.
    shapes = resnet50()[-32:]
    tree_bytes = 4 * sum(map(math.prod, shapes))
    print(f"The last {len(shapes)} leaves of ResNet-50, {tree_bytes / 2**20:.0f} MiB.")
    print("devices  rounds  bytes over an all-reduce's  compile s")
    for devices in sizes:
        mesh = Mesh(np.array(jax.devices()[:devices]), ("data",))
        sharding = NamedSharding(mesh, P("data"))
        exchange = jax.shard_map(
            lambda tree: fnpar.collectives.adasum([x[0] for x in tree], "data"),
            mesh=mesh,
            in_specs=P("data"),
            out_specs=P(),
        )
        start = time.perf_counter()
        tree = [jax.ShapeDtypeStruct((devices, *s), "f4", sharding=sharding) for s in shapes]
        traced = jax.jit(exchange).trace(tree)
        text = traced.lower().compile().as_text()
        seconds = time.perf_counter() - start
        share = hlo.bytes_sent(text) / (2 * (devices - 1) / devices * tree_bytes)
        rounds = count_traffic(traced.jaxpr, mesh.shape).rounds
        print(f"{devices:7}  {rounds:6}  {share:26.3f}  {seconds:9.1f}", flush=True)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [16, 64, 96, 256, 1024])
