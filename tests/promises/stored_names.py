"""The names by which stored things are found again, beyond those that the archives hold.

A checkpoint is matched by its strategy's name and its leaves' paths, and a run's data by the keys
of its preprocessing. Changing one of these needs a migration.
"""

import re
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

from fnpar import data, models, rules, strategies
from fnpar.loop.logs.records import OWN_FIELDS


def lines():
    yield from (f"stored strategy {strategy.name}" for strategy in _strategies())
    yield from _models()
    yield from _preprocessing()
    yield f"stored fields that no metric may be named: {', '.join(sorted(OWN_FIELDS))}"


def _strategies():
    sgd = optax.sgd(0.1)
    yield strategies.adasum(sgd, group_size=2)
    yield strategies.adascale(sgd)
    yield strategies.bmuf(sgd, 2, form="cntk")
    yield strategies.synchronous(sgd, rules.sum())
    for compressor in (rules.one_bit, rules.top_k, rules.power_sgd):
        yield strategies.synchronous(sgd, compressor(combine="adasum"))
    for wire in ("bfloat16", "float16", "int8"):
        yield strategies.synchronous(sgd, rules.mean(wire=wire))
        yield strategies.local(sgd, rules.adasum(wire=wire))


def _models():
    image = {"input_shape": (8, 8, 3), "classes": 5}
    options = {
        models.mlp: image | {"batch_norm": "per_replica"},
        models.lenet: image,
        models.resnet18: image | {"width": 2},
        models.resnet50: image | {"width": 2},
        models.transformer: {
            "input_shape": (6,),
            "classes": 5,
            "layers": 1,
            "width": 4,
            "heads": 2,
        },
    }
    for model, given in options.items():
        state = jax.eval_shape(lambda m=model, g=given: nnx.state(m(rngs=nnx.Rngs(0), **g)))
        first = {}  # Of the leaves whose paths differ only in numbers.
        for path, leaf in jax.tree.leaves_with_path(nnx.to_pure_dict(state)):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            first.setdefault(re.sub(r"/\d+", "/N", name), f"{name} {list(leaf.shape)}")
        yield from (f"stored {model.__name__} {leaf}" for leaf in first.values())


def _preprocessing():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(folder / "arrays.npz", x=np.arange(40.0).reshape(20, 2), y=np.arange(20) / 3)
        np.save(folder / "tokens.npy", np.arange(400) % 7)
        (folder / "text.txt").write_text("some words\n" * 40)
        datasets = [
            data.arrays(path=folder / "arrays.npz"),
            data.tokens(path=folder / "tokens.npy", context=4),
            data.text(path=folder / "text.txt", context=4),
            data.digits(),
        ]
    for keys in (dataset.preprocessing for dataset in datasets):
        yield f"stored preprocessing {keys['kind']}: {', '.join(sorted(keys))}"
