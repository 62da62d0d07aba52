"""Running a comparison's trials in a folder, and keeping its record, `compare.json`."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Sequence
from typing import Any

import jax

from fnpar import _formats
from fnpar._errors import Diverged, UsageError
from fnpar.cluster import agreement, on_first_process
from fnpar.experiments import records, resuming
from fnpar.experiments.building import Workload, meshes
from fnpar.experiments.comparing import sweep
from fnpar.experiments.comparing.sweep import Trial
from fnpar.experiments.config import Config, Table
from fnpar.experiments.training import Experiment, say
from fnpar.loop import RunFolder, format_metrics, jsonable


def compare(config: Config, out: str) -> list[Table]:
    """Trains the runs that `out` does not hold yet, and returns the record of each in the sweep."""
    config = config.model_copy(deep=True)
    folder = RunFolder(out)
    record = _Record(folder)
    on_disk = on_first_process(record.read)
    side_by_side = meshes.axis_sizes(config, jax.device_count())["data"]
    config.run.replicas = (
        config.run.replicas or (on_disk and on_disk["config"]["run.replicas"]) or side_by_side
    )
    trials = sweep.trials(config, fewest=side_by_side if jax.process_count() > 1 else 1)
    agreement.require_same({"the comparison": repr(trials)})
    workload = Workload(config)
    groups = [list(seeds) for _, seeds in itertools.groupby(trials, _setting)]
    for first, *_ in groups:  # A mistake in the last run should not cost the hours before it.
        try:
            workload.prepare(first.config, _devices(first.config))
        except UsageError as error:
            raise UsageError(f"In the run {first.folder}: {error}") from None

    with folder:
        record.begin(config, trials, workload.description)
        if pending := sum(record.runs[trial.folder]["status"] == "pending" for trial in trials):
            say(workload.outline())
            say(f"Runs to train: {pending} of {len(trials)}. The same command again resumes.")
            if config.early_stopping:
                say("[early_stopping] is left out, so that all runs see equally many examples.")
        for group in groups:
            setup = None
            for trial in group:
                if record.runs[trial.folder]["status"] != "pending":
                    continue
                setup = setup or workload.prepare(trial.config, _devices(trial.config))
                began, run = time.monotonic(), RunFolder(folder.path / trial.folder)
                try:
                    with run:
                        experiment = Experiment(setup.with_seed(trial.config.run.seed), run)
                        scores = experiment.train(quiet=True)["eval"]
                except Diverged:
                    scores = None
                record.finish(trial, scores)
                done = sum(record.runs[t.folder]["status"] != "pending" for t in trials)
                result = format_metrics(scores) if scores else "diverged"
                seconds = time.monotonic() - began
                say(f"[{done}/{len(trials)}] {trial.folder}: {result} ({seconds:.0f} s)")
    return [record.runs[trial.folder] for trial in trials]


def _setting(trial: Trial) -> Table:
    return {**trial.point, "seed": None}


def _devices(config: Config) -> int:
    """As many as the replicas fill evenly. With several processes all must take part."""
    devices, span = jax.device_count(), config.mesh.fsdp * config.mesh.model
    if jax.process_count() > 1 or devices % span:
        return devices
    assert config.run.replicas
    return span * math.gcd(devices // span, config.run.replicas)


class _Record:
    """The config that all runs vary, and what became of each, those of earlier sweeps included."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._path = folder.path, folder.path / "compare.json"
        self._config: Table = {}
        self.runs: dict[str, Table] = {}

    def read(self) -> Table | None:
        if not self._path.exists():
            if (self._folder / "config.toml").exists():
                raise UsageError(
                    f"{self._folder} holds a single run; choose another folder with --out."
                )
            return None
        remedy = "Delete it, and the same command will find the finished runs again."
        with records.reading(self._path, _formats.COMPARISON, remedy) as stored:
            int(stored["config"]["run.replicas"])
            runs = {os.fspath(x["folder"]): {**x, "status": x["status"]} for x in stored["runs"]}
            return {"config": stored["config"], "runs": runs}

    def begin(self, config: Config, trials: Sequence[Trial], data: Table) -> None:
        """Adds the trials, provided that they are comparable with the runs in the folder."""
        self._config = jsonable(config.flat())
        self.runs = on_first_process(lambda: self._merged(trials, data))
        self._write()

    def finish(self, trial: Trial, scores: Any) -> None:
        self.runs[trial.folder] |= _result(jsonable(scores))
        self._write()

    def _merged(self, trials: Sequence[Trial], data: Table) -> dict[str, Table]:
        stored = self.read() or {"config": self._config, "runs": {}}
        # Only where the length is in steps does the base's size decide the number of examples.
        varied: tuple[str, ...] = ("strategy.", "optimizer.learning_rate", "run.seed")
        varied += () if "run.steps" in self._config else ("run.replicas",)
        resuming.require_same(stored["config"], self._config, self._folder, ignoring=varied)
        runs = {name: run for name, run in stored["runs"].items() if run["status"] != "pending"}
        for trial in trials:
            folder = self._folder / trial.folder
            run = {"folder": trial.folder, **trial.point, "status": "pending", "eval": None}
            if earlier := resuming.read_earlier(folder):
                now = {"schedule.steps": earlier["schedule.steps"], **jsonable(trial.config.flat())}
                resuming.require_same(earlier, now, folder)
                if runs.get(trial.folder, run)["status"] == "diverged":
                    continue
                if (path := folder / "summary.json").exists():
                    with records.reading(path, _formats.RUN, records.REWRITTEN) as summary:
                        run |= _result({**summary["eval"]})
            runs[trial.folder] = run
        for name in runs:
            resuming.require_same_data(self._folder / name, data)
        return runs

    def _write(self) -> None:
        if jax.process_index() == 0:
            stored = {"config": self._config, "runs": list(self.runs.values())}
            records.write(self._path, {"format": _formats.COMPARISON, **stored})


def _result(scores: Table | None) -> Table:
    sound = scores is not None and scores["loss"] is not None
    return {"status": "finished" if sound else "diverged", "eval": scores if sound else None}
