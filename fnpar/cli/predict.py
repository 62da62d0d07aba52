"""`fnpar predict`."""

import argparse
import sys
from pathlib import Path

from fnpar._errors import UsageError
from fnpar.cli.outputs import output_path, print_all, replacing, require_replaceable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("export", metavar="EXPORT", help="a folder that fnpar export wrote")
    parser.add_argument("file", metavar="FILE", help="the examples to predict for")
    parser.add_argument(
        "--out", metavar="FILE", help="a .csv or .npy file (default: CSV on standard output)"
    )


def run(args: argparse.Namespace) -> int:
    from fnpar.data import count, read_inputs, text_decoder
    from fnpar.exporting import Model, Predictions, are_predictions, folder_named

    source = Path(args.file).expanduser()
    out = None if args.out is None else output_path(args.out, (".csv", ".npy"))
    if out and out.exists() and source.exists() and out.samefile(source):
        raise UsageError(f"--out is {args.out}, the file of the examples; give another name.")
    model = Model(folder_named(args.export))
    inputs = read_inputs(source, model.description)
    examples = count(inputs)
    predictions = Predictions(
        model.description, model.output_shape, text_decoder(model.description)
    )
    batches = model.outputs(inputs)
    if out:
        require_replaceable(out, are_predictions)
        with replacing(out) as file:
            if out.suffix.lower() == ".npy":
                predictions.write_npy(file, batches, examples)
            else:
                file.writelines(text.encode(errors="replace") for text in predictions.csv(batches))
        print(f"Wrote {out}. Examples: {examples:,}.")
    else:
        print_all(predictions.csv(batches))
    if predictions.not_finite:
        print(
            f"Warning: for {predictions.not_finite:,} of {examples:,} examples the model's "
            "outputs are not finite, and there is no prediction.",
            file=sys.stderr,
        )
    return 0
