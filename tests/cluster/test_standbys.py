"""Restarts through processes that have done their imports."""

import contextlib
import json
import os
import signal
import sys
import textwrap
import time

import psutil
import pytest

from tests.cluster.processes import is_alive, wait_until

ON = {"FNPAR_STANDBYS": 1}
# Tells how it was started, trains on request, and ends as the file `end` says.
SCRIPT = """
    import json, os, signal, sys, time
    print("first line", "jax" in sys.modules)
    restarts = int(os.environ["FNPAR_RESTARTS"])
    {before}
    loaded = "numpy" in sys.modules
    import jax
    os.environ["JAX_DEBUG_NANS"] = "1"  # Too late.
    from fnpar.cluster import notes
    print("facts", json.dumps({{
        "argv": sys.argv, "name": __name__, "file": __file__, "path": sys.path,
        "flags": str(sys.flags), "main": sys.modules["__main__"].__dict__ is globals(),
        "env": {{k: v for k, v in os.environ.items() if k not in ("FNPAR_RESTARTS", "FNPAR_NOTES",
            "FNPAR_COORDINATOR", "FNPAR_STANDBYS")}},
        "signals": [str(signal.getsignal(n)) for n in (2, 13, 15)], "input": sys.stdin.read(),
        "x64": jax.config.jax_enable_x64, "nans": jax.config.jax_debug_nans,
        "devices": jax.device_count(), "own site": getattr(sys, "own_site", None),
    }}))
    print("loaded", loaded, "ready", os.getpid())
    while not os.path.exists(f"train{{restarts}}"):
        if os.path.exists("end"):
            raise KeyError("the end")
        time.sleep(0.01)
    notes.declare_training()
    time.sleep(600)
"""
SETTINGS = """
os.environ["JAX_ENABLE_X64"] = "1"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=3"
sys.path.append("extra")
"""


def write_script(folder, before=SETTINGS):
    (folder / "job.py").write_text(textwrap.dedent(SCRIPT).format(before=before))


def others(job, rank):
    """The launcher's other children that run the script."""
    found = []
    for child in psutil.Process(job.popen.pid).children():
        with contextlib.suppress(psutil.Error):
            words = " ".join(child.cmdline())
            if child.pid != rank and " job" in words and " launch " not in words:
                found.append(child)
    return found


def train_until_standby(job, folder, attempt):
    """The ids of the rank and of its standby."""
    rank = job.pids(attempt + 1)[0]
    time.sleep(0.6)
    assert not others(job, rank)
    (folder / f"train{attempt}").touch()
    (standby,) = wait_until(lambda: others(job, rank))
    return rank, standby.pid


@pytest.mark.parametrize(
    "form", [["-u", "job.py"], pytest.param(["-X", "utf8", "-m", "job"], marks=pytest.mark.slow)]
)
def test_a_standby_runs_a_script_as_if_it_had_started_afresh(start, tmp_path, form):
    write_script(tmp_path)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.own_site = True")
    env = {"PYTHONPATH": os.pathsep.join(filter(None, ["site", os.getenv("PYTHONPATH")]))}
    command = sys.executable, *form, "a b", "-n"
    job = start.launch("-n 1 --max-restarts 1 --log-dir logs", *command, env=env | ON)
    rank, standby = train_until_standby(job, tmp_path, 0)
    os.kill(rank, signal.SIGKILL)
    assert job.pids(2)[0] == standby
    (tmp_path / "end").touch()
    job.exits_with(1)
    (tmp_path / "train0").unlink()
    plain = start.launch("-n 1 --max-restarts 0", *command, env=env).exits_with(1)

    (expected,) = map(json.loads, plain.find("facts (.*)"))
    assert list(map(json.loads, job.find("facts (.*)"))) == [expected] * 2
    assert [expected[x] for x in ("x64", "nans", "devices", "own site")] == [True, False, 3, True]
    assert job.find(r"first line (\w+)") == ["False"] * 2
    assert job.find(r"loaded (\w+)") == ["False", "True"]
    traceback = r"\] (Traceback.*|  .*|KeyError.*)"  # Standard output may come in between.
    assert job.find(traceback) == plain.find(traceback) != []
    assert f"process {standby} ---" in (tmp_path / "logs/rank-0.log").read_text()


