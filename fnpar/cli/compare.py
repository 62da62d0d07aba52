"""`fnpar compare`."""

import argparse
import shlex
from collections.abc import Callable

import fnpar
from fnpar.cli import arguments

_AXES: dict[str, tuple[str, Callable[[str], object], str]] = {
    "strategies": ("NAME,...", str, "the config's, and mean"),
    "replicas": ("N,...", arguments.count, "1, and the config's"),
    "learning_rates": ("RATE,...", float, "the config's"),
    "seeds": ("SEED,...", int, "the config's"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    for key, (metavar, item, default) in _AXES.items():
        parser.add_argument(
            f"--{key.replace('_', '-')}",
            metavar=metavar,
            type=_list_of(item),
            help=f"default: as under [compare], or else {default}",
        )
    parser.add_argument(
        "--out", metavar="DIR", help="the folder for all runs (default: runs/CONFIG_NAME-compare)"
    )


def run(args: argparse.Namespace) -> int:
    from fnpar.experiments.config import find_config, parse_config, read_tables

    path = find_config(args.config)
    tables = read_tables(path, args.overrides)
    if isinstance(section := tables.setdefault("compare", {}), dict):
        _apply_flags(section, {key: getattr(args, key) for key in _AXES if getattr(args, key)})
    config = parse_config(tables)
    out = arguments.out_folder(args.out, f"runs/{path.stem}-compare")
    fnpar.init(cpu_devices=config.run.cpu_devices, deterministic=config.run.deterministic)

    import jax

    from fnpar.experiments import comparing

    runs = comparing.compare(config, out)
    if jax.process_index() == 0:
        print(comparing.table(runs, recommender=config.tables is not None))
        print(f"For the curves: fnpar report {shlex.quote(out)}")
    return 0


def _list_of(item: Callable[[str], object]) -> Callable[[str], list[object]]:
    def parse(text: str) -> list[object]:
        try:
            return [item(part.strip()) for part in text.split(",")]
        except ValueError:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a list of numbers with commas between, such as 1,2"
            ) from None

    return parse


def _apply_flags(section: dict, flags: dict[str, list]) -> None:
    """A flag outranks the config, and `--strategies` may pick from its entries by their labels."""
    listed = section.get("strategies")
    entries = [x for x in listed if isinstance(x, dict)] if isinstance(listed, list) else []
    by_label = {str(entry.get("label", entry.get("name"))): entry for entry in entries}
    for key, values in flags.items():
        section[key] = [by_label.get(x, x) for x in values] if key == "strategies" else values
        for entry in entries:
            entry.pop(key, None)
