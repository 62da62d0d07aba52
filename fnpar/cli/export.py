"""`fnpar export`."""

import argparse

from fnpar.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("--out", metavar="DIR", help="the export's folder (default: RUN/export)")
    parser.add_argument(
        "--step",
        metavar="N",
        type=arguments.count,
        help="the checkpoint (default: the best under run.keep_best, and otherwise the newest)",
    )


def run(args: argparse.Namespace) -> int:
    import jax

    from fnpar.experiments.exports import export_folder

    # The accelerators may be the run's own, and a TPU takes one process at a time.
    jax.config.update("jax_platforms", "cpu")
    print(export_folder(args.run, args.out, args.step))
    return 0
