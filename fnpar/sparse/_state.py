"""A table with its values, as a state holds it."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec

from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.collectives import DATA_AXIS, STEP_AXES, is_bound
from fnpar.sparse import _operations as operations
from fnpar.sparse import _strays as strays
from fnpar.sparse._addresses import NOWHERE, Address
from fnpar.sparse._features import Features
from fnpar.sparse._ids import Keys
from fnpar.sparse._reading import read
from fnpar.sparse._storage import Counts, Stored, all_axes, spread
from fnpar.sparse._table import Table, geometry, values_name
from fnpar.sparse._writing import Moment

# While a replica's gradients add up to less than this, no row's can overflow when it is squared.
_MOST_GRADIENT = 1e18


class Change(NamedTuple):
    """What one replica asks of a table."""

    address: Address
    grads: jax.Array
    gains: jax.Array | None
    """What each key adds to its score."""
    stray: jax.Array
    is_sound: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TableState:
    """An entry of `state.tables`. Read it with `lookup`, and train it with `apply_gradients`.

    Attributes:
        table: The `Table` that it was created from.
        updates: How many updates it has had. Its schedule and its scores go by this.
        counts: For a keyed table, the `hits`, `misses`, `admissions` and `evictions` of the
            latest update. Hits and misses count an id as often as it occurs.
    """

    stored: Stored
    updates: jax.Array
    counts: Counts | None
    seed: jax.Array
    stray: Any
    """The note of a row number out of range; None in a keyed table."""
    name: str = dataclasses.field(metadata={"static": True})
    table: Table = dataclasses.field(metadata={"static": True})

    def lookup(self, ids: PyTree) -> PyTree:
        """The rows of these ids, of shape `ids.shape + (width,)`. It changes nothing.

        It works in a step, in the function that `evaluate` runs, and outside both, where every
        process must call it with the same ids.

        Args:
            ids: An integer array, `keys` or `bags`. A dict or tuple of those is looked up in one
                exchange, and gives rows in the same structure.

        Raises:
            OutOfRange: For a row number that the table lacks. In a step on accelerators, it may
                come from one of the next eight calls. Under your own `jax.jit`, that row is NaN.
        """
        features = Features.of(ids, geometry(self.table))
        if is_bound(STEP_AXES[0]):
            self._require_own_part()

            def fetch(features: Features, stored: Stored) -> jax.Array:
                return operations.lookup(self.name, self.table, stored, *features.addresses())

            return features.rows(fetch, self.stored)
        rows, note = _lookup_outside(features, self.stored.for_reading())
        if not isinstance(note, jax.core.Tracer):
            require_in_range(self, note)
        return rows

    @property
    def weights(self) -> dict[str, jax.Array]:
        """The arrays that `Table.lookup` needs, without the optimizer's. Rows are out of order."""
        others = {
            name: x for name, x in vars(self.stored.for_reading()).items() if jax.tree.leaves(x)
        }
        return {values_name(self.table): others.pop("values"), **others}

    def to_numpy(self) -> tuple[np.ndarray, np.ndarray]:
        """All ids that have a row, as ascending int64, and those rows. Every process calls it."""

        def whole(x: jax.Array) -> np.ndarray:
            return np.asarray(multihost_utils.process_allgather(x, tiled=True))

        shape, stored = geometry(self.table), self.stored
        if shape.is_keyed:
            ids = Keys(whole(stored.high), whole(stored.low)).to_numpy().ravel()
            used = np.flatnonzero(whole(stored.scores))
        else:
            ids = shape.rows_at(np.arange(len(stored.values)))
            used = np.flatnonzero(ids < shape.size)
        used = used[np.argsort(ids[used])]
        return ids[used], whole(stored.values)[used]

    def _require_own_part(self) -> None:
        shape, mesh = geometry(self.table), jax.sharding.get_abstract_mesh()
        devices = lax.axis_size(STEP_AXES[0])
        within = mesh.size // mesh.shape[DATA_AXIS]
        length = shape.share(devices * within) * within * shape.slots
        if not isinstance(self.stored.values, jax.core.Tracer) or len(self.stored.values) != length:
            raise UsageError(
                f"The table {self.name!r} is not one of the state that this function was given. "
                "Write state.tables[name], with the state that is its first argument."
            )


def is_table(node: Any) -> bool:
    return isinstance(node, TableState)


def require_in_range(state: TableState, notes: Any) -> None:
    strays.require_none(notes, state.name, state.table.size)


def stray_among(ids: PyTree, table: Table) -> jax.Array:
    """The note of a row number that the table lacks."""
    return Features.of(ids, geometry(table)).addresses()[1]


def change(state: TableState, given: Any) -> Change:
    """In a step, from `(ids, gradients)` or `(ids, gradients, importance)`."""
    shape = geometry(state.table)
    if not (isinstance(given, tuple | list) and len(given) in (2, 2 + shape.is_keyed)):
        raise UsageError(
            f"tables[{state.name!r}] must be (ids, gradients): the ids that were looked up, and "
            "the gradient with respect to their rows. A keyed table also takes their importance."
        )
    features = Features.of(given[0], shape)
    address, stray = features.addresses()
    grads = features.gradients(given[1], state.table.width)
    is_sound = (jnp.abs(grads).sum() < _MOST_GRADIENT) & (stray[0] == 0)
    is_sound &= jnp.isfinite(state.table.optimizer.rate(state.updates))
    gains = None
    if shape.is_keyed:
        gains = features.importances(given[2] if len(given) > 2 else jnp.ones(()))
        is_sound &= (gains >= 0).all() & (gains.sum() < _MOST_GRADIENT)
    return Change(address, grads, gains, stray, is_sound)


def stepped(state: TableState, own: Change, share: jax.Array, is_due: jax.Array) -> TableState:
    """After an update in which this replica has that `share`. With none, its ids go nowhere."""
    address = tuple(jnp.where(share > 0, x, NOWHERE) for x in own.address)
    terms = own.grads * share
    if own.gains is not None:
        terms = jnp.column_stack([terms, jnp.ones_like(own.gains), own.gains])
    moment = Moment(state.table.optimizer.rate(state.updates), state.updates + 1, state.seed)
    stored, counts = operations.update(
        state.name, state.table, state.stored, moment, address, terms, own.stray
    )
    return dataclasses.replace(
        state, stored=stored, updates=state.updates + is_due, counts=state.counts and counts
    )


@jax.jit
def _lookup_outside(features: Features, stored: Stored) -> tuple[PyTree, jax.Array]:
    """Each device reads what it has of all the ids, and the rest as zeros."""
    mesh, shape = jax.typeof(stored.values).sharding.mesh, features.geometry

    def fetch(features: Features, stored: Stored) -> jax.Array:
        address = features.addresses()[0]
        if mesh.size <= 1 or len(stored.values) % (mesh.size * shape.slots):
            return read(shape, stored, 0, address)
        here = jax.typeof(stored.values).sharding.mesh
        specs: Any = {"in_specs": (spread(mesh), PartitionSpec()), "out_specs": PartitionSpec()}
        return jax.shard_map(on_device, mesh=here, **specs, check_vma=False)(stored, address)

    def on_device(stored: Stored, address: Address) -> jax.Array:
        axes = all_axes(mesh)
        return lax.psum(read(shape, stored, lax.axis_index(axes), address), axes)

    def note(features: Features) -> jax.Array:
        return features.addresses()[1]

    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            note = jax.sharding.auto_axes(note, out_sharding=PartitionSpec())
        return features.rows(fetch, stored), note(features)
