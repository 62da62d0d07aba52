"""Random damage to checkpoints, and what their checksums cost.

python benchmarks/checkpoints.py damage [--trials 200]
python benchmarks/checkpoints.py speed [--mib 1024] [--repeats 7] [--folder DIR]
"""

import argparse
import collections
import contextlib
import dataclasses
import os
import random
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh

import fnpar
from fnpar.checkpoints import checksums


def random_state(leaves, size, strategy, step, *, devices=1, replicas=1):
    params = {f"layer_{i}": jax.ShapeDtypeStruct((size,), np.float32) for i in range(leaves)}
    mesh = Mesh(np.array(jax.devices()[:devices]), ("data",))
    shapes = fnpar.TrainState.abstract(params, strategy, mesh=mesh, replicas=replicas)
    generator = np.random.default_rng(step)

    def fill(leaf):
        values = np.abs(generator.standard_normal(leaf.shape, np.float32)).astype(leaf.dtype)
        return jax.device_put(values, leaf.sharding)

    state = jax.tree.map(fill, shapes)
    return dataclasses.replace(state, step=jax.device_put(np.int32(step), state.step.sharding))


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def spoil(step, kind, chance):
    """Damages the folder of a step. Half of the time, a file is chosen by its size."""
    paths = files(step)
    weights = [path.stat().st_size for path in paths] if chance.random() < 0.5 else None
    (path,) = chance.choices(paths, weights)
    content = bytearray(path.read_bytes())
    position = chance.randrange(len(content))
    if kind == "flipped bit":
        content[position] ^= 1 << chance.randrange(8)
        path.write_bytes(content)
    elif kind == "zeroed end":
        kept = min(position, len(content.rstrip(b"\0")) - 1)
        path.write_bytes(content[:kept].ljust(len(content), b"\0"))
    elif kind == "truncated file":
        path.write_bytes(content[:position])
    elif kind == "missing file":
        path.unlink()
    elif kind == "stray folder inside":
        (path.parent / "stray").mkdir()
    elif kind == "emptied step":
        shutil.rmtree(step)
        step.mkdir()


def damage(root, trials):
    strategy = fnpar.strategies.adasum(optax.adam(1e-3))

    def state(step, devices):
        return random_state(4, 5000, strategy, step, devices=devices, replicas=4)

    with fnpar.Checkpointer(root / "sound") as checkpoints:
        for step in (1, 2):
            checkpoints.save(state(step, 4), extra=step)
    expected = [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(state(1, 4))]
    templates = [state(0, devices) for devices in (1, 2, 4)]
    kinds = ["flipped bit"] * 5 + ["zeroed end", "truncated file", "missing file"]
    kinds += ["stray folder inside", "emptied step"]
    chance, tried, wrong = random.Random(0), collections.Counter(), collections.Counter()
    for _ in range(trials):
        folder, kind = shutil.copytree(root / "sound", root / "trial"), chance.choice(kinds)
        spoil(folder / "2", kind, chance)
        with (
            fnpar.Checkpointer(folder) as checkpoints,
            warnings.catch_warnings(record=True) as said,
        ):
            warnings.simplefilter("always")
            restored = checkpoints.restore(chance.choice(templates))
        same = [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(restored)] == expected
        reported = len(said) == 1 and (folder / "damaged-2").exists()
        tried[kind] += 1
        wrong[kind] += not (same and reported and checkpoints.extra == 1)
        shutil.rmtree(folder)
    for kind, count in tried.most_common():
        print(f"{kind:20} {count:4} trials, {wrong[kind]} misread or unreported")
    raise SystemExit(wrong.total() > 0)


@contextlib.contextmanager
def without_checksums():
    with mock.patch.object(checksums, "_checksum", return_value=0):
        yield


def forget(folder):
    """Drops the folder's files from the page cache, as after a move to another host."""
    for path in files(folder):
        with open(path) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def speed(root, mib, repeats, leaves):
    strategy = fnpar.strategies.mean(optax.sgd(0.1))
    state = random_state(leaves, (mib << 18) // leaves, strategy, 1)
    folder, times = root / "run", collections.defaultdict(lambda: collections.defaultdict(list))

    def with_fnpar():
        checkpoints = fnpar.Checkpointer(folder)
        return (
            checkpoints,
            lambda: checkpoints.save(state),
            checkpoints.wait,
            lambda: checkpoints.restore(state),
        )

    def with_orbax():
        handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, use_compression=False)
        orbax = ocp.AsyncCheckpointer(handler)
        like = ocp.checkpoint_utils.construct_restore_args(state.params)
        return (
            orbax,
            lambda: orbax.save(folder, state.params),
            orbax.wait_until_finished,
            lambda: orbax.restore(folder, state.params, restore_args=like),
        )

    ways = {
        "fnpar": (contextlib.nullcontext, with_fnpar),
        "fnpar without checksums": (without_checksums, with_fnpar),
        "Orbax, same format": (contextlib.nullcontext, with_orbax),
    }

    for _ in range(repeats + 1):  # The ways take turns, and the first round is not counted.
        for name, (setting, make) in ways.items():
            owner, save, wait, restore = make()
            with setting(), owner:
                start = time.perf_counter()
                save()
                times[name]["save blocks"].append(time.perf_counter() - start)
                wait()
                times[name]["save"].append(time.perf_counter() - start)
                for column in ("restore, cached", "restore, from disk"):
                    if "disk" in column:
                        forget(folder)
                    start = time.perf_counter()
                    jax.block_until_ready(restore())
                    times[name][column].append(time.perf_counter() - start)
            shutil.rmtree(folder)

    print(f"{mib} MiB in {leaves} leaves; milliseconds, median (range) of {repeats}")
    for name, columns in times.items():
        print(name)
        for column, seconds in columns.items():
            taken = [1000 * value for value in seconds[1:]]
            spread = f"{min(taken):.0f} to {max(taken):.0f}"
            print(f"  {column:20}{statistics.median(taken):6.0f} ({spread})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=["damage", "speed"])
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--leaves", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    arguments = parser.parse_args()
    fnpar.init(cpu_devices=4)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as root:
        if arguments.study == "damage":
            damage(Path(root), arguments.trials)
        else:
            speed(Path(root), arguments.mib, arguments.repeats, arguments.leaves)


if __name__ == "__main__":
    main()
