"""What `fnpar tune` prints. It is TOML, in which all but the faster settings is a comment."""

from __future__ import annotations

import dataclasses
import shlex
import textwrap
from collections.abc import Iterator

import tomli_w

from fnpar.experiments.config import Table
from fnpar.experiments.timing import settings
from fnpar.experiments.timing.advice import Suggestion
from fnpar.experiments.timing.contest import LEAST_GAIN, Result
from fnpar.experiments.timing.link import Link
from fnpar.experiments.wording import printable


@dataclasses.dataclass(frozen=True)
class Findings:
    """Times are seconds for a step on the slowest process.

    Attributes:
        step: For the config as it is.
        computation: For its gradients alone, if there was time to measure that.
        link: None if the "data" axis has one device.
        sent: The bytes that a device sends to other replicas in a step.
        sending: For those bytes, by the link's figures.
        microbatches_matter: What the model does that rules out other counts, if anything.
        contest: The settings that leave the result as it is.
        suggestions: None unless the link is the limit.
    """

    step: float
    computation: float | None
    link: Link | None
    sent: int
    sending: float
    microbatches_matter: str | None
    contest: Result
    suggestions: list[Suggestion] | None

    def to_toml(self) -> str:
        lines = [*self._measured(), "", *self._tried(), *self._advice(), "", *self._verdict()]
        comments = "".join(
            f"# {x}".rstrip() + "\n" for x in printable("\n".join(lines)).split("\n")
        )
        winner = self.contest.winner
        return comments + (tomli_w.dumps(settings.nested(winner[0])) if winner else "")

    def _measured(self) -> Iterator[str]:
        yield f"Step       {_time(self.step)}"
        yield f"Gradients  {_time(self.computation) if self.computation else 'not timed'}"
        if link := self.link:
            megabytes = link.bandwidth / 1e6
            yield f"Link       {megabytes:,.1f} MB/s, with {_time(link.latency)} for each round"
            yield f"Sending    {_time(self.sending)} for a step's {self.sent:,} bytes"

    def _tried(self) -> Iterator[str]:
        result = self.contest
        for changes, gain in result.gains:
            change = f"{-gain.median:+z.0%} ({-gain.most:+z.0%} to {-gain.least:+z.0%})"
            yield f"With {as_arguments(changes)}, a step's time changes by {change}."
        for changes, reason in result.dropped:
            yield from _wrapped(f"{as_arguments(changes)} is left out. {reason}")
        if result.untried:
            listed = ", ".join(map(as_arguments, result.untried))
            yield from _wrapped(f"Untried, for lack of time: {listed}. Raise --seconds.")
        if self.microbatches_matter:
            yield f"Microbatches would change the result: the model {self.microbatches_matter}."

    def _advice(self) -> Iterator[str]:
        if self.suggestions is None:
            return
        yield ""
        if not self.suggestions:
            yield "The link is the limit, but no strategy that this config can use was much faster."
            return
        yield from _wrapped(
            "The link is the limit. These, in place of [strategy], would be faster. They change "
            "what the model learns, so they need a new run, and fnpar compare shows what they cost."
        )
        for found in self.suggestions:
            speed = f"{_time(found.seconds)} a step, {self.step / found.seconds:.1f} times as fast"
            yield ""
            yield f"Forecast: {speed}." if found.is_timed else f"Untried, and at best: {speed}."
            tables = tomli_w.dumps(settings.nested(found.changes))
            yield from (f"  {line}" for line in tables.splitlines() if line)

    def _verdict(self) -> Iterator[str]:
        if not self.contest.winner:
            yield f"No setting was found to save {LEAST_GAIN:.0%} and more than the noise."
            return
        changes, gain = self.contest.winner
        flags = " ".join(f"--set {shlex.quote(as_arguments({k: x}))}" for k, x in changes.items())
        yield f"This saves {gain.median:.0%} of a step's time, and changes only its rounding."
        yield f"Add it to the config's sections, or pass {flags}"


def as_arguments(changes: Table) -> str:
    return " and ".join(f"{key}={value}" for key, value in changes.items())


def _time(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, 88, break_long_words=False, break_on_hyphens=False)
