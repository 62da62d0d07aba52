"""The report, as one file that asks for nothing else."""

from __future__ import annotations

import base64
import collections
import hashlib
import re
from collections.abc import Sequence

import jinja2
import matplotlib.style

from fnpar import __version__
from fnpar.reporting import (
    canvas,
    curves,
    embeddings,
    layers,
    numbers,
    plots,
    scaling,
    settings,
    tables,
)
from fnpar.reporting.runs import Run

# What XML or UTF-8 cannot hold, and what would reverse the text around it.
_UNSHOWABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def render(runs: Sequence[Run]) -> str:
    """Returns the HTML page about `runs`, which come from `read_runs`."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        extensions=["jinja2.ext.do"],
        optimized=False,  # Each template is used once, and compiles sooner so.
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        counted=numbers.counted,
        differing=settings.differing,
        digest=_digest,
        lack=curves.lack,
        metric=numbers.metric,
        percent="{:.1%}".format,
        prefixed=lambda text, prefix: prefix + text,
        tally=lambda items: collections.Counter(items).most_common(),
        thousands="{:,}".format,
    )
    origins = list(dict.fromkeys(run.entry.comparison if run.entry else run.name for run in runs))
    title = ", ".join(origins) if len(origins) <= 3 else numbers.counted(len(runs), "run")
    found = settings.find_settings(runs)
    panels = settings.find_panels(found)
    with matplotlib.style.context(["default", plots.STYLE]):
        templates.globals.update(curves=curves, layers=layers, scaling=scaling, tables=tables)
        templates.globals.update(
            canvas=canvas.Canvas(), embeddings=embeddings, colours=plots.COLOURS
        )
        page = templates.get_template("page.html").render(
            runs=runs, settings=found, panels=panels, title=title, version=__version__
        )
    return _UNSHOWABLE.sub("\ufffd", page)


def is_report(opening: bytes) -> bool:
    """Whether a file that begins so is a page that `render` made."""
    return " \u00b7 fnpar report</title>".encode() in opening


def _digest(source: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}"
