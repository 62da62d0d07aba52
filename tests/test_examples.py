"""The examples, each run as the script that it is."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models import gpt2_files

EXAMPLES = Path(__file__).parents[1] / "examples"


def python(*arguments, cwd, devices=1):
    """What the program printed. With `devices=None`, it chooses their number itself."""
    env = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    env |= {"JAX_PLATFORMS": "cpu"} | ({"JAX_NUM_CPU_DEVICES": str(devices)} if devices else {})
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    return done.stdout


def last_accuracy(output):
    return float(re.findall(r"test accuracy ([\d.]+)", output)[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["train_step", "nnx_batchnorm", "linen_model", "equinox_model", "pmap_optimizer"]
)
def test_the_example_learns_the_digits(name, tmp_path):
    assert last_accuracy(python(EXAMPLES / f"{name}.py", cwd=tmp_path, devices=2)) > 0.93


@pytest.mark.slow
def test_lora_trains_and_exchanges_only_the_adapters(tmp_path):
    code = f"""
import runpy
from fnpar.step import exchange_cost
print(exchange_cost(runpy.run_path({str(EXAMPLES / "lora.py")!r})["main"]()).bytes)
"""
    output = python("-c", code, cwd=tmp_path, devices=None).replace(",", "")
    whole, held, adapters, first, last, sent = map(float, re.findall(r"[\d.]+", output))
    assert last < first - 0.5
    assert held < 1.15 * whole / 2
    assert adapters <= sent < 1.02 * adapters < whole / 20


@pytest.mark.slow
def test_fine_tuning_lowers_the_held_out_loss(tmp_path):
    characters = {"type": "BPE", "vocab": {chr(n): n for n in range(256)}, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": characters}))
    (tmp_path / "book.txt").write_text("to and fro, " * 200)
    options = ["--weights", gpt2_files.write(tmp_path), "--steps", 40]
    output = python(EXAMPLES / "finetune_gpt2.py", "book.txt", *options, cwd=tmp_path)
    before, after = re.search(r"loss (\S+) before, (\S+) after", output).groups()
    assert float(after) < float(before) - 0.05


@pytest.mark.slow
def test_a_config_names_the_users_own_data_and_model(tmp_path):
    command = ["fnpar", "train", "spirals.toml", "--out", tmp_path]
    python("-P", "-m", *command, cwd=EXAMPLES / "own_config")  # fnpar must find the module itself.
    assert json.loads((tmp_path / "summary.json").read_text())["eval"]["accuracy"] > 0.95


@pytest.mark.slow
def test_the_mixture_of_experts_learns_on_three_axes(tmp_path):
    output = python(EXAMPLES / "mixture_of_experts.py", cwd=tmp_path, devices=None)
    first, last = re.search(r"loss (\S+) at first, (\S+) at last", output).groups()
    assert float(last) < float(first) - 1.5
