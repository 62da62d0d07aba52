"""Chat templates, which come from strangers.

Jinja's sandbox keeps a template from Python's objects, but not from looping for ever or filling the
memory. So each also runs in a process of its own, `sandbox.py`, whose time and memory are limited.
"""

from __future__ import annotations

import contextlib
import json
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fnpar._errors import UsageError

_SECONDS, _BYTES = 10, 1 << 31


class Template:
    """Renders messages as `transformers` does."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._setup = [source, special_tokens, _SECONDS, _BYTES]
        self._idle: list[_Process] = []

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        requests: list[Any] = [{"messages": messages, "documents": None, **variables}]
        try:
            process = self._idle.pop()
        except IndexError:
            process, requests = _Process(), [self._setup, *requests]
        text = process.ask(requests)
        self._idle.append(process)  # Not after a failure or an interruption.
        return text


class _Process:
    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("sandbox.py"))]
        # In a group of its own, it gets none of the signals that ask a run to stop.
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
        )
        self._close = weakref.finalize(self, _close, self._child)

    def ask(self, requests: list[Any]) -> str:
        child = self._child
        assert child.stdin
        assert child.stdout
        with contextlib.suppress(BrokenPipeError):  # Its answer, or its status, says why.
            child.stdin.writelines(f"{json.dumps(request)}\n".encode() for request in requests)
            child.stdin.flush()
        line = child.stdout.readline()
        if line.endswith(b"\n"):
            if "text" in (answer := json.loads(line)):
                return answer["text"]
            problem = answer["error"]
        elif child.wait() == -signal.SIGPROF:
            problem = f"takes more than {_SECONDS} seconds, the limit; use another"
        else:
            problem = f"ended its process with status {child.returncode}; use another"
        self._close()
        raise UsageError(f"the chat template {problem}.")


def _close(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), child:
        child.kill()
