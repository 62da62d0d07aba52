"""Runs that differ only in their seed, what to call them, and which to draw together."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from fnpar.reporting.numbers import counted
from fnpar.reporting.plots import COLOURS, Pen
from fnpar.reporting.runs import Run

REPLICAS, RATE = "run.replicas", "optimizer.learning_rate"

# Keys that say where a run ran and what it kept, or that follow from others.
_INCIDENTAL = re.compile(
    r"schedule\.steps|devices|processes|folder"
    r"|run\.(eval_every|checkpoint_.*|keep_.*|check_drift_every|cpu_devices|max_skipped)"
    r"|run\.deterministic"
    r"|run\.(tensorboard|insight.*)"
)
_FIRST = ("comparison", "strategy", "strategy.name", REPLICAS, RATE)
_APART = ("comparison", REPLICAS)
_KEYS_IN_A_LABEL = 4
_LONGEST_LABEL = 56

Traits = Mapping[str, str]
_T = TypeVar("_T")
_K = TypeVar("_K", bound=Hashable)


@dataclasses.dataclass(eq=False)
class Setting:
    runs: list[Run]
    traits: dict[str, str]
    label: str = ""

    def apart_from(self, *keys: str) -> tuple[tuple[str, str], ...]:
        """The other traits that matter. Without a config, nothing says what runs have in common."""
        if _only_name(self.traits):
            return tuple(self.traits.items())
        traits = self.traits.items()
        return tuple((k, v) for k, v in traits if k not in keys and not _INCIDENTAL.fullmatch(k))

    @functools.cached_property
    def config(self) -> dict[str, str]:
        config = next((run.config for run in self.runs if run.config), {})
        return {key: _spelled(value) for key, value in config.items() if key != "run.seed"}


@dataclasses.dataclass(frozen=True)
class Member(Pen):
    setting: Setting


@dataclasses.dataclass(frozen=True)
class Panel:
    """Few enough settings for each to have a colour of its own."""

    title: str
    members: list[Member]

    @property
    def runs(self) -> list[Run]:
        return [run for member in self.members for run in member.setting.runs if run.steps.size]


def grouped(items: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    groups: dict[_K, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def natural(text: str) -> list[tuple[float, str]]:
    """A sort key under which 8 comes before 32, and 5e-05 before 0.001."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e[-+]\d+)?)", text)
    return [(float(part), "") if i % 2 else (0, part) for i, part in enumerate(parts)]


def find_settings(runs: Sequence[Run]) -> list[Setting]:
    settings = []
    for traits, alike in grouped(runs, lambda run: tuple(sorted(_traits(run).items()))).items():
        seeds = {_spelled(run.config.get("run.seed", run.name)) for run in alike}
        if len(seeds) == len(alike):
            settings.append(Setting(alike, dict(traits)))
        else:  # Repeats of a seed are no sample of seeds.
            settings += [Setting([run], dict(traits, folder=run.name)) for run in alike]
    everything = [setting.traits for setting in settings]
    keys = differing(everything)
    ranks = {  # Methods keep the order that the user gave them.
        key: list(dict.fromkeys(traits.get(key, "") for traits in everything))
        for key in ("comparison", "strategy", "folder")
    }

    def place(key: str, value: str) -> list[tuple[float, str]]:
        return [(ranks[key].index(value), "")] if key in ranks else natural(value)

    settings.sort(key=lambda s: [place(key, s.traits.get(key, "")) for key in keys])
    # In their final order, which decides among the keys, so that the legends agree.
    for setting, label in zip(settings, _names(settings), strict=True):
        setting.label = label or _own_name(setting)
    return settings


def differing(tables: Sequence[Traits]) -> list[str]:
    """The keys on which the tables disagree, the most telling first."""
    keys = dict.fromkeys([*_FIRST, *(key for table in tables for key in table)])
    found = [key for key in keys if len({table.get(key) for table in tables}) > 1]
    return sorted(found, key=lambda key: (key == "folder", bool(_INCIDENTAL.fullmatch(key))))


def labels(tables: Sequence[Traits]) -> list[str]:
    """For each table, the keys that tell it from the others, and a few more that differ."""
    configured = [table for table in tables if not _only_name(table)]
    keys, needed, distinct = differing(configured), list[str](), 1
    for key in keys:
        count = len({tuple(map(table.get, [*needed, key])) for table in configured})
        if count > distinct:
            needed, distinct = [*needed, key], count
    more = [key for key in keys if key not in needed and not _INCIDENTAL.fullmatch(key)]
    shown = {*needed, *more[: max(_KEYS_IN_A_LABEL - len(needed), 0)]}
    ordered = [key for key in keys if key in shown]
    return [
        _only_name(table) or ", ".join(_phrase(k, table[k]) for k in ordered if k in table)
        for table in tables
    ]


