"""Everything that differs between JAX versions, or that JAX's public interface lacks."""

import importlib.util
import os
import re
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import jax

from fnpar._errors import UsageError

_GLOO = "make_gloo_tcp_collectives"
_HOST_CALL = re.compile(r'custom_call_target="[^"]*callback|is_host_transfer=true')

ORDERS_CALLBACKS_IN_PARTLY_MANUAL_CODE = jax.__version_info__ >= (0, 11)
"""Before, XLA aborts."""


def coordinator_client() -> Any:
    """The connection to `jax.distributed`'s coordinator, which JAX hides and Orbax exports."""
    import orbax.checkpoint as ocp

    return ocp.multihost.get_jax_distributed_client()


def has_started() -> bool:
    """Whether a back end is up, which JAX tells only by refusing to change its devices."""
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", abs(count) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def start_backends(*, gloo_host: str) -> None:
    """Starts JAX with its CPU collectives listening on `gloo_host`, or raises a `UsageError`.

    Gloo's own choice is whatever the host's name resolves to, which may be open to the network, or
    out of the other hosts' reach. JAX has no option for it, and `register_backend_factory` would
    need more of jaxlib's private names than this does. So one function is wrapped for one call.
    """
    platforms = jax.config.values["jax_platforms"] or "cpu"
    collectives = jax.config.values.get("jax_cpu_collectives_implementation", "gloo")
    if "cpu" not in platforms.split(",") or collectives != "gloo":
        jax.devices()
        return

    def refusal(reason: object) -> UsageError:
        return UsageError(
            f"JAX {jax.__version__} cannot be made to listen on {gloo_host} alone ({reason}). "
            "Upgrade fnpar, or install a version of JAX that this fnpar has been tested with."
        )

    try:
        from jaxlib import _jax

        make = getattr(_jax, _GLOO)
    except (ImportError, AttributeError) as error:
        raise refusal(error) from error
    called, misfits = [], []

    def make_on_host(*args: Any, **kwargs: Any) -> Any:
        called.append(True)
        try:
            return make(*args, **kwargs | {"hostname": gloo_host})
        except TypeError as error:
            misfits.append(error)
            raise

    setattr(_jax, _GLOO, make_on_host)
    try:
        jax.devices()
    finally:
        setattr(_jax, _GLOO, make)
        if misfits:  # JAX wraps a back end's error in one of its own, or only logs it.
            raise refusal(misfits[0])
    if not called:
        raise refusal("it starts Gloo in a way that fnpar does not know")


def leave_out_source_lines() -> None:
    """Keeps call stacks out of compiled programs, unless the user asks for them.

    CPU ranks hang unless their executables are equal, down to these. Traced equations keep theirs.
    """
    if "JAX_TRACEBACK_IN_LOCATIONS_LIMIT" not in os.environ:
        jax.config.update("jax_traceback_in_locations_limit", 0)


def cache_entry(executable: Any, seconds: float) -> bytes | None:
    """What JAX's persistent cache would write for it, or None if JAX could not load that.

    Older versions load an executable without the Python functions that it calls.
    """
    older = jax.__version_info__ < (0, 12, 1)
    if older and any(_HOST_CALL.search(x.to_string()) for x in executable.hlo_modules()):
        return None
    entry = int(seconds).to_bytes(4, "big") + executable.serialize()
    if sys.version_info >= (3, 14) and importlib.util.find_spec("_zstd"):
        return importlib.import_module("compression.zstd").compress(entry)
    if importlib.util.find_spec("zstandard"):
        return importlib.import_module("zstandard").compress(entry)
    return zlib.compress(entry, level=1)


def grouped_collective(collective: Any) -> Any:
    """JAX 0.10 refuses `axis_index_groups` under any `vmap`, even if no operand is batched."""
    return jax.custom_batching.sequential_vmap(collective)


def in_order(earlier: Any, later: Any) -> tuple[Any, Any]:
    """Both as they are, but `earlier` is computed in full before the integers `later` are used.

    If XLA cannot see that an array is read before it is overwritten, it copies the array. Before
    JAX 0.12 a CPU's barriers are gone by then, but a loop that never runs is not.
    """

    def barrier(*trees: Any) -> Any:
        return jax.lax.optimization_barrier(trees)

    def loop(*trees: Any) -> Any:
        def never(trees: Any) -> jax.Array:
            return jax.tree.leaves(trees[1])[0].ravel()[:1].sum() ** 2 % 4 == 2

        return jax.lax.while_loop(never, lambda x: jax.tree.map(lambda y: y + 1, x), trees)

    if jax.__version_info__ >= (0, 12):
        return barrier(earlier, later)
    return jax.lax.platform_dependent(earlier, later, cpu=loop, default=barrier)


def scan_operands(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a traced `scan`'s operands are fixed, and how many of the next are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    fixed, carried, _ = params["ft_in"].unpack()
    return len(fixed), len(carried)
