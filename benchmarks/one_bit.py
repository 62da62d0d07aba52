"""Times the 1-bit quantizer's two kernels, and decoding, on one CPU device.

    python benchmarks/one_bit.py

Each figure is the median of 50 calls. The residual is donated, as in a training step.
"""

import functools
import statistics
import timeit

import jax
import numpy as np

from fnpar.kernels import one_bit

SHAPES = [(784, 1024), (9, 89_200), (160_000, 5), (800_000, 1)]


def milliseconds(call):
    call()
    return 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=50))


def time_quantize(x, kernel):
    quantize = jax.jit(functools.partial(one_bit.quantize, kernel=kernel), donate_argnums=1)
    residual = jax.numpy.zeros_like(x)

    def call():
        nonlocal residual
        _, residual = jax.block_until_ready(quantize(x, residual))

    return milliseconds(call)


def time_decode(x):
    message, _ = one_bit.quantize(x, x, kernel="native")
    decode = jax.jit(functools.partial(one_bit.decode, rows=len(x)))
    return milliseconds(lambda: decode(message).block_until_ready())


def main():
    jax.config.update("jax_platforms", "cpu")
    print(f"JAX {jax.__version__}, milliseconds\n{'':14}{'native':>9}{'portable':>9}{'decode':>9}")
    for shape in SHAPES:
        x = jax.device_put(np.random.default_rng(0).standard_normal(shape, np.float32))
        times = time_quantize(x, "native"), time_quantize(x, "xla"), time_decode(x)
        print(f"{list(shape)!s:14}" + "".join(f"{time:9.2f}" for time in times))


if __name__ == "__main__":
    main()
