import codecs
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnpar import UsageError, rules, strategies
from fnpar.experiments.building import build_strategy, load_dataset, resolve
from fnpar.experiments.building.optimization import build_schedule
from fnpar.experiments.config import Schedule, parse_config, sources

DIGITS = sources.find_config("digits")


def load(*overrides, path=DIGITS):
    return parse_config(sources.read_tables(path, overrides))


def strategy_of(*overrides, path=DIGITS):
    config = load(*overrides, path=path)
    devices = config.mesh.fsdp * config.mesh.model
    return build_strategy(resolve(config, devices=devices, epoch_size=9999))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("run.epoch=3", "no key run.epoch; did you mean epochs?"),
        ("rnu.epochs=3", "no section [rnu]; did you mean run?"),
        ("run.learning_rate=1", "did you mean optimizer.learning_rate?"),
        ("model.replicas=2", "did you mean run.replicas?"),
        ("run.replicas=two", 'run.replicas is "two", but must be an integer'),
        ("run.replicas=true", "run.replicas is true, but must be an integer"),
        ("run.replicas=0", "greater than or equal to 1"),
        ("run.epochs=soon", 'run.epochs is "soon", but must be a number'),
        ("run.epochs=0.01", "do not fill one batch of 128"),
        ("run.cpu_devices=3", "3 devices"),
        ("run.keep_best=acuracy", "did you mean accuracy?"),
        ("schedule.decay=cosin", "did you mean cosine?"),
        ("optimizer.learning_rate=nan", "must be a finite number"),
        ("optimizer.name=Adam", "did you mean adam?"),
        ("optimizer.name=adam", 'no key optimizer.momentum for "adam"'),
        ("optimizer.momentun=0.9", "did you mean momentum?"),
        ("optimizer.clipnorm=1", "did you mean clip_norm?"),
        ("optimizer.momentum=true", "optimizer.momentum is true, but must be a number"),
        ("optimizer.momentum=0,9", 'optimizer.momentum is "0,9", but must be a number'),
        ("optimizer.nesterov=1", "must be true or false"),
        ("optimizer.accumulator_dtype=wide", '"sgd" cannot run with these settings'),
        ("strategy.name=adasun", "did you mean adasum?"),
        ("strategy.name=local", "needs strategy.rule"),
        ("strategy.period=1.5", "strategy.period is 1.5, but must be an integer"),
        ("strategy.kernel=nativ", "did you mean native?"),
        ("strategy.outer=sgd", "must be a table"),
        ("strategy.outer.name=sgd", "needs strategy.outer.learning_rate"),
        ("strategy.optimizer=sgd", "no key strategy.optimizer"),
        ("data.name=digit", "did you mean digits?"),
        ("data.batch_size=8", "did you mean batch_size_per_replica?"),
        ("data.name=no_such_module:f", "there is no module no_such_module"),
        ("data.name=tests.experiments.own:lin", "did you mean line?"),
        ("data.name=tests.experiments.own:nothing", "must return a fnpar.data.Dataset"),
        ("model.hidden=64", "must be a list, each item an integer"),
        ("model.hidden=[64, 0]", "width of 1 or more"),
        ("model.name=lenet", 'no key model.hidden for "lenet"'),
        ("epochs=3", "not of the form section.key=value"),
        ("run.seed.low=3", "seed is 0, and so has no keys"),
        ("run.\x1b[2J=3", r"no key run.\x1b[2J"),
    ],
)
def test_a_mistake_exits_with_2_before_anything_is_written(cli, setting, message):
    code, output, errors = cli("train", "digits", "--set", "model.hidden=[]", "--set", setting)
    assert (code, output) == (2, "")
    assert message in errors
    assert len(errors.splitlines()) == 1
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[model]", "[Model]", "did you mean model?"),
        ("learning_rate", "learningrate", "is optimizer.learningrate meant to be that?"),
        ("epochs = 30", "", "either run.epochs or run.steps"),
        ("epochs = 30", "epochs =\xa030", r"The line is 'epochs =\xa030'"),
        ('[strategy]\nname = "adasum"', "", "needs a [strategy] section"),
        ("[data]", "format = 2\n[data]", "upgrade fnpar"),
        ("[128, 64]", "[" * 5000 + "]" * 5000, "more than 16 deep"),
        ("[data]", "#" * 2**20, "over 1 MiB"),
        (
            '"mlp"\nhidden = [128, 64]',
            '"tests.experiments.own:nothing"',
            "must return a flax.nnx.Module",
        ),
        ('"digits"', '"fashion_mnist"\npath = "absent"', "apt install"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_in_the_file(cli, old, new, message):
    assert old in DIGITS.read_text()
    Path("mine.toml").write_bytes(DIGITS.read_text().replace(old, new).encode())
    code, _, errors = cli("train", "mine.toml")
    assert (code, message in errors) == (2, True), errors
    assert os.listdir() == ["mine.toml"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "digit"], "did you mean digits?"),
        (["train", "digits", "--profile", "5:3"], "FIRST:LAST"),
        (["plan", "digits", "--devices", "0"], "above 0"),
    ],
)
def test_a_mistake_in_the_arguments(cli, arguments, message):
    code, _, errors = cli(*arguments)
    assert (code, message in errors) == (2, True), errors


