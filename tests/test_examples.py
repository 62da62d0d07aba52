"""The examples, each run as its docstring says."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import fnpar
from fnpar.training.cost import exchange_cost

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["train_step", "nnx_batchnorm", "pmap_optimizer"])
def test_the_example_learns_the_digits(name, tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py"],
        cwd=tmp_path,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    assert float(re.search(r"test accuracy ([\d.]+)", done.stdout)[1]) > 0.93


def test_lora_trains_and_exchanges_only_the_adapters(monkeypatch, capsys):
    devices = jax.devices()[:4]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(fnpar, "init", lambda cpu_devices: None, raising=False)
    state = runpy.run_path(str(EXAMPLES / "lora.py"))["main"]()
    output = capsys.readouterr().out.replace(",", "")
    whole, held, adapters, first, last = map(float, re.findall(r"[\d.]+", output))
    assert last < first - 0.5
    assert held < 1.15 * whole / 2
    assert adapters <= exchange_cost(state).bytes < 1.02 * adapters < whole / 20
