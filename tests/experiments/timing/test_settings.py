import types

import jax
import numpy as np
import pytest

import fnpar
from fnpar.experiments.building import Workload, build_strategy, resolve
from fnpar.experiments.config import load_config
from fnpar.experiments.timing import settings
from fnpar.experiments.timing.bench import Bench

MIB = 2**20
ADASUM, ONE_BIT = {"name": "adasum"}, {"name": "one_bit"}
GROUPS = {"name": "two_level", "within": ADASUM, "across": ONE_BIT, "group_size": 2}


def config_of(**changes):
    config = settings.changed(load_config("digits"), changes)
    return resolve(config, devices=2 * config.mesh.span, epoch_size=1000)


def options(config, parameters=2**30, **others):
    place = jax.device_put(0).sharding
    state = types.SimpleNamespace(
        params=jax.ShapeDtypeStruct((parameters,), "f4", sharding=place),
        layout=types.SimpleNamespace(devices=2),
        strategy=build_strategy(config),
    )
    found = {}
    for changes in settings.candidates(config, state, **{"microbatches": False} | others):
        ((key, value),) = changes.items()
        found.setdefault(key, []).append(value)
    return found


@pytest.fixture(autouse=True)
def _native(monkeypatch):
    monkeypatch.setattr(settings.kernels, "unavailable_reason", lambda: None)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ({"name": "mean"}, {}),
        ({"name": "power_sgd"}, {}),
        ({"name": "local", "rule": {"name": "top_k"}}, {}),
        ({"name": "one_bit_sgd", "kernel": "xla"}, {"strategy.kernel": ["auto"]}),
        ({"name": "local", "rule": ADASUM | {"wire": "int8"}}, {"strategy.rule.kernel": ["xla"]}),
        (
            ADASUM | {"bucket_bytes": 8},
            {"strategy.bucket_bytes": [32, 2, 128], "strategy.kernel": ["xla"]},
        ),
        (
            {"name": "synchronous", "rule": GROUPS},
            {
                "strategy.rule.within.bucket_bytes": [4 * MIB, MIB // 4, 16 * MIB, MIB // 16],
                "strategy.rule.within.kernel": ["xla"],
                "strategy.rule.across.kernel": ["xla"],
            },
        ),
    ],
)
def test_only_what_the_strategy_uses_is_tried(strategy, expected):
    assert options(config_of(strategy=strategy)) == expected


def test_buckets_that_hold_the_whole_model_anyway_are_not_tried():
    assert options(config_of(), parameters=2000)["strategy.bucket_bytes"] == [MIB // 16]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"run.microbatches": [2, 4]}),
        ({"run.microbatches": 8}, {"run.microbatches": [4, 16, 2]}),
        ({"data.batch_size_per_replica": 1}, {}),
        ({"data.batch_size_per_replica": 9, "run.microbatches": 3}, {"run.microbatches": [1, 9]}),
        ({"mesh.fsdp": 8}, {"run.microbatches": [2]}),
        (
            {"mesh.stage": 2, "mesh.microbatches": 8},
            {"run.microbatches": [2], "mesh.microbatches": [4, 16, 2]},
        ),
    ],
)
def test_microbatches_divide_the_batch_and_fill_the_mesh(changes, expected):
    config = config_of(strategy={"name": "mean"}, **changes)
    assert options(config, microbatches=True) == expected


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("own:Normalized", "keeps statistics, as BatchNorm does"),
        ("timing.staged:Dropping", "draws random numbers, as dropout does"),
        ("timing.staged:Centred", None),
    ],
)
def test_what_rules_out_other_microbatches(model, reason, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    data = {"name": "tests.experiments.own:line", "batch_size_per_replica": 2}
    config = config_of(data=data, model={"name": f"tests.experiments.{model}"})
    own = Bench(Workload(config), config).original
    assert settings.why_microbatches_matter(own.task, own.shapes) == reason


def test_a_warm_up_and_a_long_period_are_not_sat_through():
    rule = {"name": "top_k", "sparsity": [0.5, 0.99], "warmup_steps": 100}
    strategy = {"name": "local_sgd", "period": 500, "warmup_steps": 9, "rule": rule}
    config, period = settings.steady(config_of(strategy=strategy | {"adaptive": True}))
    rule |= {"sparsity": [0.99], "warmup_steps": 0}
    strategy |= {"period": 8, "warmup_steps": 0, "adaptive": False}
    assert (config.strategy.model_dump(), period) == (strategy, 500)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [ADASUM, {"name": "synchronous", "rule": GROUPS}])
def test_every_candidate_trains_alike(strategy, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(jax, "device_count", lambda: 4)
    config = config_of(strategy=strategy, **{"run.replicas": 4, "run.insight": False})
    bench = Bench(Workload(config), config)
    candidates = settings.candidates(config, bench.original.shapes, microbatches=True)
    assert any(key.endswith("bucket_bytes") for changes in candidates for key in changes)

    def moved(changes):
        bench.release()
        variant = bench.variant(changes)
        program = types.SimpleNamespace(
            variant=variant, step=fnpar.parallelize(variant.task.train_step)
        )
        before = jax.tree.map(np.array, bench.state(variant).params)
        bench.run(program, 2, [bench._first] * 2)
        return jax.tree.leaves(jax.tree.map(np.subtract, bench.state(variant).params, before))

    expected = moved({})
    for changes in candidates:
        for found, wanted in zip(moved(changes), expected, strict=True):
            assert np.linalg.norm(found - wanted) < 1e-3 * np.linalg.norm(wanted), changes
