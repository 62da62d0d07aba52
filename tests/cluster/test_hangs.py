"""Real ranks that hang, or are only slow, in work that may take long."""

import pytest

from tests.cluster.processes import python

pytestmark = pytest.mark.slow

HASTY = {"FNPAR_STALL_TIMEOUT": 3, "FNPAR_STALL_DEADLINE": 7}
PROGRAM = """
    import fnpar
    fnpar.init()
    import threading, jax, numpy as np, optax

    where, culprits, seconds = sys.argv[1].split(","), sys.argv[2], float(sys.argv[3])
    done = set()

    def hang(place):
        if place in where and str(RANK) in culprits and place not in done:
            done.add(place)
            time.sleep(seconds)

    fsync, read = os.fsync, fnpar.Checkpointer._claim
    def is_saving():  # And not writing the log, which rank 0 does alone.
        return "stepped" in done and threading.current_thread() is not threading.main_thread()

    os.fsync = lambda file: (is_saving() and hang("save"), fsync(file))[1]
    fnpar.Checkpointer._claim = lambda self: (hang("restore"), read(self))[1]

    def on_host(x):
        hang("execution")
        return x

    @fnpar.parallelize
    def step(state, x):
        if "execution" in where:
            x = jax.pure_callback(on_host, x, x, vmap_method="expand_dims")
        return state.apply_gradients({"w": x.mean(0)}), {}

    def evaluation(state):
        hang("evaluation")
        return fnpar.evaluate(lambda state, x: {"loss": x @ state.params["w"]}, state, data)

    data, strategy = np.ones((64, 4), "f"), fnpar.strategies.mean(optax.sgd(0.1))
    state = fnpar.TrainState.create({"w": np.zeros(4, "f")}, strategy, replicas=2)
    fnpar.fit(
        step, state, data, batch_size_per_replica=4, steps=4, evaluation=evaluation, eval_every=2,
        checkpoint_every=2, directory="run", callbacks=[lambda _: done.add("stepped")],
    )
"""


@pytest.mark.parametrize(
    ("where", "doing"),
    [
        ("evaluation", r"evaluating, at <string>:\d+ in hang"),
        ("save", "saving a checkpoint"),
        ("restore", "restoring a checkpoint"),
        ("execution", r".*at <string>:\d+ in hang"),
    ],
)
def test_a_rank_that_hangs_is_named_and_the_job_ends(start, where, doing):
    job = start.launch("-n 2 --max-restarts 0", *python(PROGRAM), where, 1, 600, env=HASTY)
    late = rf"rank 1 made no progress for (\d+) s after \d steps(?: while|,) {doing}"
    assert job.exits_with(1).find(rf"fnpar: Rank .* Stall: {late}"), job.output
    assert job.find(f"Still waiting: {late}")[:2] == ["3", "6"], job.output


@pytest.mark.parametrize("where", ["evaluation,save,restore", "execution"])
def test_work_that_is_slow_on_all_ranks_survives(start, where):
    job = start.launch("-n 2 --max-restarts 0", *python(PROGRAM), where, "01", 10, env=HASTY)
    assert "Still waiting" in job.exits_with(0).output


def test_a_long_evaluation_of_the_users_own_survives_while_it_advances(start):
    """Rank 0 is at work on its host whenever one looks, and rank 1 waits for it."""
    program = """
    import fnpar
    fnpar.init()
    from fnpar.cluster import watchdog
    import jax, numpy as np

    mesh = jax.sharding.Mesh(jax.devices(), "data")
    rows = jax.NamedSharding(mesh, jax.P("data"))
    x = jax.make_array_from_process_local_data(rows, np.ones((256, 256), "f"))
    advance = jax.jit(lambda x: x.T @ x)
    jax.block_until_ready(advance(x))
    with watchdog.excused("evaluating"):
        for _ in range(24):
            time.sleep(0.5 * (RANK == 0))
            jax.block_until_ready(advance(x))
    """
    start.launch("-n 2 --max-restarts 0", *python(program), env=HASTY).exits_with(0)
