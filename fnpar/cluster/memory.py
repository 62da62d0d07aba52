"""How much memory this process may have at most."""

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from fnpar._errors import UsageError

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_RLIMITS = {resource.RLIMIT_AS: "ulimit -v", resource.RLIMIT_DATA: "ulimit -d"}
# XLA starts up to four threads for a CPU device, each with its stack.
_DEVICE_BYTES = 4 * 8 * 2**20


def host_limit() -> tuple[int, str]:
    """The tightest limit in bytes, and what sets it. What is in use now is not taken off."""
    import psutil

    limits = [(psutil.virtual_memory().total + psutil.swap_memory().total, "this machine")]
    limits += [(resource.getrlimit(kind)[0], name) for kind, name in _RLIMITS.items()]
    limits += [(size, "this process's cgroup") for size in _group_limits()]
    return min(limit for limit in limits if limit[0] > 0)


def require_room_for_devices(count: int) -> None:
    """XLA aborts if it cannot start a thread. Its stacks may take half of what is allowed."""
    for kind, name in _RLIMITS.items():
        if 0 < (limit := resource.getrlimit(kind)[0]) < 2 * count * _DEVICE_BYTES:
            raise UsageError(
                f"{count:,} CPU devices need more memory than {name} allows; use at most "
                f"{limit // (2 * _DEVICE_BYTES)}. Each can hold several replicas."
            )


def _group_limits() -> Iterator[int]:
    """Those of its group and of all above it. A container sees its own group as the root."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            own = PurePosixPath(name.lstrip("/"))
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # No file, or "max".
                    yield int((_GROUPS / controllers / group / file).read_text())
