import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

# The workers already fill the cores, and splitting a small program for threads only adds work.
os.environ["XLA_FLAGS"] = f"--xla_cpu_parallel_codegen_split_count=1 {os.getenv('XLA_FLAGS', '')}"

# Tracing makes many objects and few cycles.
gc.set_threshold(50_000)

# Enough for every replica count that the tests put on devices of its own.
jax.config.update("jax_num_cpu_devices", 12)
jax.config.update("jax_platforms", "cpu")
# Or the first test to call `fnpar.init` here would turn it on for the rest.
jax.config.update("jax_enable_compilation_cache", False)
# Their imports would take as long as most jobs. The tests of restarts ask for them.
os.environ["FNPAR_STANDBYS"] = "0"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# These test the machine code too. The others spend their time compiling small programs.
MACHINE_CODE = ("tests/collectives/", "tests/insight/test_bits.py", "tests/kernels/")

# CI has time for all tests on the oldest JAX, and for these on the newest: the way of a gradient,
# what is stored, and what rests on JAX's processes.
EVERY_JAX = (
    "tests/checkpoints/test_round_trip.py",
    "tests/checkpoints/test_templates.py",
    "tests/cluster/test_compiled.py",
    "tests/cluster/test_exits.py::test_a_rank_that_leaves",
    "tests/cluster/test_gloo_host.py",
    "tests/collectives/test_adasum.py::test_on_devices",
    "tests/collectives/test_contexts.py",
    "tests/collectives/test_linear.py",
    "tests/data/text/test_chat.py",
    "tests/kernels/test_lowering.py",
    "tests/loop/test_split_values.py",
    "tests/promises/test_stored.py::test_a_checkpoint_goes_on",
    "tests/step/programs/test_callbacks.py",
    "tests/step/programs/test_inner_maps.py",
    "tests/step/programs/test_meshes.py",
    "tests/step/programs/test_slices.py",
    "tests/step/programs/test_streams.py",
    "tests/step/programs/weights/test_collectives.py::test_the_gradient_is",
    "tests/step/test_gradients.py",
    "tests/step/test_parallelize.py",
    "tests/step/test_pipelines.py",
)


def pytest_configure(config):
    """JAX 0.10 still has XLA's earlier code generator, which compiles in about half the time."""
    if config.option.markexpr.endswith("and not machine_code") and jax.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"


def pytest_collection_modifyitems(items):
    for item in items:
        for marker, prefixes in {"every_jax": EVERY_JAX, "machine_code": MACHINE_CODE}.items():
            if item.nodeid.startswith(prefixes):
                item.add_marker(marker)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """A new one for each run of the suite, which the processes of all its tests share."""
    run = tmp_path_factory.getbasetemp()
    run = run.parent if "PYTEST_XDIST_WORKER" in os.environ else run
    os.environ["FNPAR_CACHE"] = str(run / "cache")


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly(request):
    """Here, and in the processes that a test starts."""
    quickly = not any(map(request.node.nodeid.startswith, MACHINE_CODE))
    jax.config.update("jax_disable_most_optimizations", quickly)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(quickly)


@pytest.fixture(autouse=True, scope="module")
def _room_for_programs():
    """Every compiled kernel is mapped into memory, and Linux gives a process 65,530 mappings."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()
