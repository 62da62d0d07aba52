"""Runs that store what 0.1 could not: tables, a growing batch, adapters and split residuals."""

from pathlib import Path

STOPPED_AT, ENDS_AT = 5, 12  # The first is in the middle of every period and grown batch.

_CLICKS = """
model = {{ name = "dlrm", bottom = [4], top = [4] }}
[data]
name = "table"
path = "clicks.csv"
label = "clicked"
batch_size_per_replica = 2
ids = ["user"]
{}
"""
_WORDS = """
data = { name = "text", path = "words.txt", context = 8, batch_size_per_replica = 2 }
model = { name = "llama", layers = 2, width = 8, heads = 2, mlp_width = 8 }
"""
_EVERY_RUN = f"""
optimizer = {{ name = "sgd", learning_rate = 0.1, momentum = 0.9 }}
schedule = {{ decay = "linear", steps = {ENDS_AT} }}
run = {{ replicas = 4, steps = {STOPPED_AT}, checkpoint_every = 4, cpu_devices = 4 }}
"""

# By name, the rest of a config and a file to predict for.
RUNS = {
    "keys": (
        """
strategy = { name = "mean", shard_optimizer = true }
batch_growth = { schedule = [[16, 16]] }
tables.optimizer = { name = "adam", learning_rate = 0.1 }
tables.admit_after = 2
tables.rows = 16
tables.width = 4
"""
        + _CLICKS.format('bags = ["tags"]'),
        "clicks.csv",
    ),
    "rows": (
        """
strategy = { name = "adasum" }
batch_growth = { up_to = 4 }
tables = { rows = 11, width = 4 }
"""
        + _CLICKS.format('ids_as = "rows"'),
        "clicks.csv",
    ),
    "adapters": ('strategy = { name = "adasum" }\nlora = { rank = 2 }' + _WORDS, "prompt.txt"),
    "residuals": (
        'strategy = { name = "sparse_loco", period = 2, sparsity = 0.5, chunk = 16, min_size = 0 }'
        "\nmesh = { model = 2 }" + _WORDS,
        "prompt.txt",
    ),
}


def write_files():
    tags = ["jazz|live", "folk", "", "live|folk|new"]
    rows = [f"{i % 11},{tags[i % 4]},{i % 7},{int(i % 11 > 4)}" for i in range(80)]
    Path("clicks.csv").write_text("\n".join(["user,tags,hour,clicked", *rows]))
    Path("words.txt").write_text(" ".join(f"{i * i % 97:x}" for i in range(150)))
    Path("prompt.txt").write_text("1 4 9 10 ")
    for name, (config, _) in RUNS.items():
        Path(f"{name}.toml").write_text(_EVERY_RUN + config)