def find_panels(settings: Sequence[Setting]) -> list[Panel]:
    """The settings that have curves, divided by replica count and then by other keys."""
    drawn = [setting for setting in settings if any(run.steps.size for run in setting.runs)]
    panels, colours = [], dict[Hashable, int]()
    for titles, members in _divide(drawn, []) if drawn else ():
        names = _names(members)
        names = [name or setting.label for name, setting in zip(names, members, strict=True)]
        # A strategy at a rate keeps its colour from one replica count to the next, if it can.
        kinds = [setting.apart_from(REPLICAS) for setting in members]
        taken: dict[int, int] = {}
        for i in sorted(range(len(kinds)), key=lambda i: kinds[i] not in colours):
            wanted = colours.setdefault(kinds[i], len(colours) % len(COLOURS))
            taken[i] = next(c for c in (wanted, *range(len(COLOURS))) if c not in taken.values())
        parts = [Member(names[i], taken[i], setting) for i, setting in enumerate(members)]
        panels.append(Panel(", ".join(titles), parts))
    return panels


def _divide(settings: list[Setting], titles: list[str]) -> list[tuple[list[str], list[Setting]]]:
    room = len(COLOURS)
    if len(settings) <= room:
        return [(titles, settings)]
    keys = differing([setting.traits for setting in settings])
    for key in sorted(keys, key=lambda key: key not in _APART):
        parts = grouped(settings, lambda setting: setting.traits.get(key, ""))  # noqa: B023
        if not 1 < len(parts) <= len(settings) / 2:
            continue
        packs: list[tuple[list[str], list[Setting]]] = []
        for value in sorted(parts, key=natural) if key == REPLICAS else parts:
            # Small parts share a panel, unless their runs differ in length or in task.
            if not packs or key in _APART or len(packs[-1][1]) + len(parts[value]) > room:
                packs.append(([], []))
            packs[-1][0].append(_phrase(key, value) if value else f"no {key}")
            packs[-1][1].extend(parts[value])
        return [  # The legend of a shared panel names its parts.
            panel
            for names, pack in packs
            for panel in _divide(pack, titles if names[1:] else titles + names)
        ]
    return [
        ([*titles, f"part {start // room + 1}"], settings[start : start + room])
        for start in range(0, len(settings), room)
    ]


def _traits(run: Run) -> dict[str, str]:
    """What a run shares with the other seeds of its setting."""
    if entry := run.entry:
        traits = {"comparison": entry.comparison, "strategy": entry.strategy}
        return traits | {REPLICAS: str(entry.replicas), RATE: _spelled(entry.learning_rate)}
    if not run.config:
        return {"folder": run.name}
    counts = {name: count for name in ("devices", "processes") if (count := run.count(name))}
    return {k: _spelled(v) for k, v in (run.config | counts).items() if k != "run.seed"}


def _names(settings: Sequence[Setting]) -> list[str]:
    """By the keys that differ; but runs with little in common are better known by their folders."""
    names = labels([setting.traits for setting in settings])
    lone = all(len(setting.runs) == 1 and not setting.runs[0].entry for setting in settings)
    if lone and any(len(name) > _LONGEST_LABEL for name in names):
        return [setting.runs[0].name for setting in settings]
    return names


def _only_name(traits: Traits) -> str | None:
    return traits["folder"] if set(traits) == {"folder"} else None


def _own_name(setting: Setting) -> str:
    """For a setting that nothing distinguishes, or only what it lacks."""
    first, *others = setting.runs
    if first.entry:
        return first.entry.strategy
    return first.name + (f" and {counted(len(others), 'more seed')}" if others else "")


def _phrase(key: str, value: str) -> str:
    if key in (REPLICAS, "devices") and value.isdecimal():
        return counted(int(value), "replica" if key == REPLICAS else "device")
    if key in ("comparison", "strategy", "folder") or re.fullmatch(r"\w+\.name", key):
        return value
    short = {RATE: "rate", "data.batch_size_per_replica": "batch"}.get(key)
    return f"{short or key.split('.', 1)[-1].removesuffix('.name')} {value}"


def _spelled(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
