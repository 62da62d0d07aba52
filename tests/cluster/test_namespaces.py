"""A job on two hosts that are network namespaces, with no route to anywhere else."""

import json
import shutil
import signal

import pytest

from tests.cluster.processes import FNPAR, python

pytestmark = pytest.mark.slow

STEPS = 1000
# The mean of two replicas, and a model that works on each element alone, round alike at any size.
TRAIN = python(f"""
    import fnpar
    fnpar.init(stall_timeout=120)
    import jax, numpy as np, optax

    @fnpar.parallelize
    def step(state, batch):
        error = state.params - batch[0]
        return state.apply_gradients(error), {{"error": error[0]}}

    def pace(report):
        if not os.path.exists("hurry"):
            time.sleep(0.1)
        if report.step % 10 == 0 and not os.path.exists("hurry"):
            print("training on", jax.process_count())

    strategy = fnpar.strategies.mean(optax.sgd(2**-14, momentum=0.5))
    state = fnpar.TrainState.create(np.zeros(8, "f4"), strategy, replicas=2)
    data = np.random.default_rng(0).normal(size=(1000, 8)).astype("f4")
    options = dict(batch_size_per_replica=1, steps={STEPS}, callbacks=[pace], progress=True)
    state = fnpar.fit(step, state, data, directory=sys.argv[1], checkpoint_every=500, **options)
    print("bits", np.asarray(state.params).tobytes().hex())
""")


@pytest.fixture
def hosts(start, tmp_path):
    """A command prefix for each host. As on Debian, "head" is loopback to itself alone."""
    tools = map(shutil.which, ("ip", "ss", "unshare", "nsenter"))
    if not all(tools) or start("unshare", "--net", "--mount", "true").popen.wait():
        pytest.skip("needs iproute2, and root for network namespaces")
    pids = []
    for name, head in (("head", "127.0.1.1"), ("tail", "10.0.0.1")):
        (tmp_path / name).write_text(f"127.0.0.1 localhost\n{head} head\n")
        script = f"hostname {name} && mount --bind {name} /etc/hosts && echo up && exec sleep 3600"
        holder = start("unshare", "--net", "--uts", "--mount", "sh", "-c", script)
        holder.expect("up")
        pids.append(holder.popen.pid)
    hosts = [("nsenter", f"-t{pid}", "-n", "-u", "-m", f"--wdns={tmp_path}") for pid in pids]
    start(*hosts[0], *f"ip link add wire type veth peer wire netns {pids[1]}".split()).exits_with(0)
    for number, host in enumerate(hosts, 1):
        up = f"address add 10.0.0.{number}/24 dev wire", "link set lo up", "link set wire up"
        start(*host, "sh", "-ec", "; ".join(f"ip {command}" for command in up)).exits_with(0)
    return hosts


def test_a_job_shrinks_survives_a_kill_while_joining_and_grows(start, hosts, tmp_path):
    def launch(node):
        options = f"-n 1 --nodes 2 --node-rank {node} --coordinator head:29500"
        options += " --min-processes 1 --max-restarts 1"
        command = *FNPAR, "launch", *options.split(), "--", *TRAIN, "run"
        return start(*hosts[node], *command, env={"FNPAR_STALL_TIMEOUT": 5})

    first, second = launch(0), launch(1)
    first.expect("training on 2")
    sockets = start(*hosts[0], "ss", "--listening", "--tcp", "--numeric", "--no-header")
    listening = sockets.exits_with(0).find(r"LISTEN +\d+ +\d+ +(\S+):\d+")
    assert len(listening) == 3  # The launcher, JAX's coordinator and Gloo.
    assert set(listening) <= {"10.0.0.1", "[::ffff:10.0.0.1]"}

    second.signal(signal.SIGKILL)
    first.expect(r"(?s)Restart 1 of 1, with 1 process.*training on 1")

    second = launch(1)
    first.expect("Going on with 2 processes")
    second.signal(signal.SIGKILL)
    first.expect(r"(?s)The join of node 1 has failed.*training on 1")

    second = launch(1)
    first.expect(r"(?s)has failed.*Going on with 2 processes.*training on 2")
    (tmp_path / "hurry").touch()
    bits = [launcher.exits_with(0).find(r"bits (\w+)") for launcher in (first, second)]

    saved = first.find(r"Stopped at step (\d+), which is saved")
    assert len(saved) == 2
    assert first.find(r"Resuming at step (\d+)")[-2:] == saved
    assert bits == [start(*TRAIN, "calm").exits_with(0).find(r"bits (\w+)")] * 2
    log = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert [record["step"] for record in log] == list(range(1, STEPS + 1))
