"""Where a state's trees lie in a checkpoint that holds them in other containers, among others."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.checkpoints.contents import keys_of
from fnpar.checkpoints.differences import listed
from fnpar.checkpoints.warm.source import Path, Source
from fnpar.step import without_key_type

_USUAL = {
    "params": ("params", "model"),
    "model_state": ("model_state", "batch_stats", "params", "model"),
    "extras": ("extras", "params", "model"),
    "optimizer": ("opt_state", "optimizer_state", "optimizer", "opt"),
}


def find_tree(source: Source, tree: PyTree, role: str, key: str | bool) -> tuple[Path, list[Path]]:
    """The root of the subtree that has the keys of `tree`, and the path of each leaf."""
    pairs = jax.tree.leaves_with_path(tree)
    # Linen's collection "params" is now part of the tree and now the key above it.
    bare = (_bare(keys_of(path)) for path, _ in pairs)
    wanted = [_without(lambda x: x in ("params", "collections"), path) for path in bare]
    stored, ends = {_bare(path): path for path in source.leaves}, set(wanted)
    fits = collections.Counter(
        path[:i] for path in stored for i in range(len(path) + 1) if path[i:] in ends
    )
    if isinstance(key, str):
        fits = collections.Counter({root: n for root, n in fits.items() if _has(root, key)})
    best = [root for root, n in fits.items() if n == max(fits.values())]
    root = _choose(source, best, role, key)
    found = [stored.get(root + path) for path in wanted]
    return root, _checked(source, role, pairs, found)


def find_optimizer(source: Source, tree: PyTree, key: str | bool) -> list[Path]:
    """The path of each leaf of an Optax state. The two chains may differ in stateless parts."""

    def plain(path: Path) -> Path:
        return tuple(x for x in _without(str.isdecimal, _bare(path)) if x != "params")

    names = [key] if isinstance(key, str) else _USUAL["optimizer"]
    roots = {path[:i] for path in source.leaves for i in range(1, len(path))}
    named = ([x for x in roots if f"/{'/'.join(x)}".endswith(f"/{name}")] for name in names)
    root = _choose(source, next(filter(None, named), []), "optimizer", key)
    stored = collections.defaultdict(list)
    for path in source.leaves:
        if path[: len(root)] == root:
            stored[plain(path[len(root) :])].append(path)
    counts, pairs = stored.pop(("count",), []), jax.tree.leaves_with_path(tree)
    if counts:  # A schedule has a count, and a constant rate has none. They all keep one time.
        stored["count",] = counts + counts[-1:] * len(pairs)
    queues = (stored[plain(keys_of(path))] for path, _ in pairs)
    found = [queue.pop(0) if queue else None for queue in queues]
    unused = [path for end, paths in stored.items() if end != ("count",) for path in paths]
    return _checked(source, "optimizer", pairs, found, unused)


def find_step(source: Source, key: str | bool) -> Path | None:
    name = key if isinstance(key, str) else "step"
    found = [path for path in source.leaves if f"/{'/'.join(_bare(path))}".endswith(f"/{name}")]
    found = [path for path in found if source.leaves[path].shape == ()]
    if not found and (isinstance(key, str) or source.step is None):
        raise UsageError(
            f"The checkpoint {source.folder} has no number named {name!r}. Give `step` as its key, "
            f"or as the number itself. {_outline(source)}"
        )
    return min(found, key=len, default=None)


def require_used(source: Source, root: Path, used: Collection[Path | None]) -> None:
    """A model with fewer layers than the checkpoint must not load as if it were the same."""
    under = (path for path in source.leaves if path[: len(root)] == root)
    _checked(source, "params", [], [], [x for x in under if x not in used and "rngs" not in x])


def _choose(source: Source, roots: list[Path], role: str, key: str | bool) -> Path:
    if key is True and role != "optimizer":  # An optimizer's moments have the parameters' keys.
        roots = [root for root in roots if not any(_has(root, x) for x in _USUAL["optimizer"])]
        named = ([root for root in roots if name in root] for name in _USUAL[role])
        usual = next(filter(None, named), None)
        roots = _shortest(usual) if usual else roots
    else:
        roots = _shortest(roots)
    if len(roots) == 1:
        return roots[0]
    if roots:
        raise UsageError(
            f"The checkpoint {source.folder} has several trees that could be the {role}: "
            f"{', '.join(sorted(map(_name, roots)))}. Give `{role}` as the key of one."
        )
    where = f" under {key!r}" if isinstance(key, str) else ""
    raise UsageError(
        f"The checkpoint {source.folder} has nothing{where} with the keys of the state's {role}. "
        f"{_outline(source)} Give `{role}` as the key of the right tree, or as false to leave it."
    )


def _checked(
    source: Source,
    role: str,
    pairs: Sequence[tuple[Any, Any]],
    found: Sequence[Path | None],
    unused: Iterable[Path] = (),
) -> list[Path]:
    lines = []
    for (keys, like), path in zip(pairs, found, strict=True):
        like = jax.eval_shape(without_key_type, jax.ShapeDtypeStruct(like.shape, like.dtype))
        ours = f"{like.dtype}{list(like.shape)} here"
        if path is None:
            lines.append(f"{role}{jax.tree_util.keystr(keys)}: not in the checkpoint, {ours}")
        elif (leaf := source.leaves[path]).shape != like.shape or _kind(leaf) != _kind(like):
            lines.append(f"{_name(path)}: {leaf.dtype}{list(leaf.shape)} saved, {ours}")
    lines += [f"{_name(path)}: saved, none here" for path in unused]
    if not lines:
        return [path for path in found if path is not None]
    raise UsageError(
        f"The checkpoint {source.folder} does not fit the state's {role}:{listed(lines)}\n"
        f"Build the same {'optimizer' if role == 'optimizer' else 'model'} as was saved."
    )


def _kind(leaf: Any) -> Any:
    """Types of one kind are cast to each other."""
    kinds = (jnp.floating, jnp.integer)
    return next((kind for kind in kinds if jnp.issubdtype(leaf.dtype, kind)), leaf.dtype)


def _bare(path: Path) -> Path:
    """Without the box of an NNX variable or of Linen's partitioning, which either side may lack."""
    return _without(lambda key: key in ("value", "raw_value"), path[::-1])[::-1]


def _without(is_wrapper: Callable[[str], bool], path: Path) -> Path:
    return tuple(itertools.dropwhile(is_wrapper, path))


def _has(root: Path, key: str) -> bool:
    return f"/{key.strip('/')}/" in f"/{'/'.join(root)}/"


def _shortest(roots: list[Path]) -> list[Path]:
    return [root for root in roots if len(root) == min(map(len, roots))]


def _name(path: Path) -> str:
    return "/".join(path) or "(the root)"


def _outline(source: Source) -> str:
    tops = list(dict.fromkeys(_name(path[:2]) for path in source.leaves))
    return f"It holds {', '.join(tops[:12])}{' and more' * (len(tops) > 12)}."
