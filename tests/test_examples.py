"""The examples, one as a script and the others in this process."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import fnpar
from fnpar.cli.main import main
from fnpar.step.cost import exchange_cost
from tests.models import gpt2_files

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def in_process(monkeypatch):
    """Runs an example here, on a few of the tests' devices."""
    everything = jax.devices()

    def use(devices):
        monkeypatch.setattr(jax, "devices", lambda: everything[:devices])
        monkeypatch.setattr(jax, "device_count", lambda: devices)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()

    use(1)
    monkeypatch.setattr(jax, "local_device_count", lambda: 2)
    monkeypatch.setattr(fnpar, "init", lambda cpu_devices=1: use(cpu_devices), raising=False)
    return run


def test_train_step_learns_the_digits_as_a_script(tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLES / "train_step.py"],
        cwd=tmp_path,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    assert float(re.search(r"test accuracy ([\d.]+)", done.stdout)[1]) > 0.93


def test_lora_trains_and_exchanges_only_the_adapters(in_process, capsys):
    state = in_process("lora")
    output = capsys.readouterr().out.replace(",", "")
    whole, held, adapters, first, last = map(float, re.findall(r"[\d.]+", output))
    assert last < first - 0.5
    assert held < 1.15 * whole / 2
    assert adapters <= exchange_cost(state).bytes < 1.02 * adapters < whole / 20


@pytest.mark.parametrize(
    "name", ["nnx_batchnorm", "linen_model", "equinox_model", "pmap_optimizer"]
)
def test_the_example_learns_the_digits(name, in_process, capsys):
    in_process(name)
    assert float(re.search(r"test accuracy ([\d.]+)", capsys.readouterr().out)[1]) > 0.93


def test_fine_tuning_lowers_the_held_out_loss(in_process, tmp_path, capsys):
    characters = {"type": "BPE", "vocab": {chr(n): n for n in range(256)}, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": characters}))
    (tmp_path / "book.txt").write_text("to and fro, " * 200)
    weights = gpt2_files.write(tmp_path)
    in_process("finetune_gpt2", tmp_path / "book.txt", "--weights", weights, "--steps", 40)
    before, after = re.search(r"loss (\S+) before, (\S+) after", capsys.readouterr().out).groups()
    assert float(after) < float(before) - 0.05


@pytest.mark.usefixtures("in_process")
def test_a_config_names_the_users_own_data_and_model(tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLES / "own_config")
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["train", "spirals.toml", "--out", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "summary.json").read_text())["eval"]["accuracy"] > 0.95
