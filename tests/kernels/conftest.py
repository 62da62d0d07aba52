import ctypes
import functools
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from fnpar import kernels
from fnpar.kernels import custom_calls, library
from tests.kernels.support import NATIVE_SOURCES

OPERATIONS = ("gram", "solve", "weighted_sum", "adasum", "pair")


@pytest.fixture
def native():
    if reason := kernels.unavailable_reason():
        pytest.skip(reason)
    yield
    library.configure()


@pytest.fixture(scope="session")
def emulated_library(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("emulating CUDA needs g++")
    emulator, path = Path(__file__).parent / "emulator", tmp_path_factory.mktemp("cuda") / "lib.so"
    flags = ["-std=c++17", "-Og", "-DNDEBUG", "-ffp-contract=off", "-shared", "-fPIC"]
    # A GPU faults on a misaligned vector access, so the emulation must too.
    flags += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    flags += [f"-I{folder}" for folder in (emulator, NATIVE_SOURCES)]
    flags += ["-isystem", jax.ffi.include_dir()]
    subprocess.run(["g++", *flags, emulator / "library.cc", "-o", path], check=True)
    loaded = ctypes.CDLL(str(path))
    library.register(loaded, "cuda", back_end="cpu")
    return loaded


@pytest.fixture
def emulated_cuda(emulated_library, monkeypatch):
    """Makes the custom calls for "cuda" run on the CPU back end."""
    load = library.load
    monkeypatch.setattr(library, "load", lambda p: emulated_library if p == "cuda" else load(p))


@pytest.fixture(params=["native", "xla", "cuda"])
def ops(request):
    """The five operations on one kernel, with `.name` the tolerances that it is held to."""
    if request.param != "xla":
        request.getfixturevalue({"native": "native", "cuda": "emulated_cuda"}[request.param])
    if request.param == "cuda":
        bound = {op: functools.partial(getattr(custom_calls, op), "cuda") for op in OPERATIONS}
        return SimpleNamespace(name="native", **bound)
    bound = {op: functools.partial(getattr(kernels, op), kernel=request.param) for op in OPERATIONS}
    return SimpleNamespace(name=request.param, **bound)
