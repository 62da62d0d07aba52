"""Sets Adasum, at one replica's settings, against the plain method and against a tuned mean.

    python -m benchmarks.safeguard [llama] [mlp_sgd] [mlp_adam] [lenet]

`llama` needs Debian's dict-gcide, and the others its dataset-fashion-mnist. Every run of a task
sees equally many examples. Results are kept in --cache, so that nothing is trained twice.

For `llama`, the rate and the warm-up are tuned for one replica, and for the mean on each count: on
the first seed, the search moves over a grid until no neighbour is better. The other tasks take the
settings of their shipped configs.
"""

import argparse
import dataclasses
import functools
import gzip
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import fnpar
from fnpar import models, strategies

CONTEXT, LETTERS, ROWS, HELD_OUT = 32, 96, 19_200, 2_048
RATES = [round(0.003 * 2 ** (i / 2), 5) for i in range(-6, 12)]
WARM_UPS = [0.01, 0.05, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1.0]
METHODS = {
    "adasum": strategies.adasum,
    "plain": functools.partial(strategies.adasum, trust=None),
    "mean": strategies.mean,
}


@dataclasses.dataclass(frozen=True)
class Task:
    model: object
    optimizer: object
    batch: int
    epochs: int
    rate: float
    warm_up: float


def adamw(rate):
    adam = optax.adamw(rate, b2=0.95, weight_decay=0.1)
    return optax.chain(optax.clip_by_global_norm(1.0), adam)


LLAMA = functools.partial(models.llama, classes=LETTERS, layers=2, width=48, heads=2, mlp_width=128)
MLP = functools.partial(models.mlp, classes=10)
SGD = functools.partial(optax.sgd, momentum=0.9)
TASKS = {
    "llama": Task(LLAMA, adamw, 2, 1, 0.003, 0.15),
    "mlp_sgd": Task(MLP, SGD, 32, 2, 0.02, 0.17),
    "mlp_adam": Task(MLP, optax.adam, 32, 2, 0.002, 0.17),
    "lenet": Task(functools.partial(models.lenet, classes=10), SGD, 32, 1, 0.02, 0.17),
}


def prose(path):
    """Rows from 8 MB of the dictionary, without its indentation and its notes of source."""
    with gzip.open(path) as file:
        text = file.read(9_000_000)[1_000_000:].replace(b"[1913 Webster]", b"")
    letters = np.frombuffer(re.sub(rb"\s+", b" ", text), np.uint8).clip(32, 127) - 32
    rows = letters[: len(letters) - len(letters) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    rows = np.random.default_rng(0).permutation(rows)
    return [(x[:, :-1], x[:, 1:]) for x in (rows[HELD_OUT:], rows[:HELD_OUT])]


def clothes():
    data = fnpar.data.fashion_mnist()
    splits = data.train, data.validation
    return [(np.asarray(x["inputs"][:]), np.asarray(x["labels"][:])) for x in splits]


def scores(model, inputs, labels):
    logits = model(inputs)
    losses = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1])).sum(-1)
    return losses.mean(), (logits.argmax(-1) == labels).mean()


@functools.partial(jax.jit, static_argnums=(0, 1))
def train(task, method, model, batches, rate, warm_up):
    """One compilation serves all rates and warm-ups. The rate rises and falls linearly."""
    steps, replicas = batches[0].shape[:2]
    rising = warm_up * steps

    def schedule(count):
        return rate * jnp.minimum((count + 1) / rising, (steps - count) / (steps - rising))

    optimizer = fnpar.distributed_optimizer(METHODS[method](task.optimizer(schedule)), "replica")
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, batch):
        return scores(nnx.merge(graph, params, rest), *batch)[0]

    gradient = jax.grad(loss)
    if task is TASKS["lenet"]:  # A batch of convolutions' gradients is slow on a CPU.
        gradient = jax.custom_batching.sequential_vmap(gradient)

    def replica(batches):
        def step(carry, batch):
            params, state = carry
            updates, state = optimizer.update(gradient(params, batch), state, params)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (params, optimizer.init(params)), batches)[0][0]

    trained = jax.vmap(replica, 1, axis_name="replica", axis_size=replicas)(batches)
    return nnx.merge(graph, jax.tree.map(lambda x: x[0], trained), rest)


class Study:
    def __init__(self, name, args):
        self.name, self.task, self.cache = name, TASKS[name], args.cache
        self.data, self.held_out = prose(args.dictionary) if name == "llama" else clothes()

    def result(self, method, replicas, rate, warm_up, seed=0):
        """The validation loss and accuracy."""
        path = self.cache / f"{self.name}-{method}-{replicas}-{rate}-{warm_up}-{seed}.json"
        if not path.exists():
            task, random = self.task, np.random.default_rng(seed)
            epoch = ROWS if self.name == "llama" else len(self.data[0])
            epoch -= epoch % (replicas * task.batch)
            orders = [random.permutation(len(self.data[0]))[:epoch] for _ in range(task.epochs)]
            batches = [x[np.reshape(orders, (-1, replicas, task.batch))] for x in self.data]
            model = task.model(input_shape=self.data[0].shape[1:], rngs=nnx.Rngs(seed))
            model = train(task, method, model, batches, rate, warm_up)
            path.write_text(json.dumps(list(map(float, jax.jit(scores)(model, *self.held_out)))))
        return json.loads(path.read_text())

    def tuned_mean(self, replicas, start):
        def loss(point):
            value = self.result("mean", replicas, RATES[point[0]], WARM_UPS[point[1]])[0]
            return np.nan_to_num(value, nan=np.inf)

        best, last = (RATES.index(start[0]), WARM_UPS.index(start[1])), None
        while best != last:
            i, j = last = best
            near = (i, j), (i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)
            best = min((x for x in near if 0 <= x[1] < len(WARM_UPS)), key=loss)
        return RATES[best[0]], WARM_UPS[best[1]]

    def report(self, counts, seeds):
        own, rows = (self.task.rate, self.task.warm_up), []
        if self.name == "llama":
            own = self.tuned_mean(1, own)
        for replicas in counts:
            rows += [("adasum", replicas, *own), ("plain", replicas, *own)]
            if self.name == "llama":
                start = (0.006, 0.3) if replicas <= 8 else (0.012, 0.6)
                tuned = self.tuned_mean(replicas, start)
                rows += [("mean", replicas, *own), ("mean", replicas, *tuned)]
        for row in rows:
            found = np.array([self.result(*row, seed) for seed in range(seeds)]) * [1, 100]
            cells = map("{:.3f} ±{:.3f}".format, found.mean(0), found.std(0, ddof=1))
            print("|", " | ".join(map(str, (self.name, *row, *cells))), "|", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--replicas", nargs="+", type=int, default=[8, 32])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--dictionary", default="/usr/share/dictd/gcide.dict.dz")
    parser.add_argument("--cache", type=Path, default="build/safeguard")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    print("| Task | Method | Replicas | Rate | Warm-up | Loss | Accuracy |\n" + "|---" * 7 + "|")
    for name in args.tasks:
        Study(name, args).report(args.replicas, args.seeds)


if __name__ == "__main__":
    main()
