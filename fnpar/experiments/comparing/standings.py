"""A comparison's results as a table: a row for each strategy and rate, a column for each size."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Sequence

from fnpar.experiments.config import Table
from fnpar.experiments.wording import printable


def table(runs: Sequence[Table]) -> str:
    """Markdown that also reads well as plain text. `runs` are the records of `compare.json`."""
    classifier = any("accuracy" in (run["eval"] or ()) for run in runs)
    cells: dict[tuple[str, float, int], list[float | None]] = collections.defaultdict(list)
    for run in runs:
        score = run["eval"] and (
            100 * run["eval"]["accuracy"] if classifier else run["eval"]["loss"]
        )
        cells[run["strategy"], run["learning_rate"], run["replicas"]].append(score)
    # A rate at which any seed diverged has no average: the survivors' would flatter it.
    scores = {key: [x for x in seeds if x is not None] for key, seeds in cells.items()}
    means = {key: statistics.fmean(x) for key, x in scores.items() if len(x) == len(cells[key])}
    form = ".2f" if classifier else "#.4g"

    def text(strategy: str, rate: float, replicas: int) -> str:
        key = strategy, rate, replicas
        if key not in cells:
            return ""
        if key not in means:
            failed = cells[key].count(None)
            return f"{failed} of {len(cells[key])} diverged" if scores[key] else "diverged"
        rivals = [other for other in cells if other[::2] == key[::2]]
        best = (max if classifier else min)(means[other] for other in rivals if other in means)
        spread = f" ±{statistics.stdev(scores[key]):{form}}" if len(scores[key]) > 1 else ""
        return (
            f"{means[key]:{form}}{spread}{' *' if len(rivals) > 1 and means[key] == best else ''}"
        )

    counts = sorted({key[2] for key in cells})
    strategies = list(dict.fromkeys(key[0] for key in cells))
    rows = [["Strategy", "Rate", *(f"{n} replica{'s' * (n > 1)}" for n in counts)]]
    for strategy, rate in sorted(
        {key[:2] for key in cells}, key=lambda k: (strategies.index(k[0]), k)
    ):
        rows.append([_literal(strategy), f"{rate:g}", *(text(strategy, rate, n) for n in counts)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]

    caption = "Validation accuracy in percent" if classifier else "Validation loss"
    if (seeds := len({run["seed"] for run in runs})) > 1:
        caption += f": mean and standard deviation over {seeds} seeds"
    if any(cell.endswith(" *") for row in rows for cell in row[2:]):
        caption += ". * marks a strategy's best rate"
    return "\n".join([*lines, "", f"{caption}."])


def _literal(label: str) -> str:
    return printable(label).replace("\n", r"\n").replace("|", r"\|")
