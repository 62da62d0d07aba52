"""Run folders with made-up numbers, and a page as a tree."""

import json
import re
import xml.etree.ElementTree as ET

import tomli_w


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_run(
    folder,
    *,
    losses=(2.0, 1.0, 0.5, 0.25),
    accuracy=0.9,
    replicas=8,
    rate=0.1,
    seed=0,
    strategy="adasum",
    sent=1000,
    finished=True,
    fields=lambda step: {},
    model=None,
):
    folder.mkdir(parents=True)
    config = {
        "format": 1,
        "model": model or {"name": "mlp"},
        "optimizer": {"name": "sgd", "learning_rate": rate},
        "schedule": {"steps": len(losses)},
        "strategy": {"name": strategy},
        "run": {"replicas": replicas, "seed": seed},
    }
    (folder / "config.toml").write_text(tomli_w.dumps(config), encoding="utf-8")
    records = [
        {"step": i, "examples": 100 * i, "seconds": 0.5 * (i - 1), "loss": loss, **fields(i)}
        for i, loss in enumerate(losses, 1)
    ]
    place = {"replicas": replicas, "devices": 2 if sent else 1, "processes": 1}
    events = [{"event": "start", "step": 0, "time": 0, **place, "bytes_per_step": sent}]
    if finished:
        evaluation = {"loss": losses[-1], "examples": 10}
        evaluation |= {} if accuracy is None else {"accuracy": accuracy}
        records[-1]["eval"] = evaluation
        events.append({"event": "finish", "step": len(losses), "time": 9, **place})
        summary = {"format": 1, "steps": len(losses), "skipped": 0, "eval": evaluation, **place}
        (folder / "summary.json").write_text(json.dumps(summary | {"bytes_per_step": sent}))
    write_lines(folder / "metrics.jsonl", records)
    write_lines(folder / "events.jsonl", events)
    return folder


def write_comparison(folder, scores, **options):
    """`scores` has each seed's accuracy by (strategy, replicas, rate), "diverged" or "pending"."""
    runs = []
    for (strategy, replicas, rate), seeds in scores.items():
        for seed, score in enumerate(seeds):
            name = f"run{len(runs)}"
            status = score if isinstance(score, str) else "finished"
            setting = {"strategy": strategy, "replicas": replicas, "rate": rate, "seed": seed}
            if status == "finished":
                write_run(folder / name, accuracy=score, **setting, **options)
            elif status == "diverged":
                losses = [2.0, 1e30, None, None, None]
                write_run(folder / name, losses=losses, finished=False, **setting)
            entry = {
                "strategy": strategy,
                "replicas": replicas,
                "learning_rate": rate,
                "seed": seed,
            }
            runs.append({"folder": name, **entry, "status": status, "eval": None})
    folder.mkdir(exist_ok=True)
    (folder / "compare.json").write_text(json.dumps({"format": 1, "runs": runs}))
    return folder


def parse(page):
    """The body, which is well-formed XML but for its inputs and its script."""
    body = page[page.index("<body>") : page.rindex("<script>")] + "</body>"
    return ET.fromstring(re.sub(r"<input [^>]*>", "", body))


def text(element):
    return " ".join(" ".join(element.itertext()).split())


def ticks(chart, axis):
    """The place of each label of the "x" or the "y" axis, in percent."""
    labels = chart.iterfind(f".//text[@text-anchor='{'middle' if axis == 'x' else 'end'}']")
    return {label.text: float(label.get(axis).rstrip("%")) for label in labels}


def section(body, name):
    return body.find(f".//section[@id='{name}']")


def rows(element):
    """The first table under `element`, as a dict for each row."""
    heads, *others = ([text(cell) for cell in row] for row in element.find(".//table").iter("tr"))
    return [dict(zip(heads, cells, strict=True)) for cells in others]
