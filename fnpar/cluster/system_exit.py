"""Learning the code of the `SystemExit` that ends the program.

A rank that exits with 0 must wait for the others, and one that exits with anything else must not.
But Python shows that code to no hook, and wrapping `sys.exit` would miss `raise SystemExit` as
well as `sys.exit(main())`, which looks the function up before `main` can wrap it.
"""

import ctypes
import gc
import itertools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn


def watch(on_code: Callable[[int], None]) -> None:
    """Calls `on_code` when the interpreter itself, with no frame below it, reads `error.code`."""
    slot = vars(SystemExit)["code"]

    def read(error: SystemExit) -> Any:
        code = slot.__get__(error)
        if sys._getframe().f_back is None:
            on_code(0 if code is None else code % 256 if isinstance(code, int) else 1)
        return code

    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(read, slot.__set__, slot.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
        _make_exceptions_real()


def _make_exceptions_real() -> None:
    """In Python 3.11 `sys.exit` builds no exception object unless a handler or tracer needs one."""

    def exit(status: Any = None, /) -> NoReturn:
        raise SystemExit(status)

    sys.exit = exit
    frame = sys._getframe()
    while caller := frame.f_back:
        if frame.f_trace is None and "exit" in caller.f_code.co_names:
            # Perhaps `sys.exit(main())`. A frame lets go of its trace function when it returns.
            frame.f_trace = lambda *_: None
            weakref.finalize(frame.f_trace, _trace_briefly).atexit = False
        frame = caller


def _trace_briefly() -> None:
    calls = itertools.count()

    def trace(frame: FrameType, event: str, argument: Any) -> None:
        if next(calls) > 10_000:  # More than finalizers make: the program is going on.
            sys.settrace(None)

    if sys.gettrace() is None:
        sys.settrace(trace)
