"""`fnpar report`."""

from __future__ import annotations

import argparse
import sys

from fnpar.cli.outputs import output_path, replacing
from fnpar.reporting import counted, folders, page


def run(args: argparse.Namespace) -> int:
    out = output_path(args.out, (".html", ".htm"))
    runs = folders.read_runs(args.runs)
    content = page.render(runs).encode()
    with replacing(out) as file:
        file.write(content)
    for found in runs:
        for note in found.notes:
            print(f"Warning: {found.name!r}: {note}", file=sys.stderr)
    print(f"Wrote {out}, about {counted(len(runs), 'run')}.")
    return 0
