"""A run's weights, from its folder alone. Nothing there is written, moved or locked."""

from __future__ import annotations

import sys
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from fnpar._errors import UsageError
from fnpar.checkpoints import Damage, Item, Manifest, Retention, Store, contents, loading
from fnpar.experiments.building import build_strategy
from fnpar.experiments.config import better
from fnpar.experiments.exports.stored import StoredModel, Weights
from fnpar.step import DATA_AXIS, TrainState


class TrainedRun(StoredModel):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._strategy = build_strategy(self.config)
        self._store = Store(self.folder / "checkpoints")

    def weights(self, step: int | None) -> Weights:
        """Those of `step`; by default the best under `run.keep_best`, or the newest sound ones."""
        if step is not None:
            return self._load(step, "as asked")
        metric = self.config.run.keep_best
        retention = Retention(None, None, metric, better(metric))
        while (best := retention.best(self._store)) is not None:
            try:
                chosen = self._load(best, f"the best by validation {metric}")
            except UsageError:
                if best in self._store.candidates():
                    raise
                continue  # A live run has just replaced it with a better one.
            self._warn_of_unranked()
            return chosen
        unranked = f" (no checkpoint has a validation {metric})" if metric else ""
        return self._load(None, f"the newest sound checkpoint{unranked}")

    def _warn_of_unranked(self) -> None:
        for step in self._store.candidates():
            try:
                Manifest.read(self._store.folder(step))
            except Damage as damage:
                if step in self._store.candidates():
                    _warn_of_damage(step, str(damage))

    def _load(self, step: int | None, reason: str) -> Weights:
        loaded = loading.load(self._store, step, self._items)
        if loaded is None:
            raise UsageError(f"{self.folder} has no checkpoint yet; export once it has saved one.")
        for other, problem in loaded.damaged.items():
            _warn_of_damage(other, problem)
        saved, state = loaded.manifest, self._template(loaded.manifest)
        if self._strategy.period > 1:
            state = contents.join(state, loaded.values).synchronized()
            params, model_state = state.params, state.model_state
        else:
            params = jax.tree.unflatten(jax.tree.structure(state.params), loaded.values["params"])
            model_state = jax.tree.unflatten(
                jax.tree.structure(state.model_state), loaded.values.get("state", ())
            )
        return Weights(params, model_state, saved.step, saved.metrics, reason)

    def _template(self, saved: Manifest) -> TrainState:
        mesh = Mesh(np.array(jax.devices()[:1]), (DATA_AXIS,))
        # The checkpoint's own count: it may be from before a --resize.
        state = self.task.abstract_state(self._strategy, mesh, saved.members[0]["replicas"])
        return loading.with_fields_as_saved(state, saved)

    def _items(self, saved: Manifest) -> dict[str, Item]:
        state = self._template(saved)
        contents.check_members(saved, state, resize=False, where=self._store.folder(saved.step))
        items = contents.split(state)
        if self._strategy.period > 1:  # The period may be half done, and finishing it takes all.
            return items
        # Every replica's optimizer may be far more than one machine holds, so it is left unread.
        rest = items.pop("state")
        wanted = [i for i, leaf in enumerate(rest.leaves) if _is_model_state(leaf)]
        saved.leaves["state"] = list(filter(_is_model_state, saved.leaves["state"]))
        if wanted or saved.leaves["state"]:
            values, leaves = [rest.values[i] for i in wanted], [rest.leaves[i] for i in wanted]
            items["state"] = Item(values, leaves, tree=None)
        return items


def _is_model_state(leaf: Any) -> bool:
    return leaf["path"][0] == "model_state"


def _warn_of_damage(step: int, problem: str) -> None:
    print(f"Warning: step {step} is damaged, and was passed over: {problem}.", file=sys.stderr)
