"""A profiler trace of some steps, with fnpar's phases named."""

from __future__ import annotations

import gzip
import json
import os
import re
from typing import Any

import jax
from etils import epath

from fnpar._trees import PyTree
from fnpar.cluster import watchdog
from fnpar.loop.logs import not_ours, write_atomically

_MODULE = re.compile(r"HloModule ([\w.-]+)")
_INSTRUCTION = re.compile(r'^\s*(?:ROOT )?%?([\w.-]+) = .*\bop_name="([^"]*)"', re.MULTILINE)
_PHASE = re.compile(r"\bfnpar/(\w+)")


def check_profile(directory: epath.Path) -> None:
    """A trace is ours to replace if the profiler's files, from which it is made, are beside it."""
    for rank in range(jax.process_count()):
        trace = directory / f"rank{rank}.json.gz"
        if trace.exists() and not (directory / f"rank{rank}/plugins/profile").is_dir():
            raise not_ours(trace)


class ProfileWindow:
    """Records the steps `first` to `last`, counted from 1, in `directory/rank<N>.json.gz`.

    The profiler's own files, which XProf and TensorBoard read, are in `directory/rank<N>/`.
    """

    def __init__(self, first: int, last: int, directory: epath.Path) -> None:
        self._first, self._last = first, last
        # A folder for each process, since the profiler names its files after the host.
        self._folder = directory / f"rank{jax.process_index()}"
        self._program = ""
        self._recording = False

    def before(self, number: int, step: Any, state: PyTree, batch: PyTree) -> None:
        if self._recording or not self._first <= number <= self._last:
            return
        jax.block_until_ready(state)
        with watchdog.excused("starting the profiler"):
            if hasattr(step, "lower"):  # This shares its compilation with the step's own calls.
                self._program = step.lower(state, batch).compile().as_text()
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Every Python call would bury the phases.
            jax.profiler.start_trace(os.fspath(self._folder), profiler_options=options)
        self._recording = True

    def after(self, number: int, state: PyTree) -> None:
        if self._recording and number >= self._last:
            jax.block_until_ready(state)
            self.close()

    def close(self) -> None:
        if not self._recording:
            return
        self._recording = False
        with watchdog.excused("writing the profile"):
            jax.profiler.stop_trace()
            # The profiler names its folders after the time, so the last is the one just written.
            for path in sorted(self._folder.glob("plugins/profile/*/*.trace.json.gz"))[-1:]:
                trace = json.loads(gzip.decompress(path.read_bytes()))
                _name_phases(trace["traceEvents"], self._program)
                target = self._folder.with_name(f"{self._folder.name}.json.gz")
                write_atomically(target, gzip.compress(json.dumps(trace).encode()))


def _name_phases(events: list[dict[str, Any]], program: str) -> None:
    """Puts each of the step's operations under its innermost phase: `fnpar/gram: ffi_call.3`.

    On a CPU the trace has only XLA's own names; the scopes are in the compiled program's text.
    """
    if not (module := _MODULE.match(program)):
        return
    scopes = dict(_INSTRUCTION.findall(program))
    for event in events:
        details = event.get("args", {})
        if details.get("hlo_module") == module[1] and (scope := scopes.get(details.get("hlo_op"))):
            details["scope"] = scope
            if phases := _PHASE.findall(scope):
                event["name"] = f"fnpar/{phases[-1]}: {event['name']}"
