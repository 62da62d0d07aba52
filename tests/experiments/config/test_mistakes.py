import os
from pathlib import Path

import pytest

from fnpar import UsageError
from fnpar.experiments.building import load_dataset
from fnpar.experiments.config import load_config, parse_config, sources

DIGITS = sources.find_config("digits")


def load(*overrides, path=DIGITS):
    return load_config(str(path), overrides)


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
        ('[strategy]\nname = "adasum"', "", "needs the section [strategy]"),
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


def test_all_that_a_fragment_lacks_is_named_at_once():
    fragment = {"data": {"name": "chat"}, "model": {"name": "llama"}, "lora": {"rank": 8}}
    with pytest.raises(
        UsageError, match=r"per_replica\. .* \[optimizer\], \[strategy\], \[run\]\."
    ):
        parse_config(fragment)
