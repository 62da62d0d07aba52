"""`fnpar export`."""

import argparse

from fnpar._errors import UsageError
from fnpar.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder, or an export to renew")
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="the export's folder (default: RUN/export, or RUN/transformers)",
    )
    parser.add_argument(
        "--format",
        choices=("jax", "transformers"),
        default="jax",
        help="a program for JAX (default), or a language model for the library transformers",
    )
    parser.add_argument(
        "--step",
        metavar="N",
        type=arguments.count,
        help="the checkpoint (default: the best under run.keep_best, and otherwise the newest)",
    )
    arguments.add_tokenizer(parser)


def run(args: argparse.Namespace) -> int:
    import jax

    from fnpar.experiments.exports import export_folder
    from fnpar.experiments.language import export_for_transformers

    # The accelerators may be the run's own, and a TPU takes one process at a time.
    jax.config.update("jax_platforms", "cpu")
    if args.format == "transformers":
        print(export_for_transformers(args.run, args.out, args.step, args.tokenizer))
    elif args.tokenizer:
        raise UsageError("--tokenizer is for --format transformers; add that, or leave it out.")
    else:
        print(export_folder(args.run, args.out, args.step))
    return 0
