"""[mesh], [precision] and microbatches."""

import re
from pathlib import Path

import pytest

from tests.experiments.test_training import summary
from tests.loop import toy


def test_a_run_in_float16_changes_its_mesh_and_microbatches_as_it_resumes(cli):
    settings = {
        "model__hidden": "[32]",
        "model__batch_norm": "synchronized",
        "strategy__name": "mean",
        "precision__compute": "float16",
        "precision__initial_scale": 2**20,
        "precision__shrink": 0.125,
        "schedule__steps": 30,
        "run__replicas": 2,
        "run__check_drift_every": 10,
    }
    split = {"run__cpu_devices": 4, "mesh__fsdp": 2, "run__microbatches": 2, "run__steps": 20}
    code, _, errors = cli("train", "digits", **settings | split)
    assert code == 0, errors
    assert summary()["mesh"] == {"data": 2, "fsdp": 2, "model": 1}
    code, _, errors = cli("train", "digits", **settings, run__steps=30)
    assert (code, "Resuming at step 20" in errors) == (0, True), errors
    result, records = summary(), toy.records(Path("runs/digits"))
    assert result["skipped"] > 0
    assert records[-1]["loss_scale"] == 2**20 / 8 ** result["skipped"]
    assert result["eval"]["accuracy"] > 0.6
    code, _, errors = cli("train", "digits", **settings | {"precision__compute": "bfloat16"})
    assert (code, 'precision.compute was "float16"' in errors) == (2, True)


def test_plan_divides_memory_over_the_mesh(cli):
    code, output, _ = cli("plan", "transformer_7b", "--devices", 256, model__layers=1)
    assert code == 0
    sizes = {
        label.strip(): int(size.replace(",", ""))
        for label, size in re.findall(r"^(.{26}).*\(([\d,]+) bytes\)", output, re.MULTILINE)
    }
    shard = 4 * (12 * 4096**2 + (256 + 2048) * 4096) / 32
    assert "data 8 x fsdp 8 x model 4" in output
    assert sizes["State per device"] == pytest.approx(3 * shard, rel=0.01)
    assert sizes["Gradients per device"] == pytest.approx(shard, rel=0.01)
    assert sizes["bfloat16 copy per device"] == pytest.approx(shard / 2, rel=0.01)
    assert sizes["Sent per step and device"] == pytest.approx(2 * 7 / 8 * shard, rel=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mesh__fsdp": 8}, "8 x 1 = 8 devices, but the job has 12; use 8 or 16"),
        ({"mesh__fsdp": 4}, "12 / 4 = 3 side by side. But run.replicas is 8; use 6 or 9"),
        ({"mesh__model": 3}, 'no parameter annotated with the axis "model"'),
        (
            {"mesh__fsdp": 6, "strategy__name": "one_bit_sgd", "model__hidden": "[24]"},
            "cannot work",
        ),
        ({"run__fsdp": 2}, "did you mean mesh.fsdp?"),
        ({"run__microbatches": 3}, "use a batch size of 18"),
        ({"precision__compute": "bfloat"}, "did you mean bfloat16?"),
        ({"precision__shrink": 2}, "[precision] shrink=2"),
        ({"model__batch_norm": "sync"}, "did you mean synchronized?"),
    ],
)
def test_mistakes(cli, settings, message):
    code, _, errors = cli("plan", "digits", "--devices", 12, **{"model__hidden": "[]"} | settings)
    assert (code, message in errors) == (2, True), errors
