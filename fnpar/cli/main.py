"""The list of commands, and what becomes of their errors."""

from __future__ import annotations

import argparse
import importlib
import re
import sys
from collections.abc import Sequence

import fnpar
from fnpar._errors import UsageError
from fnpar.cluster import notes
from fnpar.experiments import printable

_LONG_WORD = re.compile(r"(\S{500})\S+")  # Such as a key that fills its file.

_COMMANDS = {
    "train": "Train a model from a config; the same command again resumes.",
    "plan": "Print a config's memory, checkpoint size and traffic, without training.",
    "tune": "Time a config on the job's devices, and print the settings that are faster.",
    "compare": "Train a config under several strategies, and print a table.",
    "report": "Write one self-contained HTML page about runs.",
    "export": "Write a run's model in a form that loads without fnpar.",
    "predict": "Write an exported model's predictions for a table, an array or a text.",
    "generate": "Continue a text, or answer a message, with a language model.",
    "launch": "Run and supervise the processes of a job.",
    "check": "Show versions, devices and the kernel in use, and verify a small Adasum.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns the exit code: 2 for a user's mistake."""
    args = _parser().parse_args(argv)
    try:
        return args.handler(args)
    except (UsageError, OSError) as error:
        text = _LONG_WORD.sub(r"\1...", printable(str(error)))
        notes.declare_failure(text)
        print(f"fnpar {args.subcommand}: error: {text}", file=sys.stderr, flush=True)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fnpar", description="Functional distributed training for JAX.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"fnpar {fnpar.__version__}")
    commands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        module = importlib.import_module(f"fnpar.cli.{name}")
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(handler=module.run)
    return parser
