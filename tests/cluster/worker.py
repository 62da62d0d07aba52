"""A user's own training loop, in which rank `culprit` meets a fault: worker.py FAULT CULPRIT...

Each attempt of the launcher takes the next pair of arguments.
"""

import itertools
import os
import signal
import sys
import time

import fnpar
from fnpar.cluster import exits, stalls, watchdog

ATTEMPT = int(os.environ.get("FNPAR_RESTARTS", 0))
FAULT, CULPRIT = sys.argv[1 + 2 * ATTEMPT], int(sys.argv[2 + 2 * ATTEMPT])


def main():
    if "HASTY_EXITS" in os.environ:  # With no starter, nobody minds whose exit code comes first.
        exits._PRECEDENCE_SECONDS, stalls.PARTING_SECONDS = 0.0, 0.5
    fnpar.init()
    import jax
    import numpy as np
    import optax

    guilty = jax.process_index() == CULPRIT
    scale = 2.0 if guilty and FAULT == "program" else 1.0

    @fnpar.parallelize
    def train_step(state, batch):
        return state.apply_gradients(scale * (state.params - batch.mean())), {"loss": batch.mean()}

    strategy = fnpar.strategies.mean(optax.sgd(0.5))
    state = fnpar.TrainState.create(np.zeros(2, np.float32), strategy, replicas=6)
    for step in itertools.count(1) if FAULT == "endless" else range(1, 41):
        state, _ = train_step(state, np.arange(6, dtype=np.float32))
        if fnpar.should_stop(step):
            print("stopped at", step, "with", int(state.step))
            return 0
        if step == 5:
            print("ready", os.getpid())
        if step == 5 and guilty:
            if FAULT == "short":
                return 0
            if FAULT == "return":
                return 7
            misbehave(jax)
    print("result", np.asarray(state.params).round(4))
    return 0


def misbehave(jax):
    pause = float(os.environ.get("FNPAR_STALL_TIMEOUT", 0)) + 1
    if FAULT == "raise":
        raise KeyError("no such example")
    if FAULT == "mistake":
        raise fnpar.UsageError("a mistake")
    if FAULT == "freeze":
        signal.raise_signal(signal.SIGSTOP)
    if FAULT == "stick":
        time.sleep(600)
    if FAULT == "slow":
        jax.jit(lambda x: time.sleep(pause) or x).lower(0.0)
        with watchdog.excused("saving"):
            with watchdog.excused("saving"):
                pass
            time.sleep(pause)


if __name__ == "__main__":
    sys.exit(main())
