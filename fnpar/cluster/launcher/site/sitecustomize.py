"""What a Python command of `fnpar launch` does before its first line. See `standbys`.

Python imports this file at start-up, from a folder that the launcher has put on `PYTHONPATH`. It
then runs the program as ever, so its arguments, tracebacks and exit code are its own. The file uses
only the standard library, since the command's Python need not be the launcher's.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import importlib.util
import json
import os
import signal
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

# In the order of their import. They start no back end.
_LIBRARIES = ("numpy", "jax", "optax", "flax", "orbax")
_WITH_JAX = ("jax", "jaxlib", "optax", "flax", "orbax")
_PRELOADED = (*_WITH_JAX, "numpy", "fnpar", "etils", "pyarrow", "pydantic", "rich", "tensorstore")
# What these read when they are imported. XLA's and CUDA's are read when a back end starts.
_VARIABLES = (
    *("JAX_", "FLAX_", "ORBAX_", "TENSORSTORE_", "TF_CPP_", "TPU_", "LIBTPU_", "GRPC_", "ARROW_"),
    *("NPY_", "NUMPY_", "OMP_", "OPENBLAS_", "MKL_", "PROTOCOL_BUFFERS_"),
)


class _Witness:
    """Notes under which variables and path the program first imports each library, and how."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    def find_spec(self, name: str, *_: Any) -> None:
        if name not in _LIBRARIES or os.getpid() != self._pid:
            return
        import inspect  # Late, so that the program's own modules of such names come first.
        import traceback

        stack = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
        if any(frame.f_code is importlib.util.find_spec.__code__ for frame in stack[:3]):
            return  # The program only asks whether it is installed.
        through = [x.f_globals.get("__name__") for x in stack if x.f_code.co_name == "<module>"]
        path = list(map(str, sys.path))
        _note(f"import {name}", _surroundings() | {"path": path, "through": through[::-1]})


class _Gate:
    """Holds back JAX and what builds on it, until the program imports one of them.

    By then the program has set its variables, which must be those that JAX was imported under.
    If it first came to JAX through a module that is loaded here too, that one is held back as well,
    or the variables would be compared at a later line than they were noted at.
    """

    def __init__(self, expected: dict[str, Any], variables: dict[str, str]) -> None:
        self._expected, self._variables = expected, variables
        through = [x for x in expected["through"] if x in sys.modules and x != "__main__"][:1]
        starts = tuple(f"{name}." for name in (*_WITH_JAX, *through))
        names = [name for name in sys.modules if f"{name}.".startswith(starts)]
        self._modules = {name: sys.modules.pop(name) for name in names}
        self._own = [name.rpartition(".") for name in through if name.startswith("fnpar.")]
        for package, _, name in self._own:  # `from fnpar import x` would ask no finder.
            vars(sys.modules[package]).pop(name, None)
        self._start = os.getpid(), os.getcwd(), dict(os.environ)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self._modules or (spec := copy.copy(self._modules[name].__spec__)) is None:
            return None
        spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        pass

    def exec_module(self, module: ModuleType) -> None:
        pid, folder, env = self._start
        if self._expected | _surroundings() != self._expected and os.getpid() == pid:
            _note("imports_vary", True)
            message = "Starting again, since JAX's variables are not those of the last attempt."
            print(f"fnpar: {message}", file=sys.stderr, flush=True)
            os.chdir(folder)
            _start_afresh(env)
        for name, value in self._variables.items():  # As the imports would have set them.
            if name.startswith(_VARIABLES) or name not in os.environ:
                os.environ[name] = value
        sys.modules.update(self._modules)
        for package, _, name in self._own:
            vars(sys.modules[package]).setdefault(name, sys.modules[f"{package}.{name}"])
        self._modules = {}


def _surroundings() -> dict[str, Any]:
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    sources = [getattr(PathFinder.find_spec(name), "origin", None) for name in _WITH_JAX]
    return {"variables": variables, "sources": sources}


