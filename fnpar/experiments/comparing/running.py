"""Running a comparison's trials in a folder, and keeping its record, `compare.json`."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Sequence

import jax
from etils import epath

from fnpar import _formats
from fnpar._errors import Diverged, UsageError
from fnpar.cluster import agreement, on_first_process
from fnpar.experiments import descriptions, folders, records, resuming
from fnpar.experiments.building import Workload, meshes
from fnpar.experiments.comparing import sweep
from fnpar.experiments.comparing.sweep import Trial
from fnpar.experiments.config import Config, Table
from fnpar.experiments.training import Experiment, say
from fnpar.loop import RunFolder, format_metrics, jsonable

_RECORD = "compare.json"


def compare(config: Config, out: str) -> list[Table]:
    """Trains the runs that `out` does not hold yet, and returns the record of each in the sweep."""
    config = config.model_copy(deep=True)
    folder = RunFolder(out)
    on_disk = on_first_process(lambda: _read_record(folder.path))
    side_by_side = meshes.axis_sizes(config, jax.device_count())["data"]
    config.run.replicas = (
        config.run.replicas or (on_disk and on_disk["config"]["run.replicas"]) or side_by_side
    )
    trials = sweep.trials(config, fewest=side_by_side if jax.process_count() > 1 else 1)
    agreement.require_same({"the comparison": repr(trials)})
    workload = Workload(config)
    groups = [list(x) for _, x in itertools.groupby(trials, lambda t: t.point | {"seed": None})]
    for first, *_ in groups:  # A mistake in the last run should not cost the hours before it.
        try:
            _experiment(workload, first.config)
        except UsageError as error:
            raise UsageError(f"In the run {first.folder}: {error}") from None

    with folder:
        runs = on_first_process(lambda: _merged(folder.path, config, trials, workload.description))
        record: Table = {"format": _formats.COMPARISON, "config": jsonable(config.flat())}
        record["runs"] = list(runs.values())
        records.write(folder.path / _RECORD, record)
        pending = {t.folder for t in trials if runs[t.folder]["status"] == "pending"}
        if pending:
            say(workload.outline())
            say(f"Runs to train: {len(pending)} of {len(trials)}. The same command again resumes.")
            if config.early_stopping:
                say("[early_stopping] is left out, so that all runs see equally many examples.")
        for group in groups:
            experiment = None
            for trial in [trial for trial in group if trial.folder in pending]:
                experiment = experiment or _experiment(workload, trial.config)
                experiment.config.run.seed, began = trial.config.run.seed, time.monotonic()
                try:
                    with RunFolder(folder.path / trial.folder) as run:
                        scores = experiment.train(run, progress=False)["eval"]
                except Diverged:
                    scores = None
                runs[trial.folder].update(_result(jsonable(scores)))
                records.write(folder.path / _RECORD, record)
                pending.remove(trial.folder)
                done, seconds = len(trials) - len(pending), time.monotonic() - began
                result = format_metrics(scores) if scores else "diverged"
                say(f"[{done}/{len(trials)}] {trial.folder}: {result} ({seconds:.0f} s)")
    return [runs[trial.folder] for trial in trials]


def _experiment(workload: Workload, config: Config) -> Experiment:
    """On as many devices as the replicas fill evenly. With several processes all must take part."""
    devices, span = jax.device_count(), config.mesh.span
    if jax.process_count() == 1 and devices % span == 0:
        assert config.run.replicas
        devices = span * math.gcd(devices // span, config.run.replicas)
    return Experiment(workload, config, devices)


def _read_record(folder: epath.Path) -> Table | None:
    """The "config" that all runs vary, and the "runs" by their folders."""
    if not (folder / _RECORD).exists():
        if (folder / "config.toml").exists():
            raise UsageError(f"{folder} holds a single run; choose another folder with --out.")
        return None
    remedy = "Move it away, and the same command will find the finished runs again."
    with records.reading(folder / _RECORD, _formats.COMPARISON, remedy) as stored:
        int(stored["config"]["run.replicas"])
        runs = {os.fspath(x["folder"]): {**x, "status": x["status"]} for x in stored["runs"]}
        return {"config": stored["config"], "runs": runs}


def _merged(root: epath.Path, config: Config, trials: Sequence[Trial], data: Table) -> Table:
    """The runs of earlier sweeps and the trials, provided that they are comparable."""
    base = jsonable(config.flat())
    stored = _read_record(root) or {"config": base, "runs": {}}
    # Only where the length is in steps does the base's size decide the number of examples.
    varied: tuple[str, ...] = ("strategy.", "optimizer.learning_rate", "run.seed")
    varied += () if "run.steps" in base else ("run.replicas",)
    resuming.require_same(stored["config"], base, root, ignoring=varied)
    runs = {name: run for name, run in stored["runs"].items() if run["status"] != "pending"}
    for trial in trials:
        folder = root / trial.folder
        run = {"folder": trial.folder, **trial.point, "status": "pending", "eval": None}
        if earlier := folders.read_earlier(folder):
            now = {"schedule.steps": earlier["schedule.steps"], **jsonable(trial.config.flat())}
            resuming.require_same(earlier, now, folder)
            if runs.get(trial.folder, run)["status"] == "diverged":
                continue
            if (path := folder / "summary.json").exists():
                with records.reading(path, _formats.RUN, records.REWRITTEN) as summary:
                    run |= _result({**summary["eval"]})
        runs[trial.folder] = run
    for name in runs:
        remedy = "Restore the data, or start a new comparison with another --out."
        descriptions.require_same(root / name, data, config, remedy)
    return runs


def _result(scores: Table | None) -> Table:
    sound = scores is not None and scores["loss"] is not None
    return {"status": "finished" if sound else "diverged", "eval": scores if sound else None}
