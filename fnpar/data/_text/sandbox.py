"""The program in which one chat template runs. It imports nothing of fnpar, and so starts quickly.

Each line that it reads or writes is JSON. The first has the template and the limits. Each later one
has variables, and is answered with {"text": ...}, or with {"error": ...} as the program ends.
"""

from __future__ import annotations

import contextlib
import datetime
import json
import resource
import signal
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

_MAX_CHARACTERS = 1 << 26
# Some templates print the date. A run must read the same text on the day that it resumes.
_TODAY = datetime.datetime(2025, 1, 1)
_FAILURES = (
    jinja2.TemplateError,
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    MemoryError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


def _serve(source: str, special_tokens: Mapping[str, str], seconds: float, memory: int) -> None:
    with contextlib.suppress(ValueError):  # The limit is lower already, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    signal.setitimer(signal.ITIMER_PROF, seconds)  # It ends the process, even within one operation.
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    names = {"raise_exception": _refuse, "strftime_now": lambda x: _TODAY.strftime(x)}
    template = sandbox.from_string(source, {**special_tokens, **names})
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        if len(text := template.render(json.loads(line))) > _MAX_CHARACTERS:
            _refuse(f"its text is longer than {_MAX_CHARACTERS:,} characters")
        print(json.dumps({"text": text}), flush=True)


def _problem(error: Exception) -> str:
    if isinstance(error, jinja2.TemplateSyntaxError):
        return f"is not valid Jinja (line {error.lineno}: {error.message}); correct it"
    if isinstance(error, MemoryError):
        return "makes a value that is too large; use another"
    return f"fails: {str(error)[:300].rstrip('.')}"


class _Generation(jinja2.ext.Extension):
    """`{% generation %}`, with which some templates mark the answers, changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape the text for HTML, and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


if __name__ == "__main__":
    try:
        _serve(*json.loads(sys.stdin.readline()))
    except _FAILURES as failure:
        print(json.dumps({"error": _problem(failure)}))
