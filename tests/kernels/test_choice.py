"""Loading the libraries, falling back from them, and what `fnpar check` says of it."""

import jax
import numpy as np
import pytest

import fnpar
from fnpar import kernels
from fnpar.cli.main import main
from fnpar.kernels import choice, custom_calls, library
from tests.kernels.support import assert_is_adasum, block, random_leaves


@pytest.fixture(autouse=True)
def _forget_what_was_loaded():
    caches = library.load, choice._reason
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "folders", lambda: [tmp_path])
    return tmp_path


@pytest.fixture
def on_gpu(monkeypatch):
    monkeypatch.setattr(choice, "_default_platform", lambda: "cuda")


def test_an_unknown_name_is_a_usage_error():
    with pytest.raises(fnpar.UsageError, match=r"'fast'.*\"auto\", \"native\" or \"xla\""):
        kernels.resolve("fast")


@pytest.mark.usefixtures("empty_folder")
def test_without_the_library_auto_falls_back_and_native_says_why():
    assert kernels.resolve("auto") == "xla"
    leaves = random_leaves(1, [37])
    assert_is_adasum(kernels.adasum([block(leaves)], kernel="auto")[0][0], leaves)
    with pytest.raises(fnpar.UsageError, match=r"install a C\+\+17 compiler"):
        kernels.adasum([block(leaves)], kernel="native")


def test_a_damaged_library_is_reported(empty_folder):
    (empty_folder / "libfnpar_cpu.so").write_text("not a library")
    assert "does not load" in kernels.unavailable_reason()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("_ffi_version", lambda: [0, 1], "this jaxlib has 0.1"), ("_INTERFACE", 0, "another version")],
)
def test_a_library_of_the_wrong_version_is_never_registered(name, value, message, monkeypatch):
    if not any((folder / "libfnpar_cpu.so").exists() for folder in library.folders()):
        pytest.skip("the native kernel is not built")
    monkeypatch.setattr(library, name, value)
    monkeypatch.setattr(jax.ffi, "register_ffi_target", pytest.fail)
    assert message in kernels.unavailable_reason()


def test_a_tpu_has_no_native_kernel(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert kernels.resolve("auto") == "xla"
    with pytest.raises(fnpar.UsageError, match="tpu back end"):
        kernels.resolve("native")


@pytest.mark.usefixtures("on_gpu", "emulated_cuda")
def test_a_gpu_kernel_that_passes_its_trial_is_used_even_if_first_met_in_a_trace():
    def note_platforms(x):
        assert "cuda" in choice.native_platforms("auto")
        return x

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    jax.jit(jax.shard_map(note_platforms, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())).trace(
        1.0
    )
    assert kernels.resolve("auto") == "native"


@pytest.mark.usefixtures("on_gpu", "emulated_cuda")
@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        (
            "pair",
            lambda _, blocks, __: [b.pieces[0][0] for b in blocks],
            "pair of float32 differed",
        ),
        ("_scratch", lambda *_: [jax.ShapeDtypeStruct((8,), np.uint8)], "scratch .* too small"),
    ],
)
def test_a_gpu_kernel_that_fails_its_trial_is_not(name, fault, message, monkeypatch):
    monkeypatch.setattr(custom_calls, name, fault)
    with pytest.warns(UserWarning, match=message):
        assert kernels.resolve("auto") == "xla"
    assert "cuda" not in choice.native_platforms("auto")


@pytest.mark.usefixtures("on_gpu", "empty_folder")
def test_a_gpu_without_the_library_warns():
    with pytest.warns(UserWarning, match="nvcc"):
        assert kernels.resolve("auto") == "xla"


@pytest.fixture
def three_devices(monkeypatch):
    devices = jax.local_devices()[:3]
    monkeypatch.setattr(jax, "local_devices", lambda: devices)


@pytest.mark.usefixtures("native", "three_devices")
def test_check_names_the_vector_path_and_verifies_a_result(capsys):
    assert main(["check"]) == 0
    report = capsys.readouterr().out
    assert f"native, vector path {library.vector_paths()[0]}" in report
    assert f"jax {jax.__version__}" in report
    assert "ok: 6 replicas" in report


@pytest.mark.usefixtures("three_devices")
def test_check_fails_on_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(fnpar.collectives, "adasum", jax.lax.pmean)
    assert main(["check"]) == 1
    assert "FAILED" in capsys.readouterr().out
