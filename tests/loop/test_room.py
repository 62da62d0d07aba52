"""What cannot fit is refused. The limits are pretended, but for one process under ulimit."""

import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnpar
from fnpar import UsageError
from fnpar.step import memory
from tests.loop import toy


@pytest.fixture
def _small_host(monkeypatch):
    monkeypatch.setattr("fnpar.cluster.memory.host_limit", lambda: (2**20, "this machine"))


@pytest.mark.usefixtures("_small_host")
def test_a_state_is_counted_with_every_device_and_replica_before_it_is_made(tmp_path):
    def create(make=fnpar.TrainState.create, params=lambda key: jnp.ones(2**15)):
        return make(params, toy.ADASUM, mesh=toy.mesh_of(2), replicas=12)

    with pytest.raises(UsageError, match=r"needs 2\.0 MiB .* this machine allows 1\.0 MiB"):
        create()
    with pytest.raises(UsageError, match=r"needs 8\.0 GiB"):
        create(params=np.broadcast_to(np.float32(0), 2**30))
    with pytest.raises(UsageError, match=r"The state needs 2\.0 MiB"):
        toy.fit(create(fnpar.TrainState.abstract), steps=1, directory=tmp_path)
    assert jax.eval_shape(create).params.shape == (2**15,)


@pytest.mark.usefixtures("_small_host")
@pytest.mark.parametrize("data", [toy.DATA, toy.Batches()], ids=["arrays", "iterable"])
def test_activations_count(data):
    @fnpar.parallelize
    def step(state, batch):
        wide = jnp.sort(jnp.sin(batch["y"][:, None] * jnp.arange(2**17)))
        return state, {"median": wide[:, 2**16].mean()}

    with pytest.raises(UsageError, match="A step on a batch of 8 examples needs"):
        toy.fit(step=step, data=data, steps=1)


@pytest.mark.usefixtures("_small_host")
def test_a_trial_needs_room_for_one_copy_of_each_shard():
    """Two devices each hold the parameters and a gradient; the copy has the parameters once."""
    strategy, size = fnpar.strategies.mean(optax.sgd(0.1)), 7 * 2**13
    state = fnpar.TrainState.abstract(np.ones(size, "f4"), strategy, mesh=toy.mesh_of(2))
    with pytest.raises(UsageError, match=r"A trial of a larger batch needs 1\.5 MiB"):
        toy.fit(state, steps=1, batch_growth=fnpar.BatchGrowth(up_to=2))


def test_the_check_shares_the_steps_compilation():
    compiled = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "counted" in fun_name:
            compiled.append(fun_name)

    def counted(state, batch):
        return toy.replica_step(state, batch)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        toy.fit(step=fnpar.parallelize(counted), data=toy.ITEMS, steps=2)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(compiled) == 1


def test_an_accelerator_has_its_own_limit():
    stats = {"bytes_limit": 2**30}
    gpu = types.SimpleNamespace(platform="gpu", device_kind="GPU", memory_stats=lambda: stats)
    mesh = types.SimpleNamespace(local_devices=[gpu] * 8)
    memory.require_room("It", 2**30, mesh)
    with pytest.raises(UsageError, match=r"2\.0 GiB of memory on each device, but a GPU allows 1"):
        memory.require_room("It", 2**31, mesh)
    stats = None
    memory.require_room("It", 2**31, mesh)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 1, "batch_size_per_replica": 10**15}, "Reading a batch of 4,000,"),
        ({"steps": 10**30}, "at most 2,147,483,647 steps"),
        ({"epochs": 1e300}, "more than 2,147,483,647 steps"),
    ],
)
def test_absurd_sizes(options, message):
    with pytest.raises(UsageError, match=message):
        toy.fit(**options)


def test_an_allocation_that_fails_is_an_error_and_no_hang():
    """The state is small, but making it takes more than the cap."""
    program = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
import fnpar, jax, optax
wasteful = lambda key: jax.random.normal(key, (2**16, 2**16)).sort(0)[:2].sum(1)
print(int(fnpar.TrainState.create(wasteful, fnpar.strategies.mean(optax.sgd(1))).step))
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=200
    )
    assert "UsageError: The state does not fit in memory (" in done.stderr
