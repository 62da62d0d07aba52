"""`fnpar report`."""

import argparse
import os
import sys

from fnpar.cli.outputs import output_path, replacing, require_replaceable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="a run's folder, or that of a comparison"
    )
    parser.add_argument(
        "--out", metavar="FILE", default="report.html", help="the page (default: report.html)"
    )


def run(args: argparse.Namespace) -> int:
    # A notebook passes on its own back end, and Matplotlib's import fails where that is missing.
    os.environ.pop("MPLBACKEND", None)
    from fnpar.reporting import counted, is_report, read_runs, render

    out = output_path(args.out, (".html", ".htm"))
    runs = read_runs(args.runs)
    require_replaceable(out, is_report)
    content = render(runs).encode()
    with replacing(out) as file:
        file.write(content)
    for found in runs:
        for note in found.notes:
            print(f"Warning: {found.name!r}: {note}", file=sys.stderr)
    print(f"Wrote {out}, which shows {counted(len(runs), 'run')}.")
    return 0
