"""Real processes for tests: started, read as they run, and never left behind."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

from fnpar.cluster.addresses import free_port

PATIENCE = 240  # Seconds; only a failing test waits this long.
FNPAR = [sys.executable, "-m", "fnpar"]
WORKER = sys.executable, Path(__file__).with_name("worker.py")
MPIRUN = "mpirun -n 2 --oversubscribe --allow-run-as-root --bind-to none"
MPIRUN += " --mca oob_tcp_if_include lo"
_JOB_VARIABLES = ("FNPAR_", "OMPI_", "SLURM_", "TPU_", "KUBERNETES_", "JAX_NUM_", "CUDA_")


def wait_until(condition, describe=str):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting.\n{describe()}"
        time.sleep(0.01)
    return result


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False


class Process:
    """A command in a session of its own, with both output streams in `output`."""

    def __init__(self, command, folder, env=None):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_JOB_VARIABLES)}
        inherited |= {name: os.environ[name] for name in ("FNPAR_CACHE", "FNPAR_STANDBYS")}
        chosen = {"JAX_PLATFORMS": "cpu", "TMPDIR": folder, "PYTHONUNBUFFERED": 1}
        chosen |= {"FNPAR_SECRET_FILE": Path(folder, "private/secret"), **(env or {})}
        self.popen = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=inherited | {k: str(v) for k, v in chosen.items() if v is not None},
            start_new_session=True,
        )
        self.output = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.popen.stdout as stream:
            for line in stream:
                self.output += line.decode(errors="replace")

    def find(self, pattern):
        return re.findall(pattern, self.output)

    def expect(self, pattern, count=1):
        """Waits for `count` matches, and returns all so far."""
        wait_until(
            lambda: not self._reader.is_alive() or len(self.find(pattern)) >= count,
            lambda: self.output,
        )
        assert len(self.find(pattern)) >= count, self.output
        return self.find(pattern)

    def pids(self, count):
        """The latest process id of each rank, from `count` lines such as "[rank 1] ready 4711"."""
        found = self.expect(r"\[rank (\d+)\] .*ready (\d+)", count)
        return {int(rank): int(pid) for rank, pid in found}

    def signal(self, number):
        self.popen.send_signal(number)

    def exits_with(self, *codes):
        wait_until(lambda: self.popen.poll() is not None, lambda: self.output)
        self._reader.join(PATIENCE)
        assert self.popen.returncode in codes, f"Exit {self.popen.returncode}\n{self.output}"
        return self

    def close(self):
        if self.popen.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.popen.pid, 9)
        self.popen.wait()
        self._reader.join(5)


class Starter:
    """Starts processes in one folder, and kills what is left of them when closed."""

    def __init__(self, folder, env):
        self.folder, self._env, self._started = folder, env, []

    def __call__(self, *command, env=None):
        self._started.append(Process(command, self.folder, self._env | (env or {})))
        return self._started[-1]

    def launch(self, options, *command, env=None):
        return self(*FNPAR, "launch", *options.split(), "--", *command, env=env)

    def by_hand(self, *command, env=None):
        """Two ranks with no launcher to end them, as under a scheduler that does not."""
        job = {"FNPAR_PROCESSES": 2, "FNPAR_COORDINATOR": f"127.0.0.1:{free_port()}", **(env or {})}
        return [self(*command, env=job | {"FNPAR_RANK": rank}) for rank in range(2)]

    def close(self):
        for process in self._started:
            process.close()


def python(source):
    """A command that runs `source`, which can use the names of this prelude."""
    prelude = """
        import os, signal, sys, time
        RANK = int(os.environ.get("FNPAR_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK", 0))
        RESTARTS = int(os.environ.get("FNPAR_RESTARTS", 0))
        def ready(): os.write(1, b"ready %d\\n" % os.getpid())
        def wait_for(file):
            while not os.path.exists(file): time.sleep(0.01)
    """
    return sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(source)
