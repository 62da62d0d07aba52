"""Keeps the C allocator from handing XLA's CPU buffers back to the kernel after every step."""

import ctypes
import os
import platform

# mallopt's parameters, from glibc's malloc.h, with the variables by which a user sets the same.
_SETTINGS = {
    "MALLOC_TRIM_THRESHOLD_": (-1, -1),  # Never shrink the heap.
    "MALLOC_MMAP_MAX_": (-4, 0),  # Large blocks come from the heap too.
    "MALLOC_ARENA_MAX": (-8, 1),  # Other threads' arenas cannot hold a block above 64 MiB.
}


def tune_allocator() -> bool:
    """Makes glibc reuse freed memory, and says whether it could.

    XLA's CPU back end allocates its temporaries anew for each step. By default large ones are
    fresh mappings, and faulting their pages in costs more than the exchange that uses them. The
    price is that the process stays as large as it has ever been. Settings that the user has made
    through glibc's own variables stand.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    results = [mallopt(*setting) for name, setting in _SETTINGS.items() if name not in os.environ]
    return all(results)
