"""`fnpar tune`."""

import argparse
import time

import fnpar
from fnpar.cli import arguments
from fnpar.cli.outputs import keeping_output_clean, print_all


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    parser.add_argument(
        "--seconds",
        metavar="N",
        type=arguments.count,
        default=300,
        help="the time to take, with loading and compiling; the config's own step is timed in any "
        "case (default: 300)",
    )


def run(args: argparse.Namespace) -> int:
    began = time.monotonic()
    from fnpar.experiments.config import load_config

    config = load_config(args.config, args.overrides)
    with keeping_output_clean():
        fnpar.init(cpu_devices=config.run.cpu_devices, deterministic=config.run.deterministic)

        import jax

        from fnpar.experiments import timing

        findings = timing.tune(config, timing.Budget(began + min(args.seconds, 10**9)))
    if jax.process_index() == 0:
        print_all([findings.to_toml()])
    return 0
