"""Embeddings that are ordinary parameters: the dense counterpart of sparse tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from fnpar._checks import check_choice, positive_int
from fnpar._errors import UsageError


class WithEmbeddings(nnx.Module):
    def __init__(self, model: Any, tables: Mapping[str, jax.Array], combine: str) -> None:
        self.model, self.names, self.combine = model, tuple(sorted(tables)), combine
        self.embeddings = nnx.List([nnx.Param(tables[name]) for name in self.names])

    def __call__(self, inputs: Mapping[str, Any]) -> jax.Array:
        pairs = zip(self.names, self.embeddings, strict=True)
        rows = {name: self._pooled(name, x[...], inputs["ids"][name]) for name, x in pairs}
        return self.model({**inputs, "ids": rows})

    def _pooled(self, name: str, table: jax.Array, ids: jax.Array) -> jax.Array:
        if not jnp.issubdtype(ids.dtype, jnp.signedinteger):
            raise UsageError(
                f"The ids of {name!r} are {ids.dtype}, but a dense embedding takes row numbers as "
                'signed integers; read them with ids_as = "rows".'
            )
        ids = ids if ids.ndim > 1 else ids[:, None]
        filled = (ids != -1)[..., None]
        rows = jnp.asarray(table).at[ids].get(mode="fill", wrap_negative_indices=False)
        total = jnp.where(filled, rows, 0).sum(1)
        return total if self.combine == "sum" else total / jnp.maximum(filled.sum(1), 1)


def with_embeddings(
    model: nnx.Module,
    *,
    rows: Mapping[str, int],
    width: int,
    rngs: nnx.Rngs,
    init: float = 0.01,
    combine: Literal["mean", "sum"] = "mean",
) -> nnx.Module:
    """`model`, with parameters in which the row numbers under `inputs["ids"]` are looked up first.

    Unlike sparse tables, these are whole on every device, and every step exchanges and updates all
    their rows. The id -1 is padding, and any other that is out of range reads NaN.

    Args:
        model: One that takes rows in the place of ids, such as `dlrm`.
        rows: The number of rows for each name of an id.
        width: The length of a row.
        rngs: The source of the initial rows.
        init: They are uniform between this and its negative.
        combine: How the rows of a bag become one.
    """
    check_choice("combine", combine, "mean", "sum")
    shapes = {
        k: (positive_int("rows", rows[k]), positive_int("width", width)) for k in sorted(rows)
    }
    tables = {
        k: jax.random.uniform(rngs.params(), x, "float32", -init, init) for k, x in shapes.items()
    }
    return WithEmbeddings(model, tables, combine)
