"""Sets a batch that grows by trial against fixed ones, on equally many examples.

    python -m benchmarks.growth [llama] [mlp_sgd] [--neighbours]

The tasks are those of `benchmarks.safeguard`, trained by `fit` with the mean. Exchanges are counted
at every call of the step, in trials too. `--neighbours` trains the first fixed batch on the first
seed at other rates and warm-ups. Results are kept in --cache, so that nothing is trained twice.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import fnpar
from benchmarks.safeguard import ROWS, TASKS, clothes, prose, scores

REPLICAS = 4


class Setting(NamedTuple):
    batch: int
    rate: float
    warm_up: float
    up_to: int = 1


EPOCHS = {"llama": 1, "mlp_sgd": 4}
SETTINGS = {
    "llama": [
        Setting(8, 0.006, 0.3),
        Setting(8, 0.006, 0.3, up_to=16),
        Setting(16, 0.006, 0.45),
        Setting(16, 0.006, 0.3, up_to=16),  # The batch cannot grow during the warm-up.
    ],
    "mlp_sgd": [
        Setting(128, 0.06, 0.1),
        Setting(128, 0.06, 0.1, up_to=16),
        Setting(256, 0.1, 0.1),
        Setting(256, 0.1, 0.1, up_to=16),
    ],
}


class Study:
    def __init__(self, name, args):
        self.name, self.task, self.cache = name, TASKS[name], args.cache
        data, self.held_out = prose(args.dictionary) if name == "llama" else clothes()
        self.data = tuple(x[:ROWS] for x in data) if name == "llama" else data
        self.graph, _, self.rest = nnx.split(self.model(0), nnx.Param, ...)
        self.step, self.score = fnpar.parallelize(self.train_step), jax.jit(self.scores)
        self.recipe = functools.cache(self.recipe)  # So that the seeds share a compilation.

    def model(self, seed):
        return self.task.model(input_shape=self.data[0].shape[1:], rngs=nnx.Rngs(seed))

    def scores(self, params, batch):
        return scores(nnx.merge(self.graph, params, self.rest), *batch)

    def train_step(self, state, batch):
        loss, grads = jax.value_and_grad(lambda x: self.scores(x, batch)[0])(state.params)
        return state.apply_gradients(grads), {"loss": loss}

    def recipe(self, steps, rate, warm_up):
        """The rate rises and falls linearly."""
        rising = warm_up * steps

        def schedule(count):
            return rate * jnp.minimum((count + 1) / rising, (steps - count) / (steps - rising))

        return schedule, fnpar.strategies.mean(self.task.optimizer(schedule))

    def train(self, setting, seed):
        steps = EPOCHS[self.name] * len(self.data[0]) // setting.batch
        schedule, strategy = self.recipe(steps, setting.rate, setting.warm_up)
        params = nnx.state(self.model(seed), nnx.Param)
        exchanged = []

        def counted(state, batch):
            state, metrics = self.step(state, batch)
            exchanged.append(not state.accumulator or int(state.accumulator.calls) == 0)
            return state, metrics

        state = fnpar.fit(
            counted,
            fnpar.TrainState.create(params, strategy, replicas=REPLICAS, seed=seed),
            self.data,
            batch_size_per_replica=setting.batch // REPLICAS,
            steps=steps,
            batch_growth=fnpar.BatchGrowth(up_to=setting.up_to) if setting.up_to > 1 else None,
            learning_rate=schedule,
            progress=False,
        )
        loss, accuracy = map(float, self.score(state.params, self.held_out))
        last = setting.batch * (int(state.accumulator.length) if state.accumulator else 1)
        return [loss, 100 * accuracy, sum(exchanged), 100 * (len(exchanged) / steps - 1), last]

    def report(self, setting, seeds):
        rows = []
        for seed in range(seeds):
            path = self.cache / f"{'-'.join(map(str, (self.name, *setting, seed)))}.json"
            if not path.exists():
                path.write_text(json.dumps(self.train(setting, seed)))
            rows.append(json.loads(path.read_text()))
        means, spreads = np.mean(rows, 0), np.std(rows, 0, ddof=seeds > 1)
        cells = map("{:.4g} ±{:.2g}".format, means, spreads)
        print("|", " | ".join(map(str, (self.name, *setting, *cells))), "|", flush=True)


def neighbours(setting):
    rates = (setting._replace(rate=float(f"{setting.rate * 2**x:.2g}")) for x in (-0.5, 0.5))
    return [setting, *rates, *(setting._replace(warm_up=setting.warm_up * x) for x in (0.5, 2))]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("tasks", nargs="*", default=list(SETTINGS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--neighbours", action="store_true")
    parser.add_argument("--dictionary", default="/usr/share/dictd/gcide.dict.dz")
    parser.add_argument("--cache", type=Path, default="build/growth")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    heads = "Task", "Batch", "Rate", "Warm-up", "Up to", "Loss", "Accuracy", "Exchanges"
    print("|", " | ".join([*heads, "Trials, %", "Last batch"]), "|\n" + "|---" * 10 + "|")
    for name in args.tasks:
        study, settings = Study(name, args), SETTINGS[name]
        for setting in neighbours(settings[0]) if args.neighbours else settings:
            study.report(setting, 1 if args.neighbours else args.seeds)


if __name__ == "__main__":
    main()
