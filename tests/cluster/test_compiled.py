"""Real ranks that start again, and find their programs in the compilation cache."""

import sys
import textwrap

import pytest

from tests.cluster.processes import python

# Counts what JAX asks of the cache, and what it does not find there.
COUNTING = """
    import fnpar
    fnpar.init()
    import atexit, collections, jax, numpy as np
    events = collections.Counter()
    jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
    def report(*results):
        asked = events["compile_requests_use_cache"]
        print("compiled", asked - events["cache_hits"], "of", asked, "result", *results)
"""
TRAINING = """
    import optax
    rate, steps = float(sys.argv[1]), int(sys.argv[2])

    @fnpar.parallelize
    def step(state, x):
        return state.apply_gradients({"w": rate * x.mean(0)}), {"loss": x.mean()}

    def evaluation(state):
        return fnpar.evaluate(lambda state, x: {"loss": x @ state.params["w"]}, state, data)

    data, strategy = np.ones((64, 4), "f"), fnpar.strategies.mean(optax.sgd(1.0))
    state = fnpar.TrainState.create({"w": jax.numpy.zeros(4)}, strategy, replicas=2)
    options = dict(batch_size_per_replica=4, steps=steps, evaluation=evaluation, directory="run")
    if RANK:
        state = fnpar.fit(step, state, data, **options)
    else:
        state = fnpar.fit(step, state, data, **options)
    report(np.asarray(state.params["w"])[0])
"""
CALLBACKS_AND_THREADS = """
    import threading
    called = jax.jit(lambda x: jax.pure_callback(lambda x: np.float32(x + steps), x, x))(1.0)
    # Functions of one name, which in the first run compile at the same time.
    lowered = [jax.jit(lambda x: jax.numpy.sin(x) * 0 + n).lower(0.0) for n in range(4)]
    results = {}
    def work(n):
        results[n] = int(lowered[n].compile()(0.0))
    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
        steps == 2 or thread.join()
    for thread in threads:
        thread.join()
    print("own", called, *map(results.get, range(4)))
"""
REPORT = r"compiled (\d+) of (\d+) result (.*)"


def test_ranks_at_different_lines_and_paths_start_again_without_compiling(start, tmp_path):
    """Callbacks and threads get their own programs too."""
    for rank in range(2):
        source = f"    import sys; RANK = {rank}{COUNTING}{TRAINING}{CALLBACKS_AND_THREADS}"
        (tmp_path / f"rank{rank}.py").write_text(textwrap.dedent(source))

    def run(steps):
        command = "sh", "-c", 'exec "$0" rank$FNPAR_RANK.py "$@"', sys.executable, 1, steps
        job = start.launch("-n 2 --max-restarts 0", *command, env={"FNPAR_CACHE": "cache"})
        assert job.exits_with(0).find("own (.*)") == [f"{1 + steps}.0 0 1 2 3"] * 2
        assert "Warning" not in job.output
        return job.find(REPORT)

    assert [(int(new) > 4, result) for new, _, result in run(2)] == [(True, "-2.0")] * 2
    assert [(new, int(asked) > 4, x) for new, asked, x in run(4)] == [("0", True, "-4.0")] * 2


@pytest.mark.slow
def test_ranks_agree_when_only_some_find_their_programs_or_the_step_has_changed(start, tmp_path):
    def run(rate, steps, caches):
        prelude = f"os.environ['FNPAR_CACHE'] = {caches!r}[RANK]\n" + textwrap.dedent(
            COUNTING + TRAINING
        )
        job = start.launch("-n 2 --max-restarts 0", *python(prelude), rate, steps).exits_with(0)
        assert "Warning" not in job.output
        found = sorted(job.find(rf"\[rank (\d)\] {REPORT}"))
        return [int(new) for _, new, _, _ in found], {result for *_, result in found}

    run(1, 2, "ab")
    for steps, caches in (4, "ac"), (6, "db"):
        compiled, results = run(1, steps, caches)
        assert ([x > 0 for x in compiled], results) == (
            [x in "cd" for x in caches],
            {f"-{steps}.0"},
        )
    assert run(3, 8, "ab") == ([1, 1], {"-12.0"})
    for number, path in enumerate(tmp_path.glob("[ab]/*/*")):
        path.write_bytes(path.read_bytes()[: -1 if number % 2 else None])
    assert run(3, 10, "ab")[1] == {"-18.0"}
    assert run(3, 12, "ab") == ([0, 0], {"-24.0"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "kept", "said"),
    [
        ({}, True, False),
        ({"JAX_ENABLE_COMPILATION_CACHE": 0}, False, False),
        ({"JAX_COMPILATION_CACHE_DIR": "own"}, False, False),
        ({"JAX_COMPILATION_CACHE_MAX_SIZE": 1000}, False, False),
        ({"JAX_COMPILATION_CACHE_MAX_SIZE": 10**6}, True, False),
        ({"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 100}, False, False),
        ({"XLA_FLAGS": "--xla_dump_to=dump"}, False, False),
        ({"FNPAR_CACHE": "/dev/null/cache"}, False, True),
    ],
)
def test_the_users_settings_win(start, tmp_path, env, kept, said):
    program = python(COUNTING + "    report(jax.jit(lambda x: x + 1)(1))")
    job = start(*program, env={"FNPAR_CACHE": "cache"} | env).exits_with(0)
    assert job.find(REPORT)[0][2] == "2"
    assert bool(list(tmp_path.glob("cache/*/*"))) == kept
    assert ("Set FNPAR_CACHE" in job.output) == said
