"""How orthogonal the inputs of an Adasum were: `|adasum(x)|^2 / sum |x_i|^2`, leaf by leaf.

The two terms are `w'Gw` and the trace of the Gram matrix G. Each replica finds its part of them
from its own input and the result, so they are the same for every schedule and kernel.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fnpar import collectives
from fnpar._trees import PyTree
from fnpar.collectives import Axes, sketch, squared_norm
from fnpar.rules._base import Rule, all_weights, ratio

_SKETCH_WIDTH = 256


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class AdasumRule(Rule):
    """A rule whose result is Adasum of the means of groups of this size."""

    group_size: int = 1


class Norms(NamedTuple):
    """The little that one replica keeps of an exchange."""

    own: jax.Array
    """Each leaf's squared norm, as is `result`."""
    result: jax.Array
    sketches: list[jax.Array]
    """With groups, a sketch of each leaf."""

    def norms(self, seed: jax.Array) -> Norms:
        return self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Exchange:
    """What one replica gave Adasum and got back. It costs nothing unless `norms` is called."""

    own: PyTree
    result: PyTree
    grouped: bool = dataclasses.field(metadata={"static": True})

    def norms(self, seed: jax.Array) -> Norms:
        own, result = jax.tree.leaves(self.own), jax.tree.leaves(self.result)
        return Norms(
            jnp.array([squared_norm(x) for x in own]),
            jnp.array([squared_norm(x) for x in result]),
            [sketch([x], _SKETCH_WIDTH, seed) for x in own if self.grouped],
        )


def probe(rule: Rule, own: PyTree, result: PyTree) -> Exchange | None:
    """For `Outcome.probe`."""
    return Exchange(own, result, rule.group_size > 1) if isinstance(rule, AdasumRule) else None


def orthogonality(rule: AdasumRule, norms: Norms, weight: jax.Array, axes: Axes) -> jax.Array:
    """For each leaf; not finite where all inputs were zero. The inputs are scaled as by `rule`."""
    groups = axes.size // rule.group_size
    share = ratio(weight, all_weights(weight, axes).reshape(groups, -1).sum(1).max())
    inputs = collectives.sum(jnp.where(share > 0, share**2 * norms.own, 0), axes.names)
    if norms.sketches:
        # No replica has its group's mean. The sketches tell how its norm compares with theirs.
        own = jnp.where(share > 0, share * jnp.concatenate(norms.sketches), 0)
        is_member = jnp.arange(groups)[:, None] == axes.index() // rule.group_size
        means, apart = collectives.sum((jnp.where(is_member, own, 0), own**2), axes.names)
        together = jnp.sum(means**2, 0)
        edges = itertools.accumulate(map(len, norms.sketches), initial=0)
        spans = itertools.starmap(slice, itertools.pairwise(edges))
        inputs *= jnp.stack([together[span].sum() / apart[span].sum() for span in spans])
    return jnp.where(jnp.isfinite(inputs), norms.result / inputs, jnp.inf)
