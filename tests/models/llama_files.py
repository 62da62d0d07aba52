"""Tiny models that `transformers` saved, with what it computes from them."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np

RECORDINGS = Path(__file__).parents[1] / "recordings" / "llama"
KINDS = ("llama", "mistral", "qwen2")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

apply = jax.jit(lambda model, tokens: model(tokens))


def recorded(kind):
    with np.load(RECORDINGS / f"{kind}.npz") as arrays:
        return dict(arrays)


def edited(kind, folder, *, without=(), **changes):
    shutil.copytree(RECORDINGS / kind, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in without})
    )
    return folder


def assert_recorded_logits(model, kind):
    wanted = recorded(kind)
    np.testing.assert_allclose(apply(model, wanted["tokens"])[..., ::8], wanted["logits"], 0, 1e-4)
