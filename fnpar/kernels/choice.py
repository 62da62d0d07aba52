"""Which kernel runs where."""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import Literal, get_args

import jax

from fnpar._errors import UsageError
from fnpar.kernels import library, trial

KernelChoice = Literal["auto", "native", "xla"]

_PLATFORMS = ("cpu", "cuda")

_TARGET = jax.make_user_context(default_value=None)


def compiling_for(platform: str) -> contextlib.AbstractContextManager[None]:
    """In this scope, "auto" takes that platform's kernel although it cannot be tried out here."""
    return _TARGET(platform)


def require_known(kernel: KernelChoice) -> None:
    """Checks the name alone. Unlike `resolve` it starts no back end, so it may precede `init`."""
    if kernel not in get_args(KernelChoice):
        raise UsageError(f'Unknown kernel {kernel!r}; use "auto", "native" or "xla".')


def resolve(kernel: KernelChoice) -> Literal["native", "xla"]:
    """What `kernel` runs on the default back end.

    Raises:
        UsageError: For an unknown name, or for "native" where there is no native kernel.
    """
    require_known(kernel)
    if kernel == "xla":
        return "xla"
    reason = unavailable_reason()
    if reason and kernel == "native":
        raise UsageError(
            f'The native kernel is unavailable: {reason}. With kernel "auto" or "xla" the '
            "portable path runs instead."
        )
    return "xla" if reason else "native"


def unavailable_reason() -> str | None:
    """Why the default back end has no native kernel, or None if it has one."""
    return _reason(_default_platform())


def native_platforms(kernel: KernelChoice) -> tuple[str, ...]:
    """The platforms for which an operation lowers to a custom call."""
    resolve(kernel)
    if kernel == "xla":
        return ()
    # "auto" trusts the CUDA kernel only on a GPU where it could try it out.
    default = _default_platform()
    trusted = "cpu", default, _TARGET.value
    candidates = [p for p in _PLATFORMS if kernel == "native" or p in trusted]
    return tuple(p for p in candidates if not (_reason(p) if p == default else _load_error(p)))


def _default_platform() -> str:
    platform = jax.default_backend()
    if platform == "gpu":
        return "cuda" if "cuda" in jax.local_devices()[0].client.platform_version else "rocm"
    return platform


def _load_error(platform: str) -> str | None:
    loaded = library.load(platform)
    return str(loaded) if isinstance(loaded, library.Unavailable) else None


@functools.cache
def _reason(platform: str) -> str | None:
    if platform not in _PLATFORMS:
        return f"there is none for the {platform} back end"
    reason = _load_error(platform)
    if platform == "cuda" and (reason := reason or trial.failure(platform)):
        warnings.warn(f"fnpar is not using its CUDA kernel: {reason}.", stacklevel=2)
    return reason
