"""`fnpar generate`."""

import argparse
import sys

from fnpar.cli import arguments
from fnpar.cli.outputs import print_all


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run's folder, an export, or the folder or name of a Hugging Face model",
    )
    parser.add_argument("--prompt", metavar="TEXT", required=True, help="the text to continue")
    parser.add_argument(
        "--chat",
        action="store_true",
        help="answer the prompt as a user's message, through the tokenizer's chat template",
    )
    parser.add_argument(
        "--max-tokens",
        metavar="N",
        type=arguments.count,
        help="the most tokens to add (default: 256, or as many as fit the model's context)",
    )
    parser.add_argument(
        "--temperature",
        metavar="T",
        type=float,
        default=0.0,
        help="above 0, tokens are drawn at random (default: 0, which takes the likeliest)",
    )
    parser.add_argument(
        "--top-p",
        metavar="P",
        type=float,
        default=1.0,
        help="draw among the likeliest tokens that have this probability together (default: 1)",
    )
    parser.add_argument(
        "--seed", metavar="N", type=int, default=0, help="decides the draws (default: 0)"
    )
    parser.add_argument(
        "--step", metavar="N", type=arguments.count, help="a run's checkpoint, as for fnpar export"
    )
    arguments.add_tokenizer(parser)


def run(args: argparse.Namespace) -> int:
    from fnpar.experiments.language import LanguageModel

    if args.top_p < 1 and not args.temperature:
        print("Warning: --top-p does nothing without a --temperature.", file=sys.stderr)
    model = LanguageModel.open(args.model, args.step, args.tokenizer)
    sampling = {"temperature": args.temperature, "top_p": args.top_p, "seed": args.seed}
    print_all(model.continued(args.prompt, chat=args.chat, limit=args.max_tokens, **sampling))
    print_all(["\n"])
    return 0
