"""Reading arrays from any Orbax checkpoint, each process its own shards."""

from __future__ import annotations

import asyncio
import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from fnpar._errors import UsageError
from fnpar.checkpoints.arrays.errors import os_errors, to_the_end, unlogged
from fnpar.checkpoints.arrays.parking import Parked
from fnpar.checkpoints.arrays.pieces import Pieces
from fnpar.checkpoints.contents import keys_of

# Orbax holds what it reads up to three times on the way to the devices, so it gets little at once.
_ELEMENTS_AT_ONCE = 1 << 23
# Smaller arrays, such as the step and the seed, are never kept waiting on the host.
_LEAST_TO_PARK = 16
_DROPPED = "dropped"


class Stored(NamedTuple):
    """An array in a checkpoint."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


def is_checkpoint(folder: epath.Path) -> bool:
    return (folder / "_METADATA").exists()


def outline(folder: epath.Path) -> dict[tuple[str, ...], Stored]:
    """The checkpoint's arrays and numbers, by their paths."""
    with unlogged(), os_errors():
        tree = _handler({}, False).metadata(folder).tree
    return {
        keys_of(path): Stored(leaf.name, tuple(leaf.shape or ()), np.dtype(leaf.dtype))
        for path, leaf in jax.tree.leaves_with_path(tree)
        if getattr(leaf, "dtype", None) is not None
    }


def read(
    folder: epath.Path, names: Sequence[str], templates: Sequence[Any], park: bool = False
) -> list[Any]:
    """The named arrays, for `placed` to finish. With `park`, they take no device memory until then.

    They then wait on the host. A CPU has no other memory than the host's, so there this only proves
    that they can be read, and `placed` reads them again.
    """
    import orbax.checkpoint as ocp

    def arguments(template: Any) -> Any:
        like, sharding = _as_stored(template), _sharding(template)
        if sharding is None:
            return ocp.RestoreArgs(np.ndarray, like.dtype)
        # The shapes have been compared, but a sharded optimizer's arrays are read with padding.
        return ocp.ArrayRestoreArgs(
            jax.Array, like.dtype, sharding=sharding, global_shape=like.shape, strict=False
        )

    wanted = {name: arguments(x) for name, x in zip(names, templates, strict=True) if x.size}
    values = {}
    if wanted:
        with unlogged(), os_errors():
            handler = _handler({n: x.size for n, x in zip(names, templates, strict=True)}, park)
            stored = handler.metadata(folder).tree
            item = jax.tree.map(lambda x: 0 if x.name in wanted else ocp.PLACEHOLDER, stored)
            how = jax.tree.map(lambda x: wanted.get(x.name, ocp.RestoreArgs()), stored)
            tree = handler.restore(folder, args=ocp.args.PyTreeRestore(item, restore_args=how))
        pairs = zip(jax.tree.leaves(stored), jax.tree.leaves(tree), strict=True)
        values = {leaf.name: value for leaf, value in pairs}
    found = [values[n] if x.size else _empty(x) for n, x in zip(names, templates, strict=True)]
    again = functools.cache(lambda: read(folder, names, templates))
    return [_Later(again, i) if x is _DROPPED else x for i, x in enumerate(found)]


def placed(value: Any, template: Any) -> Any:
    """What `read` gave, where the template is and with the parts of its type that storage drops."""
    if isinstance(template, np.ndarray | np.generic):
        return value
    if isinstance(value, Pieces):
        return value.read(template)
    if isinstance(value, Parked | _Later):
        value = value.to_devices()
    if _is_key(template):
        value = jax.random.wrap_key_data(value, dtype=template.dtype)
    elif template.weak_type:
        value = jax.jit(_weaken, out_shardings=_sharding(template))(value)
    if _sharding(template) is None:
        return jnp.asarray(value)
    return (
        value if value.sharding == template.sharding else jax.device_put(value, template.sharding)
    )


@dataclasses.dataclass(frozen=True)
class _Later:
    read_all: Callable[[], list[Any]]
    position: int

    def to_devices(self) -> jax.Array:
        return self.read_all()[self.position]


def _handler(sizes: Mapping[str, int], park: bool) -> Any:
    import orbax.checkpoint as ocp
    from orbax.checkpoint import type_handlers as orbax

    def settled(value: Any) -> Any:
        value = jax.block_until_ready(value)
        if park and isinstance(value, jax.Array) and value.size >= _LEAST_TO_PARK:
            return Parked.of(value) if _has_own_memory(value) else _DROPPED
        return value

    def in_batches(kind: Any) -> Any:
        class InBatches(kind):
            async def metadata(self, infos: Any) -> Any:
                async with turn:
                    return await to_the_end(super().metadata(infos))

            async def deserialize(self, infos: Any, args: Any = None) -> Any:
                batches = collections.defaultdict(list)
                values: list[Any] = []
                for i, total in enumerate(itertools.accumulate(sizes[x.name] for x in infos)):
                    batches[total // _ELEMENTS_AT_ONCE].append(i)
                async with turn:
                    for batch in batches.values():
                        some = [infos[i] for i in batch], [args[i] for i in batch]
                        values += map(settled, await to_the_end(super().deserialize(*some)))
                return values

        return InBatches()

    turn = asyncio.Lock()  # Or the two handlers would wait for each other's tasks.
    registry = orbax.create_type_handler_registry(
        (jax.Array, in_batches(orbax.ArrayHandler)),
        (np.ndarray, in_batches(orbax.NumpyHandler)),
        (float, orbax.ScalarHandler()),
        (str, orbax.StringHandler()),
        (type(ocp.PLACEHOLDER), orbax.get_type_handler(type(ocp.PLACEHOLDER))),
    )
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)


def _has_own_memory(value: jax.Array) -> bool:
    return any(device.platform != "cpu" for device in value.devices())


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _sharding(template: Any) -> jax.sharding.Sharding | None:
    """Where the template is, unless it is free to go to whichever device needs it."""
    if isinstance(template, jax.Array) and not template.committed:
        return None
    sharding = getattr(template, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        raise UsageError(
            "Cannot restore onto an AbstractMesh, which has no devices. Build the template on a "
            "jax.sharding.Mesh."
        )
    return sharding


def _as_stored(template: Any) -> jax.ShapeDtypeStruct:
    stored = jax.ShapeDtypeStruct(template.shape, template.dtype)
    return jax.eval_shape(jax.random.key_data, stored) if _is_key(template) else stored


def _empty(template: Any) -> Any:
    stored = _as_stored(template)
    value, sharding = np.zeros(stored.shape, stored.dtype), _sharding(template)
    if sharding is None:
        return value
    return jax.make_array_from_callback(value.shape, sharding, value.__getitem__, value.dtype)


def _weaken(value: jax.Array) -> jax.Array:
    """JAX has no cast to a weak type, but an update keeps the weak type of the array it updates."""
    return jnp.full(value.shape, np.zeros((), value.dtype).item()).at[...].set(value)
