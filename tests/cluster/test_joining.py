"""Real launchers that take in a late host."""

import pytest

from fnpar.cluster.addresses import free_port
from tests.cluster.processes import python

# It does not wait for more hosts before it grows.
HASTY_FNPAR = python("""
    from fnpar.cli.main import main
    from fnpar.cluster.launcher import referee
    referee._GATHER_SECONDS = 0.1
    sys.exit(main(sys.argv[1:]))
""")
# Counts steps on one process, without JAX, and ends once it has two.
COUNTS = python("""
    from pathlib import Path
    from fnpar.cluster import notes, preemption
    size, saved = int(os.environ["FNPAR_PROCESSES"]), Path("saved")
    notes.declare_replicas(2, devices=size)
    if size == 2:
        sys.exit(print("both at", saved.read_text()))
    for step, saves in enumerate([sys.argv[1] == "saves", *[True] * 99999]):
        step == 1 and ready()
        if preemption.is_stop_due(step, saves=saves):
            saved.write_text(str(step))
            print("saved", step)
            sys.argv[2:] and signal.raise_signal(signal.SIGTERM)
            sys.exit(preemption.heed())
        time.sleep(0.02)
""")


@pytest.fixture
def pair(start):
    """Starts a job on node 0 alone, and then its late second host."""

    def launch(*command):
        place = f"-n 1 --nodes 2 --coordinator 127.0.0.1:{free_port()} --node-rank"
        options = "--min-processes 1 --max-restarts 0 --log-dir logs"
        arguments = "launch", *f"{place} 0 {options}".split(), "--", *command
        first = start(*HASTY_FNPAR, *arguments, env={"FNPAR_JOIN_TIMEOUT": 1})
        first.expect("ready")
        return first, start.launch(f"{place} 1", *command, env={"FNPAR_JOIN_TIMEOUT": 300})

    return launch


def test_a_job_saves_for_a_late_host(pair, tmp_path):
    first, second = pair(*COUNTS, "saves")
    assert second.exits_with(0).find(r"both at (\d+)") == first.exits_with(0).find(r"saved (\d+)")
    assert "Going on with 2 processes" in first.output
    assert [path.name for path in (tmp_path / "logs").iterdir()] == ["rank-0.log"]


@pytest.mark.slow
def test_a_signal_during_the_pause_still_stops_the_job(pair):
    for launcher in pair(*COUNTS, "saves", "and is stopped"):
        assert "both" not in launcher.exits_with(143).output


@pytest.mark.slow
def test_a_program_with_steps_that_it_cannot_resume_is_never_paused(pair):
    first, second = pair(*COUNTS, "loses its first step")
    second.expect("Keeping node 1 spare")
    assert "saved" not in first.output


OWN_LOOP = python("""
    import fnpar, numpy as np, optax
    del os.environ["FNPAR_JOIN_TIMEOUT"]  # It is for the launcher.
    fnpar.init()
    strategy = fnpar.strategies.mean(optax.sgd(1))
    state = fnpar.TrainState.create(np.zeros(1, "f4"), strategy, replicas=2)
    step = fnpar.parallelize(lambda state, x: (state.apply_gradients(-x), {}))
    with fnpar.Checkpointer("checkpoints") as checkpoints:
        state = checkpoints.restore(state)
        first = int(state.step)
        if sys.argv[1] == "fit without a folder":
            data = np.ones(64, "f4")
            slowly = [lambda report: report.step == 2 and ready(), lambda _: time.sleep(0.05)]
            fnpar.fit(step, state, data, batch_size_per_replica=1, steps=10**6, callbacks=slowly)
        for i in range(first, first + 3 if first else 10**6):
            state, _ = step(state, np.ones(2, "f4"))
            i == 2 and ready()
            if fnpar.should_stop(i):
                break
            time.sleep(0.05)
        checkpoints.save(state)
    print("from", first, "to", int(state.step), "with", int(np.asarray(state.params)[0]))
""")


@pytest.mark.slow
def test_a_loop_of_the_users_own_grows(pair):
    first, second = pair(*OWN_LOOP, "own loop")
    pattern = r"from (\d+) to (\d+) with (\d+)"
    before, after = ([*map(int, row)] for row in first.exits_with(0).find(pattern))
    step = before[1]
    assert (before, after) == ([0, step, step], [step, step + 3, step + 3])
    assert len(second.exits_with(0).find(pattern)) == 1


@pytest.mark.slow
def test_a_fit_that_saves_nothing_is_not_paused(pair):
    first, second = pair(*OWN_LOOP, "fit without a folder")
    second.expect("Keeping node 1 spare: the job grows only once")
    assert "Stopped" not in first.output
