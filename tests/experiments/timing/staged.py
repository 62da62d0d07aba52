"""`fnpar tune` with real steps and made-up times. As a program, it is one rank of a job."""

import sys

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import fnpar
from fnpar.cli.main import main
from fnpar.cli.outputs import keeping_output_clean
from fnpar.experiments.timing import bench, link

CONFIG = """
data = { name = "digits", batch_size_per_replica = 2 }
model = { name = "mlp", hidden = [] }
optimizer = { name = "sgd", learning_rate = 0.1 }
strategy = { name = "mean" }
run = { steps = 10_000, cpu_devices = 2, insight = false }
"""
EXHAUSTED = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 GiB.")


def stage(patch, times, bandwidth=1e12):
    """`times(config)` is the seconds for a step, and for a sync. Gradients take one second."""

    def time(program):
        program.bench.run(program, program.cycle)
        is_alone = program.step.__name__ == "gradients"
        step, sync = (1, 0) if is_alone else times(program.variant.config)
        return (program.cycle - 1) * step, program.cycle * step + sync

    patch.setattr(bench.Program, "_time", time)
    if bandwidth:
        patch.setattr(link, "measure", lambda *_: link.Link(1e-6, bandwidth))


class Centred(nnx.Module):
    """Its examples depend on each other, though it keeps no statistics."""

    def __init__(self, input_shape, classes, rngs):
        self.linear = nnx.Linear(input_shape[0], classes, rngs=rngs)

    def __call__(self, inputs):
        return self.linear(inputs - inputs.mean(0))


class Dropping(Centred):
    def __init__(self, input_shape, classes, rngs):
        super().__init__(input_shape, classes, rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, inputs):
        return self.linear(self.dropout(inputs))


if __name__ == "__main__":
    # On rank 1 alone, two microbatches are slow, and eight do not fit.
    with keeping_output_clean():
        fnpar.init(cpu_devices=1)
    own = [{1: 2, 2: 1, 4: 1, 8: 1, 16: 1.2}, {1: 2, 2: 3, 4: 2, 16: 1.5}][jax.process_index()]
    patch, require_room = pytest.MonkeyPatch(), bench.Bench._require_room

    def require(self, compiled, variant):
        require_room(self, compiled, variant)
        if variant.config.run.microbatches not in own:
            jnp.zeros(2**50, "u1").block_until_ready()

    patch.setattr(bench.Bench, "_require_room", require)
    stage(patch, lambda config: (own[config.run.microbatches], 0), bandwidth=None)
    sys.exit(main(sys.argv[1:]))
