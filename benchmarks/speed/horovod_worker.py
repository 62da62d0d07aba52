"""One rank of Horovod's grouped Adasum. It runs in Horovod's own environment, without JAX."""

import os
import sys

import horovod.torch as hvd
import numpy as np
import torch

from benchmarks.speed import inputs
from benchmarks.speed.protocol import serve


def main(input_name):
    hvd.init()
    torch.set_num_threads(1)
    shapes = inputs.SHAPES[input_name]
    originals = [torch.from_numpy(inputs.leaf(i, s, hvd.rank())) for i, s in enumerate(shapes)]
    tensors = [x.clone() for x in originals]

    def restore_and_meet():
        for index, tensor in enumerate(tensors):
            tensor.copy_(originals[index])
        hvd.barrier()

    def run():
        hvd.synchronize(hvd.grouped_allreduce_async_(tensors, op=hvd.Adasum, name="tree"))

    run()
    results = {"horovod": ("adasum", [x.numpy() for x in tensors])}
    error = inputs.worst_errors(results, shapes, hvd.size(), np.float32)["horovod"]
    first = hvd.rank() == 0
    serve(
        {"horovod": run},
        {"horovod": {"error": error}},
        pids=hvd.allgather_object(os.getpid()),
        before=restore_and_meet,
        # mpiexec gives its standard input to rank 0 alone.
        read=lambda: hvd.broadcast_object(sys.stdin.readline() if first else None, name="line"),
        quiet=not first,
    )


if __name__ == "__main__":
    main(sys.argv[1])
