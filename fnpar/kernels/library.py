"""Finds the compiled libraries and registers their handlers with XLA."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Sequence
from pathlib import Path

import jax

import fnpar

# `kInterface` in native/call.h. It rises whenever the handlers' arguments change.
_INTERFACE = 1
_ADASUM = ("gram", "solve", "weighted_sum", "adasum", "counted_solve", "counted_adasum")
_HANDLERS = {"cpu": (*_ADASUM, "cut", "one_bit"), "cuda": _ADASUM}
_REMEDIES = {
    "cpu": "install a C++17 compiler, then reinstall fnpar",
    "cuda": "install a C++17 compiler, then reinstall fnpar; pip's -v shows why nvcc did not run",
}


class Unavailable(Exception):
    """Says why a platform has no native kernel."""


def folders() -> list[Path]:
    """Where `make kernels` puts the libraries in a checkout, and where an installation does."""
    checkout = Path(__file__).parents[2] / "build" / "lib"
    return [checkout, *(Path(folder) / "kernels" / "lib" for folder in fnpar.__path__)]


@functools.cache
def load(platform: str) -> ctypes.CDLL | Unavailable:
    """The library for "cpu" or "cuda", with its handlers registered, or why there is none."""
    try:
        library = _open(platform)
    except Unavailable as cause:
        return cause
    register(library, platform, back_end={"cpu": "cpu", "cuda": "CUDA"}[platform])
    return library


def register(library: ctypes.CDLL, platform: str, *, back_end: str) -> None:
    for name in _HANDLERS[platform]:
        handler = jax.ffi.pycapsule(getattr(library, f"fnpar_{name}"))
        jax.ffi.register_ffi_target(target(platform, name), handler, back_end)


def target(platform: str, name: str) -> str:
    """The name of a custom call. CUDA's have their own, as they take one more result."""
    return f"fnpar_cuda_{name}" if platform == "cuda" else f"fnpar_{name}"


def vector_paths() -> list[str]:
    """The vector instruction sets that this processor and the library share, the best first."""
    function = _required("cpu").fnpar_vector_paths
    function.restype = ctypes.c_char_p
    return function().decode().split()


def configure(*, vector_path: str | None = None, threads: int = 0) -> None:
    """Forces a vector path or a number of workers on later CPU calls, for tests and benchmarks.

    Neither changes a result's bits. Without arguments, restores the automatic choices.
    """
    if not _required("cpu").fnpar_configure((vector_path or "").encode(), threads):
        raise ValueError(f"No vector path {vector_path!r} here; use one of {vector_paths()}.")


def cuda_scratch_bytes(sizes: Sequence[int], blocks: int, rows: int, group: int) -> int:
    function = _required("cuda").fnpar_scratch_bytes
    function.restype = ctypes.c_int64
    numbers = map(ctypes.c_int64, (len(sizes), blocks, rows, group))
    return function((ctypes.c_int64 * len(sizes))(*sizes), *numbers)


def _required(platform: str) -> ctypes.CDLL:
    if isinstance(library := load(platform), Unavailable):
        raise Unavailable(*library.args)
    return library


def _open(platform: str) -> ctypes.CDLL:
    name = f"libfnpar_{platform}.so"
    found = [folder / name for folder in folders() if (folder / name).exists()]
    path = max(found, key=lambda file: file.stat().st_mtime, default=None)
    if path is None:
        raise Unavailable(f"fnpar was installed without {name}; {_REMEDIES[platform]}")
    try:
        library = ctypes.CDLL(str(path))
        interface, *built = (ctypes.c_int * 3).in_dll(library, "fnpar_versions")
    except (OSError, ValueError) as error:
        raise Unavailable(f"{path} does not load ({error}); reinstall fnpar") from error
    complete = all(hasattr(library, f"fnpar_{handler}") for handler in _HANDLERS[platform])
    if interface != _INTERFACE or not complete:
        raise Unavailable(f"{path} was built from another version of fnpar; rebuild it")
    # XLA fails to start its whole back end when given a handler from its future.
    installed = _ffi_version()
    if built[0] != installed[0] or built[1] > installed[1]:
        raise Unavailable(
            f"{path} was built for XLA's FFI {built[0]}.{built[1]}, but this jaxlib has "
            f"{installed[0]}.{installed[1]}; reinstall fnpar with --no-build-isolation"
        )
    return library


def _ffi_version() -> list[int]:
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    text = header.read_text() if header.exists() else ""
    numbers = re.findall(r"^#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text, re.MULTILINE)
    if len(numbers) != 2:
        raise Unavailable(f"jaxlib's FFI version cannot be read from {header}; reinstall jaxlib")
    return [int(number) for number in numbers]
