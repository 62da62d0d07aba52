import os
import re

import pytest


def sizes_in(output):
    rows = re.findall(r"^(.{26}).*\(([\d,]+) bytes\)", output, re.MULTILINE)
    return {label.strip(): int(size.replace(",", "")) for label, size in rows}


def test_plan_counts_bytes_without_writing(cli):
    settings = {"run__replicas": 1024, "run__steps": 7, "model__hidden": "[4096]"}
    code, output, _ = cli("plan", "digits", "--devices", 256, run__insight="false", **settings)
    assert code == 0
    sizes = sizes_in(output)
    model = 4 * (65 * 4096 + 4097 * 10)
    assert sizes["parameters"] == model
    assert "1,024 (4 on each device)" in output
    # The parameters, the safeguard's average, and one momentum for each replica.
    assert sizes["State per device"] == pytest.approx(6 * model, rel=1e-3)
    assert sizes["Checkpoint"] == pytest.approx(1026 * model, rel=1e-3)
    parts = ("parameters", "per-replica state", "other state")
    assert [sizes[part] / model for part in parts] == pytest.approx([1, 1024, 1], rel=1e-3)
    lengths = 1024 * 4 * (1 + 4)  # Each replica's weight, and its move's length in each leaf.
    assert 1.99 * model < sizes["Sent per step and device"] - lengths < 2.3 * model
    assert re.search(r"Rounds per step +[1-9]", output)
    assert os.listdir() == []
    code, _, errors = cli("plan", "digits", "--devices", 3)
    assert (code, "3" in errors, "8" in errors) == (2, True, True)


def test_plan_divides_memory_over_the_mesh(cli):
    code, output, _ = cli("plan", "transformer_7b", "--devices", 256, model__layers=1)
    assert code == 0
    sizes = sizes_in(output)
    shard = 4 * (12 * 4096**2 + (256 + 2048) * 4096) / 32
    assert "data 8 x fsdp 8 x model 4" in output
    assert "8 (1 on each group of 32 devices)" in output
    # The parameters, two moments, and the safeguard's average in bfloat16.
    assert sizes["State per device"] == pytest.approx(3.5 * shard, rel=0.01)
    assert sizes["Gradients per device"] == pytest.approx(shard, rel=0.01)
    assert sizes["bfloat16 copy per device"] == pytest.approx(shard / 2, rel=0.01)
    assert sizes["Sent per step and device"] == pytest.approx(2 * 7 / 8 * shard, rel=0.02)


def test_a_compressor_is_planned_on_split_parameters(cli):
    def sent(strategy):
        settings = {"mesh__fsdp": 2, "model__hidden": "[1024]", "strategy__name": strategy}
        output = cli("plan", "digits", "--devices", 4, run__replicas=2, **settings)[1]
        return sizes_in(output)["Sent per step and device"]

    assert sent("one_bit_sgd") < sent("mean") / 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mesh__fsdp": 8}, "8 x 1 = 8 devices, but the job has 12; use 8 or 16"),
        ({"mesh__fsdp": 4}, "12 / 4 = 3 side by side. But run.replicas is 8; use 6 or 9"),
        ({"mesh__model": 3}, 'no parameter annotated with the axis "model"'),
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


def test_a_period_spreads_the_traffic_and_adds_a_displacement_to_each_replica(cli):
    def sizes(period):
        settings = {"model__hidden": "[256]", "run__insight": "false", "strategy__period": period}
        return sizes_in(cli("plan", "digits", "--devices", 8, **settings)[1])

    every, third = sizes(1), sizes(3)
    sent = "Sent per step and device"
    assert third[sent] == pytest.approx(every[sent] / 3, rel=0.01)
    assert third["per-replica state"] == pytest.approx(16 * every["parameters"], rel=0.01)


def test_plan_of_the_7b_llama_with_adapters(cli):
    code, output, _ = cli("plan", "llama_7b", "--devices", 256, lora__rank=8)
    assert code == 0
    adapters = 32 * 8 * (4 * 2 * 4096 + 3 * (4096 + 11008))
    frozen = 32 * (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096) + 2 * 256 * 4096 + 4096
    assert re.search(f"Parameters +{adapters:,}\nFrozen parameters +{frozen:,}", output)
    sizes = sizes_in(output)
    assert sizes["State per device"] == pytest.approx(2 * frozen / 32 + 14 * adapters / 8, rel=0.01)
    assert sizes["Sent per step and device"] < 4 * adapters
