from collections.abc import Sequence
from typing import Literal

import numpy as np
import optax
import pytest

from fnpar import UsageError, rules, strategies
from fnpar.experiments.building import build_strategy, resolve
from fnpar.experiments.building.optimization import build_schedule
from fnpar.experiments.config import Schedule, load_config, sources

DIGITS = sources.find_config("digits")


def load(*overrides, path=DIGITS):
    return load_config(str(path), overrides)


def strategy_of(*overrides, path=DIGITS):
    config = load(*overrides, path=path)
    devices = config.mesh.fsdp * config.mesh.model
    return build_strategy(resolve(config, devices=devices, epoch_size=9999))


@pytest.mark.parametrize("name", sources.shipped_configs())
def test_shipped_configs_state_their_command_and_take_the_mean(name):
    path = sources.find_config(name)
    assert f"fnpar train {name}" in path.read_text()
    assert strategy_of(path=path).name
    if not load(path=path).strategy.arguments:  # The mean refuses another method's keys.
        mean = strategy_of("strategy.name=mean", path=path)
        assert mean.name == strategies.mean(optax.sgd(1)).name


@pytest.mark.parametrize(
    ("decay", "tail"),
    [
        ("linear", [1, 0.75, 0.5, 0.25, 0, 0]),
        ("cosine", [1, 0.853553, 0.5, 0.146447, 0, 0]),
        ("none", [1] * 6),
    ],
)
def test_schedules(decay, tail):
    schedule = build_schedule(2.0, Schedule(warmup_fraction=0.34, decay=decay, steps=6))
    np.testing.assert_allclose(schedule(np.arange(8)) / 2, [0.5, 1, *tail], atol=1e-6)


@pytest.fixture
def export(monkeypatch):
    def add(package, factory):
        monkeypatch.setattr(package, factory.__name__, factory, raising=False)
        monkeypatch.setattr(package, "__all__", [*package.__all__, factory.__name__])

    return add


def test_new_factories_work_from_a_config(export):
    def tiered(*, inner: rules.Rule, ramp: float | Sequence[float], wire: Literal[8, 16] = 8):
        return inner, ramp, wire

    def novel(optimizer, rule, *, outer=None):
        return optimizer, rule, outer

    export(rules, tiered)
    export(strategies, novel)
    settings = [
        "strategy.name=novel",
        "schedule.warmup_fraction=0",
        "optimizer.clip_norm=1",
        'strategy.rule={name = "tiered", ramp = [0.5, 1], inner = {name = "adasum"}}',
        'strategy.outer={name = "sgd", learning_rate = 0.5}',
    ]
    optimizer, (inner, ramp, wire), outer = strategy_of(*settings)
    assert (inner.name, ramp, wire) == (rules.adasum().name, (0.5, 1), 8)
    grads = np.float32([30, 40])
    for transformation, expected in ((optimizer, [-0.012, -0.016]), (outer, [-15, -20])):
        update, _ = transformation.update(grads, transformation.init(grads))
        np.testing.assert_allclose(update, expected, rtol=1e-6)
    with pytest.raises(UsageError, match=r"strategy\.rule\.wire is 4, but must be 8 or 16"):
        strategy_of(*settings, "strategy.rule.wire=4")
    with pytest.raises(UsageError, match=r"strategy\.rule\.inner\.name .* did you mean mean"):
        strategy_of(*settings, "strategy.rule.inner.name=maen")


def test_a_strategy_with_its_own_sgd_takes_the_optimizers_settings(export, tmp_path):
    def built_in(learning_rate, *, momentum=0.5):
        return learning_rate, momentum

    export(strategies, built_in)
    assert strategy_of("strategy.name=built_in", "schedule.decay=none")[1] == 0.9
    (tmp_path / "c.toml").write_text(DIGITS.read_text().replace("momentum = 0.9", ""))
    assert strategy_of("strategy.name=built_in", path=tmp_path / "c.toml")[1] == 0
    with pytest.raises(UsageError, match="must be a number"):
        strategy_of("strategy.name=built_in", "optimizer.momentum=high")
    with pytest.raises(UsageError, match="no other keys than learning_rate, momentum"):
        strategy_of("strategy.name=built_in", "optimizer.nesterov=true")
