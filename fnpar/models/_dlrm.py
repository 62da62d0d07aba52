"""The recommender of Naumov et al., 2019 (arXiv:1906.00091)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fnpar._checks import positive_int
from fnpar._errors import UsageError
from fnpar.models._dense import normal
from fnpar.models._mlp import MLP
from fnpar.models._sizes import require_widths


class DLRM(nnx.Module):
    """Without values, a learned vector stands in for them, so that an id can count on its own."""

    def __init__(
        self, names: Sequence[str], bottom: Sequence[int], top: Sequence[int], *, rngs: nnx.Rngs
    ) -> None:
        self.names, self.width = tuple(names), bottom[-1]
        self.bottom = MLP(bottom, rngs=rngs) if bottom[0] else None
        self.constant = (
            None if bottom[0] else nnx.Param(normal(rngs, [self.width], self.width**-0.5))
        )
        self.top = MLP([self.width + math.comb(len(names) + 1, 2), *top], rngs=rngs)

    def __call__(self, inputs: Mapping[str, Any]) -> jax.Array:
        rows = [inputs["ids"][name] for name in self.names]
        for name, x in zip(self.names, rows, strict=True):
            if not jnp.issubdtype(x.dtype, jnp.floating) or x.shape[1:] != (self.width,):
                raise UsageError(
                    f"The input {name!r} is {x.dtype}{list(x.shape)}, but dlrm takes a row of "
                    f"{self.width} floats for each example; look the ids up in a table first."
                )
        if self.constant is None:
            first = self.bottom(inputs["values"])  # type: ignore[misc]
        else:
            first = jnp.broadcast_to(self.constant[...], rows[0].shape)
        vectors = jnp.stack([first, *rows], 1)
        products = jnp.einsum("bik,bjk->bij", vectors, vectors)
        pairs = products[:, *np.tril_indices(len(rows) + 1, -1)]
        return self.top(jnp.concatenate([first, pairs], 1))


def dlrm(
    *,
    input_shape: Mapping[str, Any],
    classes: int,
    rngs: nnx.Rngs,
    embedding_width: int = 16,
    bottom: Sequence[int] = (64,),
    top: Sequence[int] = (64, 32),
) -> nnx.Module:
    """The recommender of Naumov et al., 2019, without its embeddings.

    It takes `{"values": array, "ids": {name: rows}}`, where the rows are what a
    `fnpar.sparse.Table` or a dense embedding has looked up. One network turns the values, if there
    are any, into a further row. Another gets that row, and the dot product of each pair of rows.

    Args:
        input_shape: A `Dataset`'s, of which the values' shape and the names of the ids count.
        classes: The number of outputs.
        rngs: The source of the initial weights.
        embedding_width: The length of a row. In a config it is `tables.width`.
        bottom: The widths of the first network's hidden layers.
        top: Those of the second's.
    """
    if not isinstance(input_shape, Mapping) or not input_shape.get("ids"):
        raise UsageError("dlrm needs data with ids; name a table's id columns in its ids.")
    if others := input_shape.keys() - {"values", "ids"}:
        raise UsageError(f'dlrm takes the inputs "values" and "ids", and not {sorted(others)}.')
    require_widths("bottom", bottom)
    require_widths("top", top)
    values = math.prod(input_shape.get("values", [0]))
    widths = [values, *bottom, positive_int("embedding_width", embedding_width)]
    return DLRM(sorted(input_shape["ids"]), widths, [*top, classes], rngs=rngs)
