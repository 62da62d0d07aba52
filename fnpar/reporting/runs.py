"""What a run's folder says of the run."""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fnpar import _formats
from fnpar.reporting import files
from fnpar.reporting.files import Record, is_count, number

FILES = ("metrics.jsonl", "events.jsonl", "config.toml", "summary.json")

COUNTS = ("hits", "misses", "admissions", "evictions")  # Of a keyed table.

_ENDINGS = {"finish": "finished", "early_stop": "stopped early", "stop": "interrupted"}
_CLOCK = ("step", "examples", "seconds")
_NOT_METRICS = {*_CLOCK, "eval", "skipped", "orthogonality", "outliers"}
_DIVERGED_AFTER = 3  # Fewer non-finite losses at a log's end may be float16 finding its scale.

Column = tuple[np.ndarray, np.ndarray]
"""Steps, and the values at them; NaN where one was not finite."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """A run's place in a comparison."""

    comparison: str
    strategy: str
    replicas: int
    learning_rate: float
    status: str
    evaluation: Record


class Run:
    """A run as far as it has come. `notes` says what was missing or damaged."""

    def __init__(self, folder: Path, name: str, entry: Entry | None = None) -> None:
        self.name, self.entry = name, entry
        self.notes: list[str] = []
        config = files.read_document(folder / "config.toml", self.notes, known_format=_formats.RUN)
        self.config = dict(files.flatten(config or {}, "."))
        summary = files.read_document(
            folder / "summary.json", self.notes, known_format=_formats.RUN
        )
        self.summary = summary or {}
        self.events = list(
            files.read_lines(folder / "events.jsonl", self.notes, objection=_event_objection)
        )
        self.starts = [event for event in self.events if event["event"] == "start"]
        self._read_metrics(folder / "metrics.jsonl")
        self.axes["bytes"] = self._bytes_sent()
        self.status = self._status()
        if not self.steps.size and self.status != "not started":
            self.notes.append("There is no metrics.jsonl with a step in it, and so no curve.")

    @property
    def ended(self) -> bool:
        return self.status in ("finished", "stopped early")

    @property
    def last_step(self) -> int:
        if self.steps.size:
            return int(self.steps[-1])
        return self.summary["steps"] if is_count(self.summary.get("steps")) else 0

    @property
    def skipped(self) -> int:
        total = self.summary.get("skipped", 0)
        return max(total if is_count(total) else 0, sum(self.skips.values()))

    @property
    def evaluation(self) -> dict[str, float]:
        """The final evaluation, or else the latest."""
        final = self.summary.get("eval") or (self.entry and self.entry.evaluation)
        if isinstance(final, dict):
            return _scalars(final)
        return {name: values[-1] for name, (_, values) in self.validation.items()}

    @property
    def best(self) -> tuple[int, dict[str, float]] | None:
        """The step that was kept as the best, with its evaluation, unless it is the last."""
        step: Any = self.summary.get("best_step")
        if not is_count(step) or step == self.last_step:
            return None
        scores = {name: values[steps == step] for name, (steps, values) in self.validation.items()}
        return step, {name: found[0] for name, found in scores.items() if found.size}

    @property
    def throughput(self) -> float:
        """Examples a second, from the first step's end, which is where the clock starts."""
        seconds, examples = self.axes["seconds"], self.axes["examples"]
        if len(seconds) < 2 or not seconds[-1] > seconds[0]:
            return math.nan
        return float(examples[-1] - examples[0]) / float(seconds[-1] - seconds[0])

    def count(self, name: str) -> int | None:
        """The "replicas", "devices" or "processes" of the last launch."""
        sources = [self.summary.get(name), *(start.get(name) for start in self.starts[::-1])]
        sources += [self.config.get(f"run.{name}"), getattr(self.entry, name, None)]
        return next((value for value in sources if is_count(value) and value), None)

    def total(self, axis: str) -> float:
        return float(self.axes[axis][-1]) if self.steps.size else math.nan

    def _read_metrics(self, path: Path) -> None:
        records: list[Record] = []
        self.skips: dict[int, int] = {}  # By step, the updates skipped since the last such step.
        self.outliers: dict[int, list[int]] = {}  # By step of each check.
        skipped = 0

        def objection(record: Record) -> str | None:
            if records and record["step"] <= records[-1]["step"]:
                return f"has step {record['step']} after step {records[-1]['step']}"
            for name, value in record.items():
                if isinstance(value, str) and name in ("loss", "examples", "seconds"):
                    return f'has text for its "{name}"'
            return None

        for record in files.read_lines(path, self.notes, objection=objection):
            records.append(record)
            step = record["step"]
            if is_count(record.get("skipped")) and record["skipped"] > skipped:
                self.skips[step], skipped = record["skipped"] - skipped, record["skipped"]
            if isinstance(record.get("outliers"), list):
                self.outliers[step] = list(filter(is_count, record["outliers"]))
        self.axes = {axis: np.array([number(x.get(axis)) for x in records]) for axis in _CLOCK}
        self.steps = self.axes["step"]
        self._counts_skips = bool(records) and "skipped" in records[-1]
        self.training = _columns(records, lambda x: {k: x[k] for k in x if k not in _NOT_METRICS})
        self.validation = _columns(records, lambda x: x.get("eval"))
        # A single replica's is always 1, and would only crowd out the others.
        alone = self.count("replicas") == 1 and all(x.get("replicas") == 1 for x in self.starts)
        self.orthogonality = {} if alone else _columns(records, lambda x: x.get("orthogonality"))
        self.noise_scale = self.training.pop("noise_scale", None)
        self.batch_size = self.training.pop("batch_size", None)
        self.validation.pop("examples", None)
        self.tables: dict[str, dict[str, Column]] = {}
        for name in list(self.training):
            if match := re.fullmatch(rf"tables/(.+)/({'|'.join(COUNTS)})", name, re.DOTALL):
                self.tables.setdefault(match[1], {})[match[2]] = self.training.pop(name)

    def _bytes_sent(self) -> np.ndarray:
        """By one device, up to each step. Each launch and each size of batch has its own rate."""
        rates = np.full(self.steps.shape, number(self.summary.get("bytes_per_step")))
        for event in self.events:
            if (rate := number(event.get("bytes_per_step"))) >= 0:
                rates[self.steps > event["step"]] = rate
        return np.cumsum(rates * np.diff(self.steps, prepend=0))

    def _status(self) -> str:
        losses = self.training["loss"][1] if "loss" in self.training else np.zeros(1)
        claimed = self.entry.status if self.entry else None
        lost = bool(np.isnan(losses[-_DIVERGED_AFTER:]).all())
        if lost and self._only_padding():
            if np.isnan(losses).all():
                return "nothing counted"
            lost = False
        if lost or claimed == "diverged" or math.isnan(self.evaluation.get("loss", 0)):
            return "diverged"
        if self.summary:
            return "stopped early" if self.summary.get("stopped_early") else "finished"
        if self.events and self.events[-1]["event"] in _ENDINGS:
            return _ENDINGS[self.events[-1]["event"]]
        if claimed == "finished":
            return claimed
        return "unfinished" if self.steps.size or self.events else "not started"

    def _only_padding(self) -> bool:
        """Whether the last steps have no loss for want of examples. Divergence brings skips."""
        steps, losses = self.training["loss"]
        last_loss = max(steps[np.isfinite(losses)], default=0)
        return self._counts_skips and max(self.skips, default=0) <= last_loss


def _columns(records: list[Record], pick: Callable[[Record], Any]) -> dict[str, Column]:
    """By name, the scalars in the part of each record that `pick` gives."""
    points = collections.defaultdict(list)
    for record in records:
        if isinstance(fields := pick(record), dict):
            for name, value in _scalars(fields).items():
                points[name].append((record["step"], value))
    return {name: tuple(np.array(found).T) for name, found in points.items()}


def _scalars(fields: Record) -> dict[str, float]:
    return {
        name: number(value)
        for name, value in files.flatten(fields, "/")
        if not isinstance(value, list | str)
    }


def _event_objection(record: Record) -> str | None:
    return None if isinstance(record.get("event"), str) else 'names no "event"'