def test_overrides():
    config = load("run.steps=5", "run.seed=1", "run.seed=2", "data.a=x=y", "data.b=[1, 2]")
    assert (config.run.steps, config.run.epochs, config.run.seed) == (5, None, 2)
    assert config.data.arguments == {"a": "x=y", "b": [1, 2]}
    assert load("run.steps=5", "run.epochs=1").run.steps is None
    for text in ("1#2", "1\nother = 2", "", "/a b/c"):
        assert load(f"data.path={text}").data.arguments == {"path": text}


@given(st.sampled_from(["run.epochs", "run.seed", "strategy.outer", "schedule.decay"]), st.text())
def test_any_override_is_refused_or_survives_being_stored(key, text):
    try:
        config = load(f"{key}={text}")
    except UsageError:
        return
    assert parse_config(tomllib.loads(config.to_toml())).to_toml() == config.to_toml()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_as_other_systems_save_it(tmp_path, encoding, newline):
    text = DIGITS.read_text().replace("[data]", "[data]\npath = 'Données'")
    (tmp_path / "c.toml").write_bytes(text.replace("\n", newline).encode(encoding))
    assert load(path=tmp_path / "c.toml") == load("data.path=Données")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (codecs.BOM_UTF16_LE + b"a", "not text in UTF-16: line 1"),
        ("[data]".encode("utf-16-le"), "line 1 has a NUL character"),
        ("# é\n".encode() + "a = 'é'".encode("cp1252"), "not text in UTF-8: line 2 has the byte"),
    ],
)
def test_a_file_that_is_not_text_in_one_encoding_is_refused(content, message):
    with pytest.raises(UsageError, match=message):
        sources.parse_tables(content, "c.toml")


@pytest.mark.usefixtures("cli")
def test_a_reader_is_named_in_a_config():
    Path("t.csv").write_text("a;b;c;y\n1,5;7;u;0,5\n2;8;v;1\n3;7;w;2\n")
    table = ["data.name=table", "data.path=t.csv", "data.label=y", 'data.ignore=["c"]']
    dataset = load_dataset(load(*table, "data.decimal=,", "data.delimiter=;").data)
    assert (dataset.input_shape, dataset.classes) == ((2,), None)
    for setting, message in [
        ("data.Label=y", "did you mean label?"),
        ("data.task=regresion", "did you mean regression?"),
        ("data.ignore=c", r'must be a list.* Did you mean \["c"\]'),
        ("data.ignore=[c]", "In a shell, write --set 'data.ignore="),
    ]:
        with pytest.raises(UsageError, match=message):
            load_dataset(load(*table, setting).data)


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
