"""`fnpar.init` in a process that is alone."""

import jax
import pytest

import fnpar
from tests.cluster.processes import python


def test_init_opens_no_socket_changes_no_handler_and_adds_flags_that_xla_knows(start):
    """XLA aborts at any other. What these do on a GPU cannot be seen here."""
    program = python("""
        import pathlib, jax, fnpar
        hooks = lambda: (sys.excepthook, sys.exit, signal.getsignal(15), signal.getsignal(2))
        before = hooks()
        fnpar.init(cpu_devices=3, deterministic=True)
        assert jax.numpy.ones(2).sum() == 2
        fnpar.init(cpu_devices=5, deterministic=True)
        assert jax.device_count() == 3 and not jax.distributed.is_initialized()
        assert hooks() == before
        assert not any(path.is_socket() for path in pathlib.Path("/proc/self/fd").iterdir())
        print(os.environ["XLA_FLAGS"])
    """)
    own = "--xla_cpu_parallel_codegen_split_count=1"
    process = start(*program, env={"XLA_FLAGS": own}).exits_with(0)
    assert f"{own} --xla_gpu_deterministic_ops=true" in process.output


@pytest.mark.parametrize(
    ("env", "before", "devices", "tunings"),
    [
        ({"JAX_NUM_CPU_DEVICES": 2, "FNPAR_TUNE_ALLOCATOR": 0}, "", 2, 0),
        pytest.param(
            {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"},
            "",
            2,
            1,
            marks=pytest.mark.slow,
        ),
        pytest.param({"JAX_PLATFORMS": "cpu,cpu"}, "jax.devices()", 1, 1, marks=pytest.mark.slow),
    ],
)
def test_init_respects_what_is_already_set(start, env, before, devices, tunings):
    program = python(f"""
        import jax, fnpar, fnpar.cluster.allocator
        fnpar.cluster.allocator.tune_allocator = lambda: print("tuned")
        {before}
        fnpar.init(cpu_devices=3)
        assert jax.device_count() == {devices}
    """)
    assert len(start(*program, env=env).exits_with(0).find("tuned")) == tunings


@pytest.mark.parametrize(
    "options", [{"cpu_devices": 0}, {"cpu_devices": 1.5}, {"stall_timeout": 0}]
)
def test_init_refuses_bad_arguments(options):
    with pytest.raises(fnpar.UsageError, match=f"{next(iter(options))} is"):
        fnpar.init(**options)


def test_determinism_is_refused_once_it_would_have_no_effect():
    jax.devices()
    with pytest.raises(fnpar.UsageError, match="before JAX starts"):
        fnpar.init(deterministic=True)
