"""The peak memory of each process while a job loads a Llama of 1.1 billion parameters.

    fnpar launch -n 4 -- python -m benchmarks.loading

The weights are zeros in bfloat16, in a sparse file that takes no room on disk. They become frozen
float32 weights, fully sharded over all processes.
"""

import json
import resource
import struct
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import fnpar
from fnpar.models import _llama

SIZES = {"layers": 22, "width": 2048, "heads": 32, "kv_heads": 4, "mlp_width": 5632, "tied": False}


def write_zeros(folder: Path) -> None:
    model = jax.eval_shape(lambda: fnpar.models.llama(classes=32000, **SIZES))
    (folder / "config.json").write_text(json.dumps(_llama.to_config(model.architecture)))
    header, end = {}, 0
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        link = _llama.link(path, variable.get_value().shape)
        for name in link.names:
            start, end = end, end + 2 * int(np.prod(link.shape))
            header[name] = {"dtype": "BF16", "shape": link.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def main() -> None:
    fnpar.init()
    mesh = jax.make_mesh((1, jax.device_count()), ("data", "fsdp"))
    with tempfile.TemporaryDirectory() as folder:
        write_zeros(Path(folder))
        before, start = peak(), time.process_time()
        model = fnpar.models.add_adapters(fnpar.models.llama(weights=folder, defer_weights=True))
        _, params, frozen = nnx.split(model, nnx.Param, fnpar.models.Frozen)
        state = fnpar.TrainState.create(
            params,
            fnpar.strategies.mean(optax.sgd(1)),
            mesh=mesh,
            extras=frozen,
            extras_specs=fnpar.fully_sharded("fsdp"),
        )
    leaves = jax.block_until_ready(jax.tree.leaves(state.extras))
    whole = sum(x.nbytes for x in leaves) / 2**20
    held = sum(shard.data.nbytes for x in leaves for shard in x.addressable_shards) / 2**20
    print(
        f"process {jax.process_index()}: holds {held:,.0f} of {whole:,.0f} MiB; its peak rose by "
        f"{peak() - before:,.0f} MiB, in {time.process_time() - start:.1f} CPU seconds"
    )


if __name__ == "__main__":
    main()