def _stamps() -> dict[str, tuple[int, int]]:
    """Tells whether the file of a loaded module has been edited, replaced or removed."""
    stamps = {}
    for module in list(sys.modules.values()):
        with contextlib.suppress(AttributeError, OSError, TypeError):
            file = object.__getattribute__(module, "__file__")  # A lazy module stays unloaded.
            stamps[file] = (status := os.stat(file)).st_mtime_ns, status.st_size
    return stamps


def _note(key: str, value: Any) -> None:
    """As `fnpar.cluster.notes` does."""
    with contextlib.suppress(KeyError, OSError), open(os.environ["FNPAR_NOTES"], "a") as file:
        file.write(json.dumps({"version": 1, key: value}) + "\n")


def _set_environment(env: Mapping[str, str]) -> None:
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env)


def _preload(plan: dict[str, Any]) -> dict[str, str]:
    """Imports what the last attempt did, and returns the variables that this has set."""
    env, path = dict(os.environ), list(sys.path)
    changed: dict[str, str] = {}
    others = {name: value for name, value in env.items() if not name.startswith(_VARIABLES)}
    for library in _LIBRARIES:
        if seen := plan.get(f"import {library}"):
            _set_environment(before := others | changed | seen["variables"])
            sys.path[:] = seen["path"]
            importlib.import_module(library)
            changed |= dict(os.environ.items() - before.items())
    before = dict(os.environ)
    for name in plan.get("modules", ()):
        if name.partition(".")[0] in _PRELOADED and not name.endswith(".__main__"):
            with contextlib.suppress(ImportError):  # Some are only aliases.
                importlib.import_module(name)
    changed |= dict(os.environ.items() - before.items())
    if (compat := sys.modules.get("fnpar._compat")) and compat.has_started():
        raise RuntimeError("An import has taken the devices.")
    _set_environment(env)
    sys.path[:] = path
    return changed


def _stand_by(hook: dict[str, Any]) -> None:
    """Returns once the launcher has sent the attempt's variables."""
    interrupt = signal.signal(signal.SIGINT, signal.SIG_DFL)
    finder: Any = _Witness()
    if hook["plan"] >= 0:
        env, changed = dict(os.environ), None
        try:
            with open(hook["plan"]) as file:
                plan = json.load(file)
            changed = _preload(plan)
        finally:
            if changed is None:  # It lets go of all that it has imported, and waits without.
                paths = os.pathsep.join(filter(None, (os.path.dirname(__file__), hook["path"])))
                bare = json.dumps(hook | {"plan": -1})
                _start_afresh(env | {"PYTHONPATH": paths, "FNPAR_HOOK": bare})
    stamps = _stamps()
    with open(0, "rb", closefd=False) as pipe:
        os.environ.update(json.load(pipe))
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), 0)
    if stamps.items() - _stamps().items():
        _start_afresh(dict(os.environ))
    importlib.invalidate_caches()  # Folders may have appeared meanwhile.
    if hook["plan"] >= 0:
        finder = _Gate(plan["import jax"], changed or {})
    sys.meta_path.insert(0, finder)
    signal.signal(signal.SIGINT, interrupt)


def _start_afresh(env: dict[str, str]) -> NoReturn:
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], env)


def _step_aside(hook: dict[str, Any]) -> None:
    """Leaves the paths as the user gave them, and runs the `sitecustomize` that this one hides."""
    sys.path.remove(os.path.dirname(__file__))
    del os.environ["PYTHONPATH"]
    if hook["path"] is not None:
        os.environ["PYTHONPATH"] = hook["path"]
    own = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)


def _main() -> None:
    hook = json.loads(os.environ.pop("FNPAR_HOOK"))
    try:
        _step_aside(hook)
    finally:
        if hook["plan"] is not None:
            with contextlib.ExitStack() as on_error:
                on_error.callback(os._exit, 1)  # Python would report it, and run the program.
                _stand_by(hook)
                on_error.pop_all()
        elif os.getppid() == hook["launcher"]:  # And not the child of a wrapper.
            sys.meta_path.insert(0, _Witness())


if __name__ == "sitecustomize" and "FNPAR_HOOK" in os.environ:
    _main()
