"""The rows that a config's [tables] puts in the place of the data's ids."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from fnpar import data, models, sparse
from fnpar._errors import UsageError
from fnpar._trees import PyTree
from fnpar.data import IDS
from fnpar.experiments.building.optimization import build_schedule
from fnpar.experiments.config import Schedule, Tables, factories
from fnpar.experiments.wording import show, unknown

_SHARED = "shared"


class Embeddings:
    """One for each id of the inputs: sparse tables, or else parameters around the model.

    Attributes:
        embedded: The shapes of a small batch as the model gets it, with rows for its ids.
        looked_up: The same, with rows for those ids alone that are in sparse tables.
    """

    def __init__(self, section: Tables | None, inputs: PyTree) -> None:
        """`inputs` are the shapes of a small batch."""
        self._ids = inputs.get(IDS, {}) if isinstance(inputs, dict) else {}
        _check(section, self._ids)
        self._section = section or Tables(rows=1, width=1)
        rows, width = self._section.rows, self._section.width
        self._rows = rows if isinstance(rows, dict) else dict.fromkeys(self._ids, rows)
        self.embedded = _with_rows(
            inputs,
            {k: jax.ShapeDtypeStruct((x.shape[0], width), "float32") for k, x in self._ids.items()},
        )
        self.looked_up = inputs if self._section.dense else self.embedded

    @property
    def supplied(self) -> dict[str, Any]:
        """For the model's factory."""
        shapes = jax.tree.map(lambda x: x.shape[1:], self.embedded)
        return {"input_shape": shapes} | (
            {"embedding_width": self._section.width} if self._ids else {}
        )

    def around(self, model: nnx.Module, rngs: nnx.Rngs) -> nnx.Module:
        if not self._section.dense:
            return model
        options = self._section.model_dump(include={"width", "init", "combine"})
        return models.with_embeddings(model, rows=self._rows, rngs=rngs, **options)

    def tables(self, schedule: Schedule) -> dict[str, sparse.Table]:
        section, path = self._section, "tables.optimizer"
        if section.dense or not self._ids:
            return {}
        functions = factories.exported(sparse).items()
        choices = {k: x for k, x in functions if "learning_rate" in factories.parameters(x)}
        factory = factories.find(path, section.optimizer.name, choices)
        rate = build_schedule(section.optimizer.learning_rate, schedule)
        common = section.model_dump(include={"width", "init"})
        common["optimizer"] = factories.call(path, section.optimizer, factory, learning_rate=rate)
        of_keys = section.model_dump(include={"admit_after", "half_life"}, exclude_none=True)
        try:
            return {
                name: sparse.Table(capacity=rows, **common, **of_keys)
                if section.shared or data.are_keys(self._ids[name])
                else sparse.Table(rows=rows, **common)
                for name, rows in self._by_table(self._rows).items()
            }
        except UsageError as error:
            raise UsageError(f"[tables] {error}") from None

    def ids(self, inputs: PyTree) -> dict[str, PyTree]:
        """What each sparse table is asked for."""
        if self._section.dense or not self._ids:
            return {}
        ids = data.table_ids(inputs, combine=self._section.combine)
        if self._section.shared:
            return {_SHARED: {name: _salted(name, x) for name, x in ids.items()}}
        return ids

    def counts(self, examples: int) -> dict[str, int]:
        """How many ids each sparse table is asked for by so many examples, with the padding."""
        ids = {} if self._section.dense else self._ids
        return self._by_table(
            {k: examples * x.size // len(x) // (1 + data.are_keys(x)) for k, x in ids.items()}
        )

    def lookup(self, tables: Mapping[str, Any], inputs: PyTree) -> PyTree:
        return self.filled(inputs, {k: tables[k].lookup(x) for k, x in self.ids(inputs).items()})

    def filled(self, inputs: PyTree, rows: Mapping[str, Any] | None) -> PyTree:
        """The model's inputs, given what each table has answered."""
        return _with_rows(inputs, rows[_SHARED] if rows and self._section.shared else rows)

    def limited(self, limits: Any) -> Any:
        """The limits of the inputs, with those that the tables set for row numbers."""
        own = {k: [None if data.are_keys(x) else self._rows[k]] for k, x in self._ids.items()}
        return _with_rows(limits, own)

    def _by_table(self, numbers: dict[str, int]) -> dict[str, int]:
        return {_SHARED: sum(numbers.values())} if self._section.shared else numbers


def _salted(name: str, bags: sparse.Bags) -> sparse.Bags:
    """Keys for the shared table. Checkpoints and exports rely on this salt."""
    high, low = np.frombuffer(
        hashlib.blake2b(name.encode(), digest_size=8).digest(), ">u4"
    ).tolist()
    keys = sparse.Keys(bags.ids.high ^ np.uint32(high), bags.ids.low ^ np.uint32(low))
    return dataclasses.replace(bags, ids=keys)


def _with_rows(inputs: PyTree, rows: Mapping[str, Any] | None) -> PyTree:
    return inputs | {IDS: rows} if rows else inputs


def _check(section: Tables | None, ids: Any) -> None:
    if not isinstance(ids, dict) or not all(map(data.are_ids, ids.values())):
        raise UsageError(
            'The inputs\' "ids" must be a dict by the names of tables, of arrays such as '
            "fnpar.data.table_ids takes."
        )
    if section is None:
        if ids:
            raise UsageError(
                f"The data has the ids {show(list(ids))}, so the config needs a [tables] section "
                "with their rows and width."
            )
        return
    if not ids:
        raise UsageError("The config has [tables], but the data has no ids; set data.ids.")
    if isinstance(section.rows, dict):
        for name in sorted(section.rows.keys() - ids.keys()):
            raise unknown(f"tables.rows names {show(name)}, which is no id of the data", name, ids)
        if lacking := sorted(ids.keys() - section.rows.keys()):
            raise UsageError(f"tables.rows lacks {show(lacking)}; give every id its rows.")
    if section.shared and (section.dense or not all(map(data.are_keys, ids.values()))):
        raise UsageError(
            'tables.shared is true, which needs keys; set data.ids_as = "keys", and leave '
            "tables.dense out."
        )
    of_keys = section.model_dump(include={"admit_after", "half_life"}, exclude_none=True)
    if of_keys and not any(map(data.are_keys, ids.values())):
        raise UsageError(
            f"tables.{min(of_keys)} is for keys, but the data's ids are row numbers, which all "
            'have a row; remove it, or set data.ids_as = "keys".'
        )
    if section.dense and any(map(data.are_keys, ids.values())):
        raise UsageError(
            "tables.dense is true, which needs row numbers, but the data's ids are keys; set "
            'data.ids_as = "rows".'
        )
