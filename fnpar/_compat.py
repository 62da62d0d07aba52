"""Everything that differs between JAX versions, or that JAX's public interface lacks."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax


def initialize_distributed(**options: Any) -> Any:
    """Calls `jax.distributed.initialize`, and returns the client that it keeps to itself."""
    from jaxlib import _jax

    make, clients = _jax.get_distributed_runtime_client, []

    def make_and_keep(*args: Any, **kwargs: Any) -> Any:
        clients.append(make(*args, **kwargs))
        return clients[-1]

    with _replaced(_jax, "get_distributed_runtime_client", make_and_keep):
        jax.distributed.initialize(**options)
    return clients[0]


def start_backends(*, gloo_host: str) -> None:
    """Starts JAX with its CPU collectives listening on `gloo_host`.

    JAX has no option for this, and Gloo's own choice is whatever the host's name resolves to.
    """
    from jaxlib import _jax

    make = functools.partial(_jax.make_gloo_tcp_collectives, hostname=gloo_host)
    with _replaced(_jax, "make_gloo_tcp_collectives", make):
        jax.devices()


@contextlib.contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)


def grouped_collective(collective: Any) -> Any:
    """JAX 0.10 refuses `axis_index_groups` under any `vmap`, even if no operand is batched."""
    return jax.custom_batching.sequential_vmap(collective)
