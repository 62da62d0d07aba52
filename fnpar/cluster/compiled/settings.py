"""JAX's options for the cache, and what the ranks must settle before they use it."""

import hashlib
import importlib.metadata
import json
import os
from pathlib import Path

from fnpar._cache import cache_folder
from fnpar.cluster import agreement
from fnpar.cluster.compiled import keeper
from fnpar.cluster.compiled.store import Store, make_private
from fnpar.cluster.console import say

_FORMAT = 2
_LIMIT = 4 << 30
# A program holds plans that these have made, and JAX's key leaves their versions out.
_PACKAGES = ("jax", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "nvidia-cublas-cu12", "nvidia-cublas")


def start() -> None:
    """Turns the cache on, unless the user has chosen otherwise. Every rank must call it."""
    import jax

    from fnpar import _compat

    together = jax.distributed.is_initialized()
    store = _open(jax.process_count() if together else 1)
    if together and jax.default_backend() == "gpu":
        _keep_to_common_programs(store)
    if store or together:
        _compat.leave_out_source_lines()  # They differ between a run and its restart too.
        # Else a loaded program could carry other names than one that a rank compiles beside it.
        jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
    if store:
        least = _chosen("jax_persistent_cache_min_compile_time_secs", default=1.0)
        folder = keeper.connect(store, least_seconds=least or 0.0)
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_compilation_cache_max_size", -1)  # The store sees to that.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def _open(processes: int) -> Store | None:
    import jax

    options, limit = jax.config.values, _chosen("jax_compilation_cache_max_size", default=-1)
    if (
        not options["jax_enable_compilation_cache"]
        or options["jax_compilation_cache_dir"] is not None
        or options["jax_share_binary_between_hosts"]
        or "--xla_dump_" in os.environ.get("XLA_FLAGS", "")  # Only a compilation is dumped.
    ):
        return None
    folder = cache_folder() / f"compiled-{os.geteuid()}"
    try:
        make_private(folder)
    except OSError as error:
        say(
            f"Cannot keep compiled programs in {folder} ({error.strerror}), so every start "
            "compiles. Set FNPAR_CACHE to a folder of your own."
        )
        return None
    limit = _LIMIT if limit is None else 1 << 62 if limit < 0 else int(limit)
    return Store(folder, _context(processes), limit)


def _context(processes: int) -> str:
    from fnpar.kernels import library

    versions = [
        x.version for name in _PACKAGES for x in importlib.metadata.distributions(name=name)
    ]
    natives = [
        path for folder in library.folders() for path in sorted(folder.glob("libfnpar_*.so"))
    ]
    return json.dumps([_FORMAT, processes, os.cpu_count(), versions, list(map(_digest, natives))])


def _digest(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return ""  # It will not be loaded either.


def _keep_to_common_programs(store: Store | None) -> None:
    """Leaves only the programs that all ranks have from one and the same compilation.

    Ranks on GPUs share out the timing of a program's kernels, so those that compile would wait for
    one that has loaded it. And two compilations may choose kernels that round differently.
    """
    own = store.inventory() if store else set()
    origin, offered = agreement.broadcast([store.origin.hex() if store else "", sorted(own)])
    lacking = agreement.gather(sorted(set(offered) - own))
    if store:
        store.origin = bytes.fromhex(origin) or store.origin
        store.allowed = set(offered).difference(*lacking)


def _chosen(option: str, *, default: float) -> float | None:
    """The value that the user has given one of JAX's options, if any."""
    import jax

    value = jax.config.values[option]
    return value if value != default or option.upper() in os.environ else None
