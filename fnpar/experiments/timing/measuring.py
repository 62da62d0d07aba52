"""The order of the measurements, and how they share the time."""

from __future__ import annotations

import contextlib

import jax

from fnpar.cluster import agreement
from fnpar.collectives import DATA_AXIS, count_traffic
from fnpar.experiments.building import Workload, resolve, traffic_of
from fnpar.experiments.config import Config, Table
from fnpar.experiments.timing import link, settings
from fnpar.experiments.timing.advice import Adviser
from fnpar.experiments.timing.bench import Bench, Program, paces
from fnpar.experiments.timing.contest import Budget, Contest
from fnpar.experiments.timing.findings import Findings, as_arguments
from fnpar.experiments.training import say

_TURNS = 5
_LIMITING = 1 / 3  # The share of a step that must go to the link before other strategies are tried.


def tune(config: Config, budget: Budget) -> Findings:
    """Every process calls it, after `fnpar.init`, and all get the same. Nothing is written.

    The link and the config's own step are measured even if that takes more than the budget.
    """
    agreement.require_same(
        {key: repr(value) for key, value in config.flat().items() if key != "run.cpu_devices"}
    )
    workload = Workload(config)
    config = resolve(config, devices=jax.device_count(), epoch_size=workload.epoch_size)
    with contextlib.closing(Bench(workload, config)) as bench:
        return _measure(bench, budget)


def _measure(bench: Bench, budget: Budget) -> Findings:
    own, devices = bench.original, bench.mesh.shape[DATA_AXIS]
    cycle, line, sent, sending = own.shapes.strategy.period, None, 0, 0.0
    if devices > 1:
        say("Measuring the link.")
        traffic = traffic_of(own.config, own.task, own.shapes)
        line = link.measure(bench.mesh, traffic.bytes * cycle)
        sent = traffic.bytes * cycle // own.period
        sending = line.seconds(traffic._replace(bytes=sent), own.period)

    say("Timing the config as it is.")
    start = budget.left()
    bench.using_state(lambda: bench.state(own))
    before = budget.left()
    base = bench.step(own)
    creating, preparing = start - before, before - budget.left()
    gradients = bench.gradients() if budget.left() > preparing else None
    pace, *alone = paces([base, gradients] if gradients else [base], budget, _TURNS)
    step = pace.seconds(own.period)
    computation = alone[0].step if gradients else None

    waiting = min(sending, step)
    if line and gradients:  # Some of the sending may overlap with the computation.
        within = line.seconds(count_traffic(gradients.traced.jaxpr, {DATA_AXIS: devices}))
        waiting = min(waiting, step - alone[0].step + within)
    adviser = None
    if line and waiting >= _LIMITING * step:
        adviser = Adviser(bench, line, pace, min(computation or step, step - waiting))
    estimates = adviser.estimates() if adviser else []

    def prepare(changes: Table) -> Program:
        say(f"Trying {as_arguments(changes)}.")
        splits = any(key.endswith(".microbatches") for key in changes)
        return bench.step(bench.variant(changes), like=gradients if splits else None)

    matter = settings.why_microbatches_matter(own.task, own.shapes)
    candidates = settings.candidates(bench.config, own.shapes, microbatches=not matter)
    # Where the link is the limit, other strategies have far more to gain.
    share = budget.less(max(budget.left() / 2, len(estimates) * (creating + preparing)))
    result = Contest(base, prepare, share if estimates else budget, preparing).run(candidates)
    suggestions = None
    if adviser:
        say("Timing other strategies.")
        suggestions = adviser.timed(estimates, budget, creating + preparing)
    return Findings(step, computation, line, sent, sending, matter, result, suggestions)
