"""What `fnpar train` finds in its folder: nothing, a run of its own, or files to leave alone."""

from __future__ import annotations

from etils import epath

from fnpar import _formats
from fnpar._errors import UsageError
from fnpar.experiments import records
from fnpar.experiments.config import Config, Table, parse_config, parse_tables
from fnpar.loop import jsonable, not_ours, require_own_logs, write_atomically

_AFTER_THE_CONFIG = ("data.json", "summary.json", "metrics.jsonl", "events.jsonl")
_OTHER_KINDS = {"forward.jax": "an export", "compare.json": "a comparison"}
_ELSEWHERE = "choose another folder with --out."


def read_earlier(folder: epath.Path) -> Table | None:
    """The keys and values of the run in `folder`, or None if no run has begun there."""
    path = folder / "config.toml"
    for name, kind in _OTHER_KINDS.items():
        if (folder / name).exists():
            raise UsageError(f"{folder} holds {kind}; {_ELSEWHERE}")
    if not path.exists():
        if _has_checkpoints(folder):
            raise UsageError(
                f"{folder} has checkpoints but no config.toml to compare with; {_ELSEWHERE}"
            )
        if found := _written(folder):
            raise UsageError(
                f"{folder} holds no run of fnpar train, which would write over its "
                f"{', '.join(found)}; {_ELSEWHERE}"
            )
        return None
    tables = parse_tables(path.read_bytes(), str(path))
    if "format" not in tables:
        raise UsageError(
            f"{path} was not written by fnpar train, which would replace it; {_ELSEWHERE}"
        )
    try:
        config = parse_config(tables)
    except UsageError as error:
        raise UsageError(f"Cannot resume from {path}. {error}") from None
    require_own_logs(folder)
    if (path := folder / "summary.json").exists():
        with records.reading(path, _formats.RUN, records.REWRITTEN) as summary:
            if "params_sha256" not in summary:
                raise not_ours(path)
    return jsonable(config.flat())


def require_room_for(config: Config, folder: epath.Path) -> None:
    """A config.toml with nothing of a run beside it is the user's copy, and must stay as it is."""
    alone = not (_has_checkpoints(folder) or _written(folder))
    if alone and read_earlier(folder) not in (None, jsonable(config.flat())):
        raise UsageError(
            f"{folder / 'config.toml'} belongs to no run there, and this one would replace it; "
            f"{_ELSEWHERE}"
        )


def write_config(config: Config, folder: epath.Path) -> None:
    """One that says the same is left, with any comments that it has been given."""
    path = folder / "config.toml"
    if not path.exists() or read_earlier(folder) != jsonable(config.flat()):
        write_atomically(path, config.to_toml().encode())


def _has_checkpoints(folder: epath.Path) -> bool:
    checkpoints = folder / "checkpoints"
    return checkpoints.is_dir() and any(x.name[0] != "." for x in checkpoints.iterdir())


def _written(folder: epath.Path) -> list[str]:
    paths = (folder / name for name in _AFTER_THE_CONFIG)
    return [path.name for path in paths if path.exists() and path.stat().length]
