"""A comparison's results as a table: a row for each strategy and rate, a column for each size."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Sequence

from fnpar.experiments.config import Table
from fnpar.experiments.wording import printable

_METRICS = {  # Each with its caption, its factor and its format.
    "auc": ("Validation AUC", 1, ".4f"),
    "accuracy": ("Validation accuracy in percent", 100, ".2f"),
    "loss": ("Validation loss", 1, "#.4g"),
}


def table(runs: Sequence[Table], *, recommender: bool = False) -> str:
    """Markdown that also reads well as plain text. `runs` are the records of `compare.json`.

    A recommender is judged by its AUC, since most of its examples are often of one class.
    """
    known = {name for run in runs for name, x in (run["eval"] or {}).items() if x is not None}
    metric = next((x for x in _METRICS if x in known and (recommender or x != "auc")), "loss")
    caption, factor, form = _METRICS[metric]
    cells: dict[tuple[str, float, int], list[float | None]] = collections.defaultdict(list)
    for run in runs:
        score = run["eval"] and factor * run["eval"][metric]
        cells[run["strategy"], run["learning_rate"], run["replicas"]].append(score)
    # A rate at which any seed diverged has no average: the survivors' would flatter it.
    scores = {key: [x for x in seeds if x is not None] for key, seeds in cells.items()}
    means = {key: statistics.fmean(x) for key, x in scores.items() if len(x) == len(cells[key])}

    def text(strategy: str, rate: float, replicas: int) -> str:
        key = strategy, rate, replicas
        if key not in cells:
            return ""
        if key not in means:
            failed = cells[key].count(None)
            return f"{failed} of {len(cells[key])} diverged" if scores[key] else "diverged"
        rivals = [other for other in cells if other[::2] == key[::2]]
        best = (min if metric == "loss" else max)(
            means[other] for other in rivals if other in means
        )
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

    if (seeds := len({run["seed"] for run in runs})) > 1:
        caption += f": mean and standard deviation over {seeds} seeds"
    if any(cell.endswith(" *") for row in rows for cell in row[2:]):
        caption += ". * marks a strategy's best rate"
    return "\n".join([*lines, "", f"{caption}."])


def _literal(label: str) -> str:
    return printable(label).replace("\n", r"\n").replace("|", r"\|")
