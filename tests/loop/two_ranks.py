"""One rank of the job that test_processes.py starts."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

import fnpar


def main(folder):
    fnpar.init(cpu_devices=2)
    from tests.loop import toy

    rank, read, errors = jax.process_index(), [], []
    # The ranks' devices alternate, so that neither's rows are contiguous.
    mesh = Mesh(np.array(jax.devices())[[0, 2, 1, 3]], ("data",))

    def state(start=1.0):
        return fnpar.TrainState.create({"w": np.full(3, start, np.float32)}, toy.MEAN, mesh=mesh)

    class Recording:
        shape, dtype = toy.DATA["id"].shape, toy.DATA["id"].dtype

        def __getitem__(self, rows):
            read.append(rows.tolist())
            return toy.DATA["id"][rows]

    @fnpar.parallelize
    def scaled_by_rank(state, batch):
        return toy.replica_step(state, batch | {"y": batch["y"] * (rank + 2)})

    for mistake in (
        lambda: toy.fit(state(1.0 + rank), steps=1),
        lambda: toy.fit(state(), steps=1 + rank),
        lambda: toy.fit(state(), steps=1, step=scaled_by_rank),
    ):
        try:
            mistake()
        except fnpar.UsageError as error:
            errors.append(str(error))

    final = toy.fit(
        state(),
        data=toy.DATA | {"id": Recording()},
        steps=6,
        directory=folder / "run",
        checkpoint_seconds=1e-6,
        check_drift_every=2,
        progress=True,
    )
    evaluation = fnpar.evaluate(toy.measure, final, toy.DATA)
    result = {"read": read, "errors": errors, "w": final.params["w"].tolist(), "eval": evaluation}
    (folder / f"rank{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
