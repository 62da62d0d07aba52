"""How the driver and its workers talk: a contender's name in, a line of JSON out."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import time

MARK = "@@ "
SECONDS_A_TURN = 0.15


def serve(runs, facts, *, pids, before=None, read=sys.stdin.readline, quiet=False):
    """The worker's side. A turn's first call, which refills the caches, is not timed."""

    def say(message):
        if not quiet:
            print(MARK + json.dumps(message), flush=True)

    def timed(name):
        if before:
            before()
        start = time.perf_counter()
        runs[name]()
        return time.perf_counter() - start

    say({"facts": facts, "pids": pids})
    while line := read():
        name, calls = json.loads(line)
        times = [timed(name) for _ in range(1 + calls)][1:]
        say({"times": times, "resident": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss})


class Worker:
    """The driver's side of one job. It is kept stopped between turns: Horovod polls when idle."""

    def __init__(self, commands):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._processes = [
            subprocess.Popen(command, env=os.environ | env, **pipes) for command, env in commands
        ]
        self._pids = []

    def __enter__(self):
        try:
            hellos = self._replies()
        except BaseException:
            self.__exit__()
            raise
        self.facts = hellos[0]["facts"]
        self._pids = [pid for hello in hellos for pid in hello["pids"]]
        self._signal(signal.SIGSTOP)
        return self

    def __exit__(self, *_):
        self._signal(signal.SIGCONT)
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
        for process in self._processes:
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.terminate()

    def turn(self, name):
        """Times one contender for a fraction of a second, or at least twice."""
        facts = self.facts[name]
        times = facts.setdefault("times", [])
        calls = min(50, max(2, int(SECONDS_A_TURN / times[-1]))) if times else 2
        self._signal(signal.SIGCONT)
        for process in self._processes:
            print(json.dumps([name, calls]), file=process.stdin, flush=True)
        reply = self._replies()[0]
        self._signal(signal.SIGSTOP)
        times += reply["times"]
        facts["resident"] = reply["resident"]

    def _replies(self):
        replies = []
        for process in self._processes:
            line = next((line for line in process.stdout if line.startswith(MARK)), None)
            if line is None:
                raise SystemExit(f"{process.args} ended with {process.wait()}.")
            replies.append(json.loads(line.removeprefix(MARK)))
        return replies

    def _signal(self, number):
        for pid in self._pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
