"""A stop in the middle of a period, with Grain, early stopping, insight and other replicas."""

import os
import signal

import grain
import numpy as np
import optax
import pytest

import fnpar
from tests.loop import toy
from tests.loop.toy import logged
from tests.replicas import assert_close, assert_same_bits

ADASUM = fnpar.strategies.adasum(optax.sgd(toy.RATE), period=4)
AVERAGE = fnpar.strategies.local_sgd(optax.sgd(toy.RATE), 4)
EXAMPLES = [{name: x[i] for name, x in toy.DATA.items()} for i in range(toy.EXAMPLES)]


def fit(strategy, folder, *, replicas=4, signal_at=None, **options):
    """A signal is acted on one step later."""

    def evaluation(state):
        if (step := int(state.step)) == signal_at:
            os.kill(os.getpid(), signal.SIGTERM)
        return {"loss": abs(step - 5), "w": state.params["w"].tolist()}

    settings = {"mesh": toy.mesh_of(2), "replicas": replicas, "insight_every": 2}
    state = fnpar.TrainState.create(
        {"w": np.ones(3, np.float32)}, strategy, insight=strategy is ADASUM, **settings
    )
    batches = grain.MapDataset.source(EXAMPLES).shuffle(0).repeat().to_iter_dataset().batch(8)
    options |= {"evaluation": evaluation, "eval_every": 5, "batch_size_per_replica": None}
    return toy.fit(state, data=iter(batches), directory=folder, **options)


def test_the_resumed_run_logs_and_ends_as_a_calm_one(tmp_path):
    options = {"steps": 40, "early_stopping": fnpar.EarlyStopping(patience=2)}
    calm = fit(ADASUM, tmp_path / "calm", **options)
    with pytest.raises(fnpar.Stopped):
        fit(ADASUM, tmp_path / "stopped", signal_at=10, **options)
    assert toy.saved_steps(tmp_path / "stopped") == [5, 11]
    assert_same_bits(fit(ADASUM, tmp_path / "stopped", **options), calm)
    records = logged(tmp_path / "calm")
    assert logged(tmp_path / "stopped") == records
    assert (records[-1]["step"], list(records[-1]["orthogonality"])) == (15, ["w"])


@pytest.mark.slow
def test_fewer_replicas_go_on_from_the_mean_of_the_old(tmp_path):
    with pytest.raises(fnpar.Stopped):
        fit(AVERAGE, tmp_path, signal_at=5, steps=10)
    final = fit(AVERAGE, tmp_path, replicas=2, resize=True, steps=10)
    seen = toy.ids_seen(tmp_path)
    assert sorted(seen[: toy.EXAMPLES]) == list(range(toy.EXAMPLES))
    w = np.ones((4, 3))
    for step, ids in enumerate(seen.reshape(10, 8), 1):
        x, y = (toy.DATA[name][ids.reshape(len(w), -1)] for name in "xy")
        errors = np.einsum("rbi,ri->rb", x, w) - y
        w -= toy.RATE * 2 * (errors[..., None] * x).mean(1)
        if step in (4, 6, 8):
            w = np.tile(w.mean(0), (4 if step < 6 else 2, 1))
    assert_close(final.params["w"], w.mean(0))
