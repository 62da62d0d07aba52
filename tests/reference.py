"""Independent references: Adasum in float64 NumPy, and Horovod's recorded outputs."""

from pathlib import Path

import numpy as np

HOROVOD = Path(__file__).parent / "recordings" / "horovod"

_CANCELLING = {"antiparallel_scaled", "random_1", "grouped_1"}
NOT_FINITE = {"one_nan", "one_inf"}
SUBNORMAL = {"tiny_1e-40", "float16_subnormal"}
BEYOND_HOROVOD = {"float64_below_guard_1e-85", "float64_overflow_1e160"}


def pair(a, b):
    dot, aa, bb = np.vdot(a, b), np.vdot(a, a), np.vdot(b, b)
    return (1 - dot / (2 * aa) if aa else 1) * a + (1 - dot / (2 * bb) if bb else 1) * b


def adasum(rows):
    """The tree of pairs over the leading axis, vector by vector."""
    level = list(np.asarray(rows).astype(np.float64))
    while len(level) > 1:
        odd = level[-1:] if len(level) % 2 else []
        level = [pair(a, b) for a, b in zip(level[::2], level[1::2], strict=False)] + odd
    return np.asarray(level[0])


def weighted_adasum(rows, weights, group_size=1):
    """The same for unequal weights. A group is its weighted mean, and weighs its total."""
    rows, weights = np.asarray(rows).astype(np.float64), np.asarray(weights, np.float64)

    def group(start):
        members = [i for i in range(start, start + group_size) if weights[i]]
        total = weights[members].sum()
        return sum((weights[i] / total * rows[i] for i in members), np.zeros(rows.shape[1:])), total

    def join(left, right):
        (a, u), (b, v) = left, right
        if not (larger := max(u, v)):
            return left
        r, s = u / larger, v / larger
        overlap = sum(np.vdot(a, b) / 2 * x / np.vdot(x, x) for x in (a, b) if x.any())
        return r * a + s * b - min(r, s) * overlap, larger

    level = [group(start) for start in range(0, len(rows), group_size)]
    while len(level) > 1:
        odd = level[-1:] if len(level) % 2 else []
        level = [join(a, b) for a, b in zip(level[::2], level[1::2], strict=False)] + odd
    return np.asarray(level[0][0])


def safeguarded(start, moves, weights, trust=0.04):
    """Where a layer ends under Adasum with its safeguard. `moves` are by sync, then by replica."""
    norm, active = np.linalg.norm, np.asarray(weights) > 0
    layer, recent = np.asarray(start, np.float64), np.zeros(np.shape(start))
    for rows in np.asarray(moves, np.float64):
        step = combined = weighted_adasum(rows, weights)
        squares = [norm(row) ** 2 for row in rows[active]]
        single = np.sqrt(np.average(squares, weights=np.asarray(weights)[active]))
        if norm(combined) > single and np.vdot(combined, recent) > 0:
            cosine = np.vdot(combined, recent) / norm(combined) / norm(recent)
            step = combined + 4 * cosine * (1 - single / norm(combined)) * (combined - recent)
            along = np.vdot(step, combined) / norm(combined)
            if along < single:
                step = combined + (step - combined) * (norm(combined) - single) / (
                    norm(combined) - along
                )
        limit = max(trust * norm(layer), single)
        layer = layer + (step if norm(step) <= limit else step * limit / norm(step))
        recent = (recent + combined) / 2
    return layer


def relative_error(ours, expected, inputs=None):
    """`max|ours - expected| / max|expected|`, or over `max|inputs|` if `expected` is all zero."""
    ours, expected = (np.asarray(x).astype(np.float64) for x in (ours, expected))
    assert ours.shape == expected.shape
    scale = np.abs(expected).max(initial=0)
    if not scale and inputs is not None:
        scale = np.abs(np.asarray(inputs).astype(np.float64)).max(initial=0)
    return np.abs(ours - expected).max(initial=0) / (scale or 1)


def horovod_cases(world):
    """`{case: (inputs with a row a rank, Horovod's output)}`."""
    with np.load(HOROVOD / f"allreduce_w{world}.npz") as file:
        names = [key.removesuffix("/in") for key in file.files if key.endswith("/in")]
        return {name: (file[f"{name}/in"], file[f"{name}/out"]) for name in names}


def assert_matches_horovod(case, ours, inputs, expected, kernel):
    finite = np.isfinite(np.asarray(ours).astype(np.float64)).all()
    if case in NOT_FINITE:
        assert not finite, case
    elif case in SUBNORMAL:
        assert finite, case
    elif case not in BEYOND_HOROVOD:
        tolerance = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}[inputs.dtype.name]
        if case in _CANCELLING:
            tolerance = {"native": 1e-4, "xla": 1e-2}[kernel]
        assert relative_error(ours, expected, inputs) <= tolerance, case
