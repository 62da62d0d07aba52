"""One rank of the job that test_processes.py starts."""

import functools
import json
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

import fnpar
from fnpar.loop.early_stopping import EarlyStopping
from fnpar.loop.growth import trials


def streams(folder, rank, state):
    """Rank 0 has 9 batches, which is more than they read between meetings, and rank 1 has 11."""
    from tests.loop import toy

    ids = (np.arange(36 + 8 * rank) + 20 * rank) % 50
    own = toy.Batches(4, ids)
    for length in ({"steps": 3}, {"epochs": 2}):
        toy.fit(state(), data=own, directory=folder / "stream", progress=True, **length)

    def broken():
        yield from toy.Batches(4, ids[:8])
        if rank:
            raise OSError(5, "unreadable")
        yield from own

    def message(data):
        try:
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                toy.fit(state(), data=data, steps=5)
        except (fnpar.UsageError, OSError, RuntimeWarning) as error:
            return str(error)

    wider = ({**batch, "x": np.tile(batch["x"], 1 + rank)} for batch in own)
    faulty = [broken(), iter([] if rank else own), wider, toy.Batches(4)]
    # Rank 1's scores keep improving, but it is rank 0's that count.
    stopped = toy.fit(
        state(),
        steps=9,
        evaluation=lambda state: {"loss": -rank * int(state.step)},
        eval_every=1,
        early_stopping=EarlyStopping(patience=2),
    )
    share = toy.Batches(4, range(7) if rank else range(7, 50))
    return {
        "stream_errors": [message(data) for data in faulty],
        "auc": fnpar.evaluate(
            lambda _, x: {"auc": fnpar.AUC(x["id"] // 4, x["id"] % 3 == 0)}, state(), share
        )["auc"],
        "stopped_at": int(stopped.step),
        "stream_eval": fnpar.evaluate(toy.measure, state(), share),
    }


def growing(folder, rank, state):
    """Rank 1 alone would refuse the trial, which comes after step 24."""
    from tests.loop import toy

    trials._ONE_IN = 2

    def step(state, batch):
        length = int(state.accumulator.length)
        state, metrics = toy.step(state, batch)
        return state, metrics | {"cost": np.float32(length if rank else 1)}

    growth = fnpar.BatchGrowth(up_to=2, metric="cost")
    fit = functools.partial(toy.fit, step=step, batch_growth=growth)
    fit(state(), steps=33, directory=folder / "grown")
    finals = fit(state(), steps=40, directory=folder / "grown"), fit(state(), steps=40)
    return {"grown": [[int(x.accumulator.length), x.params["w"].tolist()] for x in finals]}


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
    result = {
        "read": read[-4:],
        "fingerprinted": sum(map(len, read[:-4])),
        "errors": errors,
        "w": final.params["w"].tolist(),
        "eval": evaluation,
    }
    result |= streams(folder, rank, state) | growing(folder, rank, state)
    (folder / f"rank{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
