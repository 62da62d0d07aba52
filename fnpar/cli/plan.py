"""`fnpar plan`."""

import argparse

from fnpar.cli import arguments
from fnpar.cli.outputs import print_all


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    parser.add_argument(
        "--devices",
        metavar="N",
        type=arguments.count,
        required=True,
        help="the devices to plan for",
    )
    parser.add_argument(
        "--gpu",
        metavar="KIND",
        help="compile the step for such GPUs, such as h100, and say whether it fits their memory",
    )


def run(args: argparse.Namespace) -> int:
    import jax

    from fnpar.experiments import planning
    from fnpar.experiments.config import load_config

    if args.gpu:  # Or JAX's plugin would look for a driver, and give up.
        jax.config.update("jax_platforms", "cpu")
    rows, remarks = planning.plan(load_config(args.config, args.overrides), args.devices, args.gpu)
    lines = [*(f"{label:<26}{value}" for label, value in rows.items()), "", *remarks]
    print_all(f"{line}\n" for line in lines)
    return 0
