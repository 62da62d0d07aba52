"""`fnpar train`."""

import argparse
import re

import fnpar
from fnpar.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    parser.add_argument("--out", metavar="DIR", help="the run's folder (default: runs/CONFIG_NAME)")
    parser.add_argument(
        "--resize",
        action="store_true",
        help="let a resumed run change run.replicas and data.batch_size_per_replica",
    )
    parser.add_argument(
        "--new-data",
        action="store_true",
        help="let a resumed run go on with other data, from that data's first epoch",
    )
    parser.add_argument(
        "--profile",
        metavar="FIRST:LAST",
        type=_step_range,
        help="write a profiler trace of these steps, counted from 1, under DIR/profile",
    )


def run(args: argparse.Namespace) -> int:
    from fnpar.experiments.config import find_config, load_config

    config = load_config(args.config, args.overrides)
    out = arguments.out_folder(args.out, f"runs/{find_config(args.config).stem}")
    fnpar.init(cpu_devices=config.run.cpu_devices, deterministic=config.run.deterministic)

    import jax

    from fnpar.experiments import training
    from fnpar.loop import RunFolder, format_metrics

    summary = training.train(
        config, out, resize=args.resize, new_data=args.new_data, profile=args.profile
    )
    if jax.process_index() == 0:
        steps, best = summary["steps"], summary.get("best_step")
        kept = "" if best in (None, steps) else f"Step {best} was the best, and is kept. "
        print(
            f"Finished {steps} steps. Validation: {format_metrics(summary['eval'])}. {kept}"
            f"See {RunFolder(out).path / 'summary.json'}"
        )
    return 0


def _step_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+):(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not FIRST:LAST, from 1 up, such as 10:20")
    return int(match[1]), int(match[2])
