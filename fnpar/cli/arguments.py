"""Arguments that several commands take."""

import argparse

from fnpar._errors import UsageError


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help="a TOML file, or a shipped config such as digits"
    )
    parser.add_argument(
        "--set",
        dest="overrides",
        metavar="SECTION.KEY=VALUE",
        action="append",
        default=[],
        help="override a key with a TOML value or a bare string; may be repeated",
    )


def add_tokenizer(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="for a run on token numbers: a tokenizer.json, its folder, or a Hugging Face name",
    )


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def out_folder(given: str | None, default: str) -> str:
    if given == "":
        raise UsageError("--out is empty; give a folder, or leave the option out.")
    return given or default
