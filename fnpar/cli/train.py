"""`fnpar train`."""

from __future__ import annotations

import argparse

import fnpar
from fnpar._errors import UsageError
from fnpar.cli.config import parse_config
from fnpar.cli.sources import find_config, read_tables


def run(args: argparse.Namespace) -> int:
    path = find_config(args.config)
    config = parse_config(read_tables(path, args.overrides))
    if args.out == "":
        raise UsageError("--out is empty; give a folder, or leave the option out.")
    fnpar.init(cpu_devices=config.run.cpu_devices)

    from fnpar.cli import experiment  # Only now: the allocator is best tuned before JAX loads.

    experiment.train(
        config, args.out or f"runs/{path.stem}", resize=args.resize, profile=args.profile
    )
    return 0
