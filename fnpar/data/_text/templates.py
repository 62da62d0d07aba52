"""Chat templates, which come from strangers and so run in Jinja's sandbox."""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from fnpar._errors import UsageError

_MAX_CHARACTERS = 1 << 26
# Some templates print the date. A run must read the same text on the day that it resumes.
_TODAY = datetime.datetime(2025, 1, 1)
_FAILURES = (
    jinja2.TemplateError,
    ArithmeticError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


class Template:
    """Renders messages as `transformers` does."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": lambda x: _TODAY.strftime(x)}
        try:
            self._template = sandbox.from_string(source, {**special_tokens, **names})
        except _FAILURES as error:
            raise UsageError(
                f"The chat template is not valid Jinja ({error}); correct it."
            ) from None

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        pieces, length = [], 0
        try:
            for piece in self._template.generate(messages=messages, documents=None, **variables):
                pieces.append(piece)
                if (length := length + len(piece)) > _MAX_CHARACTERS:
                    _refuse(f"its text is longer than {_MAX_CHARACTERS:,} characters")
        except _FAILURES as error:
            raise UsageError(f"the chat template fails: {str(error)[:300].rstrip('.')}.") from None
        return "".join(pieces)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(x) if isinstance(x, Sequence) else abs(x) for x in (left, right)]
        if sizes[0] * sizes[1] > (_MAX_CHARACTERS if operator == "*" else 1000):
            _refuse(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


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
