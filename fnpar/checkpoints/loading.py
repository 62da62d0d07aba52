"""Finding the newest sound step, and reading it into a template."""

from __future__ import annotations

import dataclasses
import errno
from collections.abc import Callable, Sequence
from typing import Any

import jax

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.checkpoints import arrays, checksums, contents, differences, sharing, upgrading
from fnpar.checkpoints.contents import Item
from fnpar.checkpoints.manifest import Damage, Manifest
from fnpar.checkpoints.store import Store
from fnpar.cluster import on_first_process, together
from fnpar.step import is_state

Items = Callable[[Manifest], dict[str, Item]]


class SharedDamage(UsageError):
    """No step could be read, but a template with the values of the frozen arrays may help."""


@dataclasses.dataclass(frozen=True)
class Loaded:
    manifest: Manifest
    damaged: dict[int, str]  # The newer steps that were passed over, and why.
    mended: str | None  # This step's own damage, if the template's arrays made up for it.
    template: PyTree
    read: PyTree  # Like `template`, with what `arrays.read` gave in place of some or all leaves.
    wanted: PyTree = None  # The shapes to migrate to, if the template has those of format 1.

    def values(self) -> PyTree:
        """Puts the arrays on their devices. All processes call it together, and once."""
        placed = jax.tree.map(
            lambda value, like: like if value is like else arrays.placed(value, like),
            self.read,
            self.template,
        )
        return placed if self.wanted is None else upgrading.upgraded(placed, self.wanted)


def load_state(
    store: Store,
    step: int | None,
    template: Callable[[Manifest], PyTree],
    *,
    only: Sequence[str] = (),
    park: bool = False,
) -> Loaded | None:
    """Reads `step`, or the newest sound step. None means that nothing was ever saved here.

    `template` gives the states to fill, or raises if the step does not suit it. With `only`, just
    the parameters and those fields of a lone state are filled. With `park`, the values wait on the
    host. All processes call this together, and get the same step or the same error.
    """

    def wanted(saved: Manifest) -> PyTree:
        return _with_fields_as_saved(template(saved), saved)

    def is_old(saved: Manifest) -> bool:
        return saved.format == 1 and not only

    def as_saved(saved: Manifest) -> PyTree:
        return upgrading.as_stored(wanted(saved), saved) if is_old(saved) else wanted(saved)

    if not (found := _load(store, step, lambda x: contents.split(as_saved(x), only), park)):
        return None
    attempt, damaged = found
    like = as_saved(attempt.manifest)
    read = contents.join(like, attempt.values, only)
    shapes = wanted(attempt.manifest) if is_old(attempt.manifest) else None
    return Loaded(attempt.manifest, damaged, attempt.mended, like, read, shapes)


def load_params(store: Store, step: int | None, params: PyTree) -> Loaded | None:
    """As `load_state`, for the parameters alone."""
    item = contents.params_item(params)
    if not (found := _load(store, step, lambda saved: {"params": item}, False)):
        return None
    attempt, damaged = found
    read = jax.tree.unflatten(jax.tree.structure(params), attempt.values["params"])
    return Loaded(attempt.manifest, damaged, attempt.mended, params, read)


def _load(
    store: Store, step: int | None, items: Items, park: bool
) -> tuple[_Attempt, dict[int, str]] | None:
    damaged: dict[int, str] = {}
    while (chosen := _choose(store, step, damaged)) is not None:
        attempt = _Attempt(store, chosen, items, park)
        problem = attempt.load()
        if problem and attempt.mend(problem):
            problem = attempt.load()
        if problem is None:
            return attempt, damaged
        if problem:
            damaged[chosen] = problem
    return None


def _choose(store: Store, step: int | None, damaged: dict[int, str]) -> int | None:
    try:
        return on_first_process(lambda: _next(store, step, damaged))
    except UsageError as error:
        if not any(map(arrays.names_a_part, damaged.values())):
            raise
        raise SharedDamage(
            f"{error} The damage is in frozen arrays, for which those of the run's first state "
            "would stand in if you restored into that."
        ) from None


def with_replicas(state: PyTree, counts: dict[str, int], resize: Callable[[Any, int], Any]) -> Any:
    """Applies `resize` to each `TrainState` whose count of replicas is not the one in `counts`."""

    def change(path: tuple[Any, ...], member: Any) -> Any:
        replicas = counts[jax.tree_util.keystr(path)]
        return member if member.replicas == replicas else resize(member, replicas)

    return jax.tree.map_with_path(change, state, is_leaf=is_state)


def _with_fields_as_saved(state: PyTree, saved: Manifest) -> PyTree:
    """A template whose states have just those of their optional fields that were saved."""
    names = [leaf["name"] for leaf in saved.leaves["state"]]

    def change(path: tuple[Any, ...], member: Any) -> Any:
        root = f"state{jax.tree_util.keystr(path)}"
        return member.as_stored(lambda field: any(x.startswith(f"{root}.{field}.") for x in names))

    return jax.tree.map_with_path(change, state, is_leaf=is_state)


