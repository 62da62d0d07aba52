"""The contract that every strategy keeps, as a check that you can run on your own."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from fnpar._trees import PyTree, by_marker, map_per_replica, named_leaves
from fnpar.checkpoints import Checkpointer
from fnpar.rules import Rule
from fnpar.step import TrainState, parallelize
from fnpar.strategies import Strategy

__all__ = ["check_strategy"]

_SHAPES = {"kernel": (70, 30), "bias": (30,), "scalar": ()}


def check_strategy(strategy: Strategy, *, replicas: int = 4, tolerance: float = 1e-4) -> None:
    """Trains a small tree with `strategy`, and raises AssertionError if it breaks the contract.

    1. After a sync, all replicas hold the same parameters, bit for bit.
    2. The number of devices changes a sync by rounding only.
    3. A run resumed from a checkpoint, in the middle of a period too, ends with the same bits.
    4. A non-finite gradient at a sync changes nothing: not a residual, not a factor.
    5. A replica of weight 0 neither hangs nor dilutes the rest.
    6. Dtypes and shardings stay as they are, for bfloat16 parameters too.
    7. The state can be donated.
    8. If the strategy's rule has a `residual`, outputs and residual add up to the inputs, also
       across a change of `replicas`.

    It takes a few seconds, and runs several periods, so give it a short one. Checks 1 and 2 need
    two devices: on a CPU, call `fnpar.init(cpu_devices=2)` first.

    Args:
        strategy: What to check.
        replicas: An even number, of which half must suit the strategy too.
        tolerance: What counts as rounding, relative to how far a leaf has moved.
    """
    if jax.local_device_count() < 2 or replicas % 2:
        raise ValueError(
            f"check_strategy needs 2 devices and an even number of replicas, but has "
            f"{jax.local_device_count()} and {replicas}. Call fnpar.init(cpu_devices=2) first."
        )
    contract = _Contract(strategy, replicas, tolerance)
    contract.replicas_agree()
    contract.devices_do_not_matter()
    contract.resumes()
    contract.skips()
    contract.ignores_the_idle()
    contract.keeps_its_form()
    if strategy.rule and strategy.rule.residual:
        _check_conservation(strategy.rule, replicas, tolerance)


def _step(state: TrainState, batch: PyTree) -> tuple[TrainState, PyTree]:
    """Each replica pulls the parameters towards a target of its own."""
    targets, weight = jax.tree.map(lambda x: x[0], batch)
    grads = jax.tree.map(lambda p, target: (p - target).astype(p.dtype), state.params, targets)
    loss = jnp.mean(jnp.square(grads["kernel"].astype(jnp.float32)))
    return state.apply_gradients(grads, weight=weight, value=loss), {}


def _random(seed: int, *leading: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    return {k: rng.normal(size=(*leading, *s)).astype(np.float32) for k, s in _SHAPES.items()}


class _Contract:
    def __init__(self, strategy: Strategy, replicas: int, tolerance: float) -> None:
        self.strategy, self.replicas, self.tolerance = strategy, replicas, tolerance
        self.step = parallelize(_step)
        self.start = _random(0)
        # Several syncs, so that warm-ups of a few steps end, and then half a period.
        self.steps = 4 * strategy.period + strategy.period // 2

    def create(
        self, devices: int = 2, replicas: int | None = None, dtype: Any = None
    ) -> TrainState:
        mesh = Mesh(np.array(jax.local_devices()[:devices]), ("data",))
        params = jax.tree.map(lambda x: x.astype(dtype or x.dtype), self.start)
        return TrainState.create(
            params, self.strategy, mesh=mesh, replicas=replicas or self.replicas
        )

    def batch(self, step: int) -> PyTree:
        return _random(1 + step, self.replicas), np.ones(self.replicas, np.float32)

    def run(self, state: TrainState, stop: int, change: Callable[..., Any] | None = None) -> Any:
        for step in range(int(state.step), stop):
            batch = self.batch(step)
            state, _ = self.step(state, jax.tree.map(change, batch) if change else batch)
        return state

    def trained(self, stop: int) -> TrainState:
        return self.run(self._fresh(), stop)

    def replicas_agree(self) -> None:
        state = self.trained(self.steps).synchronized()
        for path, leaf in named_leaves(state):
            if leaf.is_fully_replicated:
                copies = {_bits(shard.data) for shard in leaf.addressable_shards}
                _require(len(copies) == 1, f"Devices disagree on the shared state{path}.")
        for path, leaf in named_leaves(state.per_replica.get("params", {})):
            copies = set(map(_bits, np.asarray(leaf)))
            _require(len(copies) == 1, f"After a sync, replicas differ in params{path}.")
        moved = not np.array_equal(state.params["kernel"], self.start["kernel"])
        _require(moved, "The parameters never move.")

    def devices_do_not_matter(self) -> None:
        one, two = (
            self.run(self.create(1), self.strategy.period),
            self.trained(self.strategy.period),
        )
        error = self._difference(one, two)
        _require(error <= self.tolerance, f"One device and two give updates {error:.1e} apart.")

    def resumes(self) -> None:
        state = self.trained(self.steps)
        with tempfile.TemporaryDirectory() as folder, Checkpointer(folder) as checkpoints:
            checkpoints.save(state)
            checkpoints.wait()
            restored = checkpoints.restore(self._fresh())
        stop = self.steps + self.strategy.period + 1
        _require_same_bits(
            self.run(state, stop), self.run(restored, stop), "A resumed run differs in"
        )

    def skips(self) -> None:
        # Whatever the period is now, a sync is due within the longest, and is put off until a
        # step is sound. So the last of these steps is one.
        state = self.run(self.trained(self.steps), self.steps + self.strategy.period, _poison_last)
        before = jax.device_get(state)
        state = self.run(state, int(state.step) + 1, _poison_last)
        _require_same_bits(
            {"params": state.params, "strategy_state": state.strategy_state},
            {"params": before.params, "strategy_state": before.strategy_state},
            "A non-finite gradient changes",
        )
        _require(state.health.skipped == before.health.skipped + 1, "A skip is not counted.")
        _require(state.health.replica == self.replicas - 1, "The wrong replica is blamed.")
        state = self.run(state, int(state.step) + 1)
        finite = all(np.isfinite(x).all() for x in jax.tree.leaves(jax.device_get(state)))
        _require(finite and state.health.streak == 0, "A non-finite gradient leaves a trace.")

    def ignores_the_idle(self) -> None:
        """With half the replicas idle, a sync is as if they were absent or copies of the rest."""
        half, period = self.replicas // 2, self.strategy.period

        def idle(x: np.ndarray) -> np.ndarray:
            is_weight = x.ndim == 1 and (x == 1).all()
            return np.concatenate([x[:half], np.full_like(x[half:], 0 if is_weight else np.nan)])

        state = self.run(self._fresh(), period, idle)
        _require(state.health.skipped == 0, "The NaNs of a replica of weight 0 cause a skip.")
        copies = self.run(self._fresh(), period, lambda x: np.concatenate([x[:half]] * 2))
        if (error := self._difference(state, copies)) > self.tolerance:
            absent = self.run(self.create(1, half), period, lambda x: x[:half])
            error = min(error, self._difference(state, absent))
        _require(error <= self.tolerance, f"Replicas of weight 0 change the update by {error:.1e}.")

    def keeps_its_form(self) -> None:
        """`parallelize` itself refuses a state whose shapes or dtypes change."""
        first = self.create(dtype=jnp.bfloat16)
        form = [(x.dtype, x.sharding) for x in jax.tree.leaves(first)]
        state = self.run(first, self.steps)
        _require(
            [(x.dtype, x.sharding) for x in jax.tree.leaves(state)] == form, "Its form changes."
        )
        _require(first.params["kernel"].is_deleted(), "The state is not donated.")
        finite = np.isfinite(np.asarray(state.params["kernel"], np.float32)).all()
        _require(finite and state.health.skipped == 0, "bfloat16 parameters do not train.")

    @functools.cached_property
    def _template(self) -> TrainState:
        return self.create()

    def _fresh(self) -> TrainState:
        return jax.tree.map(lambda x: jax.device_put(np.array(x), x.sharding), self._template)

    def _difference(self, a: TrainState, b: TrainState) -> float:
        errors = []
        for name, start in self.start.items():
            ours, theirs = np.asarray(a.params[name]), np.asarray(b.params[name])
            # A parameter's own rounding is no part of the update.
            excess = np.abs(ours - theirs) - 4 * np.spacing(np.abs(theirs))
            errors.append(excess.max() / max(np.abs(theirs - start).max(), 1e-30))
        return float(np.max(errors))


def _poison_last(x: np.ndarray) -> np.ndarray:
    if x.ndim == 3:
        x = x.copy()
        x[-1, 3, 5] = np.nan
    return x


def _check_conservation(rule: Rule, replicas: int, tolerance: float) -> None:
    assert rule.residual
    tree = _random(0)
    state = map_per_replica(lambda x: jnp.broadcast_to(x, (replicas, *x.shape)), rule.init(tree))
    axes = by_marker(state, per_replica=0, shared=None)
    combine = functools.partial(rule.combine, axis_name="replica")
    exchange = jax.jit(jax.vmap(combine, (0, axes), (None, axes), axis_name="replica"))
    owed = jax.tree.map(lambda x: np.zeros(x.shape), tree)
    for step, count in enumerate([replicas] * 4 + [replicas // 2] * 2 + [replicas]):
        if step in (4, 6):
            state = jax.jit(rule.resize, static_argnums=1)(state, count)
        inputs = _random(1 + step, count)
        output, state = exchange(inputs, state)
        owed = jax.tree.map(lambda a, x, y: a + x.mean(0) - np.asarray(y), owed, inputs, output)
        residual = jax.jit(rule.residual)(tree, state)
        error = max(np.abs(owed[name] - residual[name]).max() for name in tree)
        _require(
            error <= tolerance,
            f"After exchange {step + 1}, on {count} replicas, outputs and residual miss the inputs "
            f"by {error:.1e}.",
        )


def _bits(x: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x).tobytes()


def _require_same_bits(a: PyTree, b: PyTree, complaint: str) -> None:
    for (path, x), y in zip(named_leaves(a), jax.tree.leaves(b), strict=True):
        _require(_bits(x) == _bits(y), f"{complaint} {path}.")


def _require(condition: Any, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)
