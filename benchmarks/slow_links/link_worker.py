"""One rank of `python -m benchmarks.slow_links link`. Rank 0 prints the table."""

import sys
import time

import jax
import numpy as np

import fnpar
from benchmarks.slow_links import network, on_link, print_header, print_row
from benchmarks.slow_links.methods import Method
from fnpar.cluster import agreement
from fnpar.step.cost import exchange_cost

RATES = (100, 1000, None)
WINDOWS, SECONDS_A_WINDOW, FEWEST_STEPS = 3, 1.5, 6
# Of Ethernet, IPv4, and TCP with its time stamps.
HEADER_BYTES = 14 + 20 + 32


class Meter:
    def __init__(self, name: str) -> None:
        past_the_ramp = ["strategy.sparsity=0.999"] if name == "dgc" else []
        self.method = Method(name, [*on_link(name), *past_the_ramp])
        self.period = self.method.strategy.period
        self.state, self.step = self.method.create(), 0
        self._fit(2 * self.period)  # Compiles everything.

    def per_step(self) -> np.ndarray:
        """Seconds, bytes and packets: a long `fit` less a short one, so that their ends cancel."""
        few = max(self.period, 2)
        short = self._fit(few)
        steps = max(agreement.broadcast(int(SECONDS_A_WINDOW / short[0])) * few, FEWEST_STEPS)
        steps = -(-steps // few) * few
        return (self._fit(few + steps) - short) / steps

    def _fit(self, steps: int) -> np.ndarray:
        self.step += steps
        before = self._read()
        self.state = jax.block_until_ready(self.method.train(self.state, self.step))
        return self._read() - before

    def _read(self) -> np.ndarray:
        agreement.gather(None)  # Once both ranks are here, nothing is left in the link's queue.
        return np.array([time.perf_counter(), *network.sent()])


def main(names: list[str]) -> None:
    fnpar.init(cpu_devices=1)
    first = jax.process_index() == 0
    if first:
        times = ("ms at 100 Mbit/s", "ms at 1 Gbit/s", "ms unlimited")
        print_header("Config", "bytes_per_step", "Counted", "Less headers", *times)
    for name in names:
        meter, results = Meter(name), []
        for rate in RATES:
            network.limit(rate)
            results.append(np.median([meter.per_step() for _ in range(WINDOWS)], axis=0))
        _, size, packets = max(agreement.gather(results[-1].tolist()), key=lambda x: x[1])
        sizes = exchange_cost(meter.state).bytes, size, size - HEADER_BYTES * packets
        if first:
            milliseconds = (f"{1000 * result[0]:.1f}" for result in results)
            print_row(name, *(f"{x:,.0f}" for x in sizes), *milliseconds)


if __name__ == "__main__":
    main(sys.argv[1:])