class _Attempt:
    def __init__(self, store: Store, step: int, template: Items, park: bool) -> None:
        self._store, self._step, self._template, self._park = store, step, template, park
        self._folder = store.folder(step)
        self._names: dict[str, list[str]] = {}
        self._stand_ins: dict[str, list[str]] = {}
        self.mended: str | None = None

    def load(self) -> str | None:
        """Fills `values` with a list for each item, or tells the problem as `_run` does."""
        for phase in (self._survey, self._verify, self._read):
            if (problem := self._run(phase, alike=phase == self._survey)) is not None:
                return problem
        return None

    def mend(self, problem: str) -> bool:
        """Whether the template has arrays that are in shared parts, which `load` then leaves."""
        if self._names and arrays.names_a_part(problem):
            self._stand_ins = sharing.stand_ins(self.manifest.parts, self._given())
            self.mended = problem
        return bool(self._stand_ins)

    def _given(self) -> dict[str, Any]:
        return {
            f"{item}/{name}": value
            for item, names in self._names.items()
            for name, value in zip(names, self.items[item].values, strict=True)
        }

    def _survey(self) -> None:
        """Checks the manifest, the fit of the template, and that all the files are there."""
        saved = Manifest.read(self._folder)
        sound = {part: x for part, x in saved.parts.items() if part not in self._stand_ins}
        self.manifest = dataclasses.replace(saved, parts=sound)
        self.items = self._template(self.manifest)
        self._names = differences.match(self.manifest, self.items, where=self._folder)
        within = "" if self._names.get("state") else "params/"
        left = tuple(f"{part}/" for part in self._stand_ins)
        self._files = {
            name: file
            for name, file in saved.files.items()
            if name.startswith(within) and not name.startswith(left)
        }
        checksums.check_listing(self._folder, self._files, left)

    def _verify(self) -> None:
        checksums.check_contents(self._folder, self._files)

    def _read(self) -> None:
        values, left = self._given(), {key for keys in self._stand_ins.values() for key in keys}
        self.values = {}
        for item, names in self._names.items():
            keys = {name: f"{item}/{name}" for name in names if f"{item}/{name}" not in left}
            templates = [values[key] for key in keys.values()]
            if item == contents.TABLES:  # Their checksums must do as proof that they can be read.
                files = arrays.find_pieces(self._folder, self._files)
                pairs = zip(keys, templates, strict=True)
                found = [files[x] if self._park else files[x].read(like) for x, like in pairs]
            else:
                found = arrays.read(self._folder / item, list(keys), templates, self._park)
            values.update(zip(keys.values(), found, strict=True))
            self.values[item] = [values[f"{item}/{name}"] for name in names]

    def _run(self, phase: Callable[[], None], *, alike: bool = False) -> str | None:
        """None if `phase` went well everywhere, "" if the step is gone, or else its damage.

        `alike` says that all processes look at the same things, so that all would see damage.
        """

        def problem() -> dict[str, Any]:
            try:
                phase()
            except Damage as damage:
                return {"damage": str(damage)}
            except OSError as error:
                return {"errno": error.errno or errno.EIO, "reason": error.strerror or str(error)}
            return {}

        return together(problem, lambda problems: self._judge(problems, alike))

    def _judge(self, problems: list[dict[str, Any]], alike: bool) -> str | None:
        if not any(problems):
            return None
        if self._step not in self._store.candidates():
            return ""  # A live run has just deleted it, and has a newer one.
        for rank, problem in enumerate(problems):
            if "damage" in problem and alike and not all(problems):
                raise OSError(
                    errno.ENOENT,
                    f"Rank {rank} does not see {self._folder} as rank {problems.index({})} does: "
                    f"{problem['damage']}. Nothing was changed; all hosts must share the folder.",
                )
            if "damage" in problem:  # Which explains any errors that other processes met.
                return problem["damage"]
        problem = next(filter(None, problems))
        raise OSError(
            problem["errno"],
            f"Could not read {self._folder}: {problem['reason']}. That is no "
            "sign of damage, so nothing was changed; try again.",
        )


def _next(store: Store, step: int | None, damaged: dict[int, str]) -> int | None:
    """The step to try next."""
    candidates = [candidate for candidate in store.candidates() if candidate not in damaged]
    if step is None and candidates:
        store.require_no_foreign(since=candidates[-1])
        return candidates[-1]
    if step in candidates:
        store.require_no_foreign(since=step)
        return step
    if step is not None:
        problem = f"is damaged: {damaged[step]}" if damaged else "does not exist"
        others = ", ".join(str(other) for other in store.steps() if other != step)
        raise UsageError(
            f"The checkpoint {store.folder(step)} {problem}. "
            + (f"Choose one of the steps {others}." if others else "The folder has no other step.")
        )
    lines = [f"step {number}: {problem}" for number, problem in damaged.items()]
    lines += [f"{name}: set aside earlier" for name in store.damaged()]
    if not lines:
        return None
    raise UsageError(
        f"No checkpoint in {store.directory} is sound:{differences.listed(lines)}\n"
        "Put back a copy of one, or, to start afresh, use another folder."
    )