@pytest.mark.slow
def test_a_dead_standby_does_no_harm_and_none_outlives_the_launcher(start, tmp_path):
    write_script(tmp_path, before="")
    job = start.launch("-n 1 --max-restarts 1", sys.executable, "job.py", env=ON)
    rank, standby = train_until_standby(job, tmp_path, 0)
    os.kill(standby, signal.SIGKILL)
    wait_until(lambda: not is_alive(standby))
    os.kill(rank, signal.SIGKILL)
    pids = train_until_standby(job, tmp_path, 1)
    job.signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, pids)))


@pytest.mark.slow
def test_a_script_whose_variables_change_starts_afresh(start, tmp_path):
    write_script(tmp_path, before='os.environ["JAX_ENABLE_X64"] = str(restarts)')
    job = start.launch("-n 1", sys.executable, "job.py", env=ON)
    os.kill(train_until_standby(job, tmp_path, 0)[0], signal.SIGKILL)
    rank = job.pids(2)[0]
    assert [json.loads(facts)["x64"] for facts in job.find("facts (.*)")] == [False, True]
    (tmp_path / "train1").touch()
    time.sleep(1)
    assert not others(job, rank)


@pytest.mark.slow
@pytest.mark.parametrize(
    "before",
    [
        "import importlib.util; importlib.util.find_spec('jax')" + SETTINGS,
        "from fnpar import rules" + SETTINGS,
        "import fnpar; fnpar.TrainState" + SETTINGS,
        "import tempfile; sys.path.append(tempfile.mkdtemp())",
    ],
    ids=["asks for jax", "through a package", "through a name", "temporary path"],
)
def test_a_script_that_imports_alike_each_time_runs_no_line_twice(start, tmp_path, before):
    write_script(tmp_path, before)
    job = start.launch("-n 1", sys.executable, "job.py", env=ON)
    os.kill(train_until_standby(job, tmp_path, 0)[0], signal.SIGKILL)
    job.pids(2)
    assert len(job.find("first line")) == 2, job.output
    assert job.find(r"loaded (\w+)")[1] == "True"
    first, second = (json.loads(facts) | {"path": None} for facts in job.find("facts (.*)"))
    assert first == second


@pytest.mark.slow
def test_a_restart_runs_the_script_and_the_libraries_as_they_are_by_then(start, tmp_path):
    library = "print('library', {!r}); open('imports', 'a').write('.')"
    (tmp_path / "optax.py").write_text(library.format("old"))
    write_script(tmp_path, before="import jax, optax; print('script old')")
    job = start.launch("-n 1", sys.executable, "job.py", env=ON)
    rank, standby = train_until_standby(job, tmp_path, 0)
    wait_until(lambda: (tmp_path / "imports").read_text() == "..")
    wait_until(lambda: psutil.Process(standby).cpu_percent(0.5) == 0)
    (tmp_path / "optax.py").write_text(library.format("newer"))
    write_script(tmp_path, before="import jax, optax; print('script newer')")
    os.kill(rank, signal.SIGKILL)
    job.pids(2)
    assert job.find(r"script (\w+)") == ["old", "newer"]
    assert job.find(r"library (\w+)")[-1] == "newer"
    assert len(job.find("first line")) == 2


@pytest.mark.slow
def test_a_standby_whose_imports_fail_starts_the_script_all_the_same(start, tmp_path):
    (tmp_path / "optax.py").write_text("import os; os.environ['FNPAR_RANK']")
    write_script(tmp_path, before="import optax")
    job = start.launch("-n 1", sys.executable, "job.py", env=ON)
    rank, standby = train_until_standby(job, tmp_path, 0)
    os.kill(standby, signal.SIGSTOP)
    os.kill(rank, signal.SIGKILL)
    assert job.pids(2)[0] == standby
    assert job.find(r"loaded (\w+)") == ["False"] * 2
    job.signal(signal.SIGTERM)
    assert "Traceback" not in job.exits_with(143).output


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [("sh", "-c", f"exec {sys.executable} job.py"), (sys.executable, "-uE", "job.py")],
    ids=["shell", "no variables"],
)
def test_other_commands_get_no_standby(start, tmp_path, command):
    write_script(tmp_path, before="")
    (tmp_path / "train0").touch()
    job = start.launch("-n 1", *command, env=ON)
    rank = job.pids(1)[0]
    time.sleep(1)
    assert not others(job, rank)
