"""Every strategy goes through XLA's GPU compiler. Most of this needs the extra "cuda"."""

import importlib.metadata
import os
import subprocess
import sys

import jax
import pytest

import fnpar
from fnpar.data import describe
from fnpar.experiments import compiling, planning
from fnpar.experiments.building import Task, build_strategy, load_dataset, meshes, resolve
from fnpar.experiments.config import load_config

HAS_PLUGIN = any("cuda" in x for x in importlib.metadata.entry_points(group="jax_plugins").names)
needs_plugin = pytest.mark.skipif(not HAS_PLUGIN, reason='needs the extra "cuda"')

SMALL = ["run.replicas=8", "model.layers=2", "model.width=64", "model.heads=2"]
STRATEGIES = {
    "adascale": [],
    "adasum": [],
    "bmuf": ["strategy.period=4"],
    "dgc": [],
    "diloco": ["strategy.period=4"],
    "local_sgd": ["strategy.period=4"],
    "mean": [],
    "one_bit_sgd": [],
    "power_sgd": [],
    "sparse_loco": ["strategy.period=4"],
}
SPLIT = ["mesh.fsdp=2", "mesh.model=2", "run.replicas=4", 'precision.compute="bfloat16"']


def test_the_list_has_every_named_strategy():
    assert set(fnpar.strategies.__all__) - set(STRATEGIES) == {"Strategy", "local", "synchronous"}


@pytest.mark.slow
@needs_plugin
@pytest.mark.parametrize(("name", "settings"), [*STRATEGIES.items(), ("adasum", SPLIT)])
def test_llama_compiles_for_eight_h100s(name, settings):
    config = load_config("llama_pretrain", [*SMALL, f"strategy.name={name}", *settings])
    if name in ("adascale", "dgc"):
        config.optimizer = type(config.optimizer)(name="sgd", learning_rate=0.1)
    task = Task(config, describe(load_dataset(config.data)))
    config = resolve(config, devices=8, epoch_size=1000)
    devices = compiling.Gpu.named("H100").devices(8)
    mesh = fnpar.make_mesh(devices, **meshes.axis_sizes(config, 8))
    state = task.abstract_state(build_strategy(config), mesh, config.run.replicas)
    tokens = jax.ShapeDtypeStruct((16, *task.example("input").shape[1:]), "int32")
    step = fnpar.parallelize(task.train_step)
    text = compiling.compiled(step, state, {"inputs": tokens, "labels": tokens}).as_text()
    assert "all-reduce" in text or "all-gather" in text
    assert ('custom_call_target="fnpar_cuda_' in text) == (name == "adasum")


@pytest.mark.slow
@needs_plugin
@pytest.mark.parametrize(("rows", "verdict"), [(2, "yes"), (2**18, "no")])
def test_a_plan_counts_the_activations(rows, verdict):
    config = load_config("llama_pretrain", [*SMALL, f"data.batch_size_per_replica={rows}"])
    config.run.steps = 1
    assert planning.plan(config, 8, "h100")[0]["Fits"].startswith(f"{verdict}: it takes")


@pytest.mark.slow
@needs_plugin
@pytest.mark.parametrize(("devices", "verdict"), [(8, "no"), (16, "yes")])
def test_a_plan_counts_each_devices_share_of_the_tables(devices, verdict):
    config = load_config("dlrm_1t", ["data.columns=1", "tables.rows=1_400_000_000"])
    assert planning.plan(config, devices, "h100")[0]["Fits"].startswith(f"{verdict}: it takes")


@pytest.mark.slow
@needs_plugin
def test_pooling_and_its_derivative_compile_in_the_deterministic_mode():
    program = """
import fnpar, jax, numpy as np
from fnpar.experiments.compiling import Gpu
fnpar.init(deterministic=True)
place = jax.NamedSharding(fnpar.make_mesh(Gpu.named("h100").devices(1)), jax.P())
pool = lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, (3, 3), (2, 2), "SAME").sum()
jax.jit(jax.grad(pool)).lower(jax.ShapeDtypeStruct((8, 8), "float32", sharding=place)).compile()
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


@pytest.mark.parametrize(
    ("attention", "compute", "differs"),
    [("cudnn", "bfloat16", True), ("xla", "bfloat16", False), ("auto", "float32", False)],
)
def test_a_plan_says_when_a_run_has_another_attention(monkeypatch, attention, compute, differs):
    monkeypatch.setattr(compiling.Gpu, "devices", lambda _, count: jax.devices()[:count])
    monkeypatch.setattr(planning, "_compiled_memory", lambda *_: {})
    settings = [*SMALL, f"model.attention={attention}", f"precision.compute={compute}"]
    _, remarks = planning.plan(load_config("llama_pretrain", settings), 1, "h100")
    assert any("with XLA's attention" in remark for remark in remarks) == differs


def test_a_gpu_that_is_not_described_is_refused():
    with pytest.raises(fnpar.UsageError, match=r"GPU '\.\./x'; use \['h100'\]"):
        compiling.Gpu.named("../x")


@pytest.mark.skipif(HAS_PLUGIN, reason='needs the extra "cuda" to be missing')
def test_without_the_plugin_the_extra_is_named():
    with pytest.raises(fnpar.UsageError, match='with its extra "cuda"'):
        planning.plan(load_config("llama_pretrain", []), 4, "h100")
