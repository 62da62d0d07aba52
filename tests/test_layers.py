"""The rules of the source tree, which docs/architecture.md explains."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import fnpar

ROOT = Path(fnpar.__file__).parent
LAYERS = [
    {"cli", "__main__"},
    {"experiments"},
    {"models", "data", "reporting", "exporting", "experimental", "testing"},
    {"loop"},
    {"checkpoints"},
    {"step"},
    {"insight"},
    {"cluster"},
    {"sparse", "strategies"},
    {"rules"},
    {"collectives"},
    {"kernels"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def dotted(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)


TREES = {dotted(path): ast.parse(path.read_text("utf-8")) for path in sorted(ROOT.rglob("*.py"))}


def imports(tree):
    """Each name that an import binds, with the dotted path of what it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((x.asname or x.name, f"{node.module}.{x.name}") for x in node.names)


def own_imports(tree):
    return [path for _, path in imports(tree) if path.startswith("fnpar.")]


def foreign_path(node, tree):
    """What an expression such as `lax.psum` names in another library, or else ""."""
    first, dot, rest = ast.unparse(node).partition(".")
    known = dict(
        (name.partition(".")[0],) * 2 if name == path else (name, path)
        for name, path in imports(tree)
    )
    path = known[first] + dot + rest if first in known else ""
    return "" if path.startswith("fnpar") else path


def depth(path):
    """The helpers beside the packages, such as `_errors`, are below all layers."""
    name = path.split(".")[1]
    return DEPTH.get(name, len(LAYERS) if name.startswith("_") else -1)


def exports(package):
    tree = TREES[f"{package}.__init__"]
    listed = [n.value for n in tree.body if ast.unparse(n).startswith("__all__ =")]
    return {name for name, _ in imports(tree)} | {x for n in listed for x in ast.literal_eval(n)}


def upward_imports(module, tree):
    if module == "fnpar.__init__":
        return []
    return [path for path in own_imports(tree) if depth(path) < depth(module) or depth(path) < 0]


def imports_of_internals(module, tree):
    """Those that go past the `__init__` of a package that `module` is not in."""
    found = []
    for path in own_imports(tree):
        parts = path.split(".")
        for length in range(2, len(parts)):
            package = ".".join(parts[:length])
            is_foreign = f"{package}.__init__" in TREES and not module.startswith(f"{package}.")
            if is_foreign and parts[length] not in exports(package):
                found.append(path)
    return found


def private_names_of_libraries(module, tree):
    paths = [path for _, path in imports(tree) if not path.startswith("fnpar")]
    nodes = list(ast.walk(tree))
    underscored = (n for n in nodes if isinstance(n, ast.Attribute) and n.attr.startswith("_"))
    paths += [foreign_path(node, tree) for node in underscored]
    paths += [n.value for n in nodes if isinstance(n, ast.Constant) and "._src" in str(n.value)]
    # Python documents the first.
    allowed = {"os._exit"} | ({"jaxlib._jax"} if module == "fnpar._compat" else set())
    return [
        path
        for path in paths
        if any(part.startswith("_") and not part.endswith("__") for part in path.split("."))
        and ".".join(path.split(".")[:2]) not in allowed
    ]


def patches(module, tree):
    """Assignments to what belongs to Python or a library, and the tools for doing so by stealth."""
    tools = "builtins.", "gc.", "unittest.mock.", "sys.settrace.", "sys.setprofile."
    found = [path for _, path in imports(tree) if f"{path}.".startswith(tools)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if not isinstance(node.ctx, ast.Load) or node.attr in ("settrace", "setprofile"):
                found.append(foreign_path(node, tree))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
            found.append(module != "fnpar._compat" and foreign_path(node.args[0], tree))
    return [path for path in found if path and "(" not in path]  # What a call made is ours.


def rebound_globals(module, tree):
    return [name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names]


MISTAKES = {
    upward_imports: ["from fnpar.loop import fit", "from fnpar import TrainState"],
    imports_of_internals: [
        "from fnpar.rules._base import Rule",
        "from fnpar.rules import _dense",
        "import fnpar.kernels.portable",
    ],
    private_names_of_libraries: [
        "from jax import _src",
        "from jaxlib import _jax",
        "import jax.numpy as jnp; jnp._hidden",
        "import jax.numpy; jax._src.core",
        "import_module('jax._src.core')",
        "from orbax.checkpoint._src import x",
    ],
    patches: [
        "import sys; sys.unraisablehook = print",
        "from jax import lax; setattr(lax, 'psum', print)",
        "import sys; sys.settrace(print)",
        "from sys import settrace",
        "import gc",
        "from gc import collect, freeze",
        "from unittest.mock import patch",
    ],
    rebound_globals: ["def f(): global count"],
}


@pytest.mark.parametrize("find", MISTAKES, ids=lambda find: find.__name__)
def test_the_source_has_no(find):
    assert [x for x in MISTAKES[find] if not find("fnpar.step.new", ast.parse(x))] == []
    assert {module: found for module, tree in TREES.items() if (found := find(module, tree))} == {}


def test_no_modules_import_each_other():
    """Not even in a function, or for types alone."""

    def module_of(path):
        return next((x for x in (path, path.rpartition(".")[0]) if x in TREES), path)

    graph = {module: map(module_of, own_imports(tree)) for module, tree in TREES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("fnpar.step.layout") < order.index("fnpar.step.state.fields")


def test_every_package_is_small_says_what_it_is_for_and_has_its_tests():
    for init in ROOT.rglob("__init__.py"):
        folder = init.parent.relative_to(ROOT)
        assert len(list(init.parent.glob("*.py"))) - 1 <= 16, folder
        assert ast.get_docstring(TREES[dotted(init)]), folder
    packages = {path.parent.name for path in ROOT.glob("*/__init__.py")}
    tested = {path.parent.name for path in Path(__file__).parent.glob("*/__init__.py")}
    assert tested - {"promises"} == packages


def test_importing_changes_no_setting_and_starts_no_back_end():
    program = """
import importlib, os, pkgutil, signal, sys
import fnpar
assert "jax" not in sys.modules
import flax.nnx, jax, optax, orbax.checkpoint

def settings():
    hooks = [*map(signal.getsignal, (2, 15)), sys.excepthook, sys.unraisablehook]
    return dict(jax.config.values), dict(os.environ), hooks

before = settings()
for module in pkgutil.walk_packages([os.path.dirname(fnpar.__file__)], "fnpar."):
    if module.name != "fnpar.__main__" and not module.name.rpartition(".")[2].startswith("lib"):
        importlib.import_module(module.name)
for name in fnpar.__all__:
    getattr(fnpar, name)
fnpar.strategies.adasum(optax.sgd(1))
fnpar.strategies.one_bit_sgd(optax.sgd(1))
assert settings() == before
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a back end is up.
"""
    subprocess.run([sys.executable, "-c", program], check=True)
