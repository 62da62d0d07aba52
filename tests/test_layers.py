"""Imports point down the list of layers, and have no side effects."""

import ast
import subprocess
import sys
from pathlib import Path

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
    {"strategies"},
    {"rules"},
    {"collectives"},
    {"kernels"},
    {"_checks", "_compat", "_errors", "_extras", "_formats", "_trees", "__version__"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
SOURCES = [path for path in sorted(ROOT.rglob("*.py")) if path != ROOT / "__init__.py"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    upward = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in SOURCES
        for name in imports(path)
        if name.startswith("fnpar.")
        and DEPTH.get(name.split(".")[1], -1)
        < DEPTH[path.relative_to(ROOT).with_suffix("").parts[0]]
    ]
    assert not upward


def test_nothing_private_is_taken_from_jax():
    assert not [path for path in SOURCES if "jax._src" in path.read_text(encoding="utf-8")]


def test_importing_changes_no_setting_and_starts_no_back_end():
    program = """
import importlib, os, pkgutil, signal, sys
import fnpar
assert "jax" not in sys.modules
import flax.nnx, jax, optax, orbax.checkpoint

def settings():
    hooks = [*map(signal.getsignal, (2, 15)), sys.excepthook]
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
