"""The event files, as TensorBoard itself reads them."""

import math
import sys

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from fnpar import UsageError
from tests.loop import toy
from tests.loop.toy import at_step


def shown_by_tensorboard(directory):
    """Each tag's points."""
    reader = EventAccumulator(str(directory / "tensorboard")).Reload()
    return {
        tag: [(point.step, *point.tensor_proto.float_val) for point in reader.Tensors(tag)]
        for tag in reader.Tags()["tensors"]
    }


def test_tensorboard_shows_each_step_once_after_a_crash(tmp_path):
    def step(state, batch):
        state, metrics = toy.step(state, batch)
        return state, metrics | {"by layer": {"größe": metrics["loss"], "none": math.nan}}

    options = {"steps": 7, "checkpoint_every": 3, "directory": tmp_path, "tensorboard": True}
    options |= {"step": step, "evaluation": lambda state: {"x": 0.25}, "eval_every": 4}
    with pytest.raises(ZeroDivisionError):
        toy.fit(callbacks=[at_step(6, lambda: 1 / 0)], **options)
    assert len(shown_by_tensorboard(tmp_path)["loss"]) == 5
    with pytest.raises(ZeroDivisionError):  # From step 3 again, and not as far.
        toy.fit(callbacks=[at_step(5, lambda: 1 / 0)], **options)
    assert [step for step, _ in shown_by_tensorboard(tmp_path)["loss"]] == [1, 2, 3, 4]
    toy.fit(**options)
    shown = shown_by_tensorboard(tmp_path)
    losses = [(record["step"], record["loss"]) for record in toy.records(tmp_path)]
    assert shown.pop("loss") == shown.pop("by layer/größe") == losses
    assert shown.pop("eval/x") == [(4, 0.25), (7, 0.25)]
    assert all(math.isnan(value) for _, value in shown.pop("by layer/none"))
    assert set(shown) == {"examples", "seconds", "skipped"}


def test_tensorboard_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="pass directory="):
        toy.fit(steps=1, tensorboard=True)
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(UsageError, match=r"extra \[tensorboard\]"):
        toy.fit(steps=1, tensorboard=True, directory=tmp_path / "run")
    assert not (tmp_path / "run").exists()
