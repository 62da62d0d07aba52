"""What a rank that makes no progress is doing, from the stacks of its threads."""

import contextlib
import faulthandler
import os
import re
import sys
import tempfile
import threading
from typing import Any, NamedTuple

from fnpar.cluster.session import session
from fnpar.cluster.stalls import BLOCKED, IN_CALLBACK, UNKNOWN

_PACKAGES = ("fnpar", "jax", "jaxlib", "orbax.checkpoint", "numpy")
_MODULES = ("contextlib", "threading", "queue")
_THREAD = re.compile(r"^Thread 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


class Sight(NamedTuple):
    """See `stalls.Pulse`."""

    place: str
    spot: str
    looks: int


class _Frame(NamedTuple):
    file: str
    line: str
    function: str

    def is_in(self, *modules: str) -> bool:
        files = (getattr(sys.modules.get(name), "__file__", None) for name in modules)
        starts = (file.removesuffix("__init__.py") for file in files if file)
        return self.file.startswith(tuple(ascii(start)[1:-1] for start in starts))


def look() -> Sight:
    stacks = _stacks()
    stack, looks = stacks.get(threading.main_thread().ident or 0), UNKNOWN
    if callbacks := [frames for frames in stacks.values() if any(map(_runs_callback, frames))]:
        stack, looks = callbacks[0], IN_CALLBACK
    elif any(_awaits_message(x[0]) for x in stacks.values() if x) or unfinished_arrays():
        looks = BLOCKED
    if not stack:
        return Sight("the end of its program" if stacks else "an unknown place", "", looks)
    # The innermost line outside the libraries, or else the innermost.
    own = next((frame for frame in stack if not frame.is_in(*_PACKAGES, *_MODULES)), stack[0])
    place = f"{own.file}:{own.line} in {own.function}"
    return Sight(place, f"{stack[0].function}:{stack[0].line}", looks)


def unfinished_arrays() -> list[Any]:
    """Those that other ranks have a part in, and that the devices have yet to compute."""
    import jax

    if not session.started:  # JAX would wait for its back ends to start.
        return []
    shared = (x for x in jax.live_arrays() if not x.is_fully_addressable)
    return [x for x in shared if not x.is_deleted() and not x.is_ready()]


def _stacks() -> dict[int, list[_Frame]]:
    """Innermost first. On Python 3.11, `sys._current_frames` can crash on a thread that runs."""
    text = ""
    with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
        faulthandler.dump_traceback(file)
        text = os.pread(file.fileno(), 1 << 24, 0).decode(errors="replace")
    return {
        int(thread, 16): list(map(_Frame._make, _FRAME.findall(lines)))
        for thread, lines in _THREAD.findall(text)
    }


def _runs_callback(frame: _Frame) -> bool:
    return frame.function.endswith("_callback_impl") and frame.is_in("jax")


def _awaits_message(frame: _Frame) -> bool:
    return frame.function == "wait" and frame.is_in("fnpar.cluster.job")
