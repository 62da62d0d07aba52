"""The trees that are timed, and the float64 references that results are checked against.

Horovod's environment imports this too, and may have Python 3.9.
"""

import math

import numpy as np


def resnet50():
    shapes = [(7, 7, 3, 64), (64,), (64,)]
    channels = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            kernels = [(1, 1, channels, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            if block == 0:
                kernels.append((1, 1, channels, 4 * width))
            for kernel in kernels:
                shapes += [kernel, kernel[-1:], kernel[-1:]]
            channels = 4 * width
    return [*shapes, (2048, 1000), (1000,)]


def bert_base():
    def dense(inputs, outputs):
        return [(inputs, outputs), (outputs,)]

    norm = [(768,), (768,)]
    layer = 4 * dense(768, 768) + norm + dense(768, 3072) + dense(3072, 768) + norm
    return [(30522, 768), (512, 768), (2, 768), *norm, *12 * layer, *dense(768, 768)]


def shrunk(shapes, factor):
    return [(-(-math.prod(shape) // factor),) for shape in shapes]


SHAPES = {
    **{f"{size}mib": [(size << 18,)] for size in (1, 16, 100)},
    "resnet50": resnet50(),
    "bert": bert_base(),
    "resnet50/8": shrunk(resnet50(), 8),
    # For growth: a tenth of ResNet-50's values, and from there ten times the leaves.
    "resnet50/10": shrunk(resnet50(), 10),
    "10*resnet50/10": 10 * shrunk(resnet50(), 10),
}


def leaf(index, shape, replica):
    """One replica's leaf: part of it common to all, so that Adasum is neither sum nor mean."""
    common, own = (
        np.random.default_rng([index, stream]).random(shape, np.float32) - np.float32(0.5)
        for stream in (0, replica + 1)
    )
    return common + own


def adasum(rows):
    level = [np.asarray(row, np.float64) for row in rows]
    while len(level) > 1:
        pairs = [level[i : i + 2] for i in range(0, len(level), 2)]
        level = [
            (1 - np.vdot(a, b) / (2 * np.vdot(a, a))) * a
            + (1 - np.vdot(a, b) / (2 * np.vdot(b, b))) * b
            for a, b in pairs
        ]
    return level[0]


REFERENCES = {
    "adasum": adasum,
    "sum": lambda rows: sum(np.asarray(row, np.float64) for row in rows),
    "mean": lambda rows: sum(np.asarray(row, np.float64) for row in rows) / len(rows),
}


def worst_errors(results, shapes, replicas, dtype):
    """For `{name: (operation, leaves)}`, each one's largest error relative to its leaf's scale."""
    errors = dict.fromkeys(results, 0.0)
    for index, shape in enumerate(shapes):
        rows = [leaf(index, shape, replica).astype(dtype) for replica in range(replicas)]
        expected = {op: REFERENCES[op](rows) for op in {op for op, _ in results.values()}}
        for name, (operation, leaves) in results.items():
            ours, wanted = np.asarray(leaves[index], np.float64), expected[operation]
            error = np.abs(ours - wanted).max() / np.abs(wanted).max()
            errors[name] = float(np.maximum(errors[name], error))
    return errors
