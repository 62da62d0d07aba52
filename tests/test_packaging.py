"""Real installations, each into an empty environment that borrows this one's dependencies."""

import json
import os
import shutil
import site
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

import fnpar

ROOT = Path(__file__).parents[1]
PACKAGED = ("fnpar", "configs", "CMakeLists.txt", "pyproject.toml", "README.md", "LICENSE")

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


def run(*command, cwd, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment |= {"FNPAR_CUDA": "OFF", "JAX_PLATFORMS": "cpu", "PIP_NO_INDEX": "1", **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    for name in (*PACKAGED, ".gitignore"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    return folder


def install(requirement, folder, **variables):
    """Returns the installed `fnpar` command, and what the installer printed."""
    venv.create(folder / "venv", symlinks=True)
    (packages,) = folder.glob("venv/lib/python*/site-packages")
    # The .pth files in these folders stay unread, and with them any editable fnpar.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    options = ["-v", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"]
    pip = [folder / "venv/bin/python", "-m", "pip", "install"]
    return folder / "venv/bin/fnpar", run(*pip, *options, requirement, cwd=folder, **variables)


def build_sdist(source):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-x", cwd=source)
    return source / "dist" / f"fnpar-{fnpar.__version__}.tar.gz"


def trained_kernel(command, folder):
    run(command, "train", "digits", "--set", "run.steps=2", "--out", "run", cwd=folder)
    return json.loads((folder / "run" / "summary.json").read_text())["kernel"]


@needs_compiler
def test_a_wheel_built_from_the_sdist_trains_outside_the_checkout(source, tmp_path):
    with tarfile.open(build_sdist(source)) as archive:
        archive.extractall(tmp_path, filter="data")
    unpacked = tmp_path / f"fnpar-{fnpar.__version__}"
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-x", cwd=unpacked)
    wheel = Path(shutil.move(next(unpacked.glob("dist/*.whl")), tmp_path))
    shutil.rmtree(source)
    shutil.rmtree(unpacked)

    assert wheel.name.startswith(f"fnpar-{fnpar.__version__}-py3-none-")
    with zipfile.ZipFile(wheel) as archive:
        configs = {f"fnpar/configs/{path.name}" for path in ROOT.glob("configs/*.toml")}
        others = ("py.typed", "data/digits.txt", "reporting/templates/page.html")
        others += ("cluster/launcher/site/sitecustomize.py",)
        assert {*configs, *(f"fnpar/{name}" for name in others)} <= set(archive.namelist())
    command, _ = install(wheel, tmp_path)
    assert trained_kernel(command, tmp_path) == "native"


@pytest.mark.slow
def test_the_examples_pass_the_type_checker_against_an_installation(source, tmp_path):
    """The two mistakes show that it does see the types."""
    install(build_sdist(source), tmp_path, CXX=str(tmp_path / "no-compiler"))
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    mistakes = ["fnpar.init(cpu_devices='2')  # type: ignore", "fnpar.paralelize  # type: ignore"]
    (examples / "probe.py").write_text("\n".join(["import fnpar", *mistakes]))
    mypy = [sys.executable, "-m", "mypy", "--python-executable", tmp_path / "venv/bin/python"]
    options = ["--ignore-missing-imports", "--check-untyped-defs", "--warn-unused-ignores"]
    run(*mypy, *options, *examples.rglob("*.py"), cwd=tmp_path)


@pytest.mark.slow
@needs_compiler
def test_a_git_url_installs_and_a_broken_nvcc_costs_only_the_cuda_kernel(source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *arguments, cwd=source)
    broken = {"FNPAR_CUDA": "ON", "CUDACXX": shutil.which("false")}
    command, log = install(f"git+{source.as_uri()}", tmp_path, **broken)
    assert "nvcc failed" in log
    assert "native, vector path" in run(command, "check", cwd=tmp_path)


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(("newest", "chosen"), [(87, "nvidia/cu13"), (90, "toolkit")])
def test_a_toolkit_that_is_too_old_gives_way_to_the_downloaded_nvcc(newest, chosen, tmp_path):
    for folder, generation in {"toolkit": newest, "nvidia/cu13": 90}.items():
        (tmp_path / folder / "bin").mkdir(parents=True)
        (nvcc := tmp_path / folder / "bin/nvcc").write_text(f"#!/bin/sh\necho compute_{generation}")
        nvcc.chmod(0o755)
    path = f"{tmp_path}/toolkit/bin:{os.environ['PATH']}"
    configure = "cmake", "-LA", "-S", ROOT, "-B", "build", f"-DPython_EXECUTABLE={sys.executable}"
    log = run(*configure, cwd=tmp_path, FNPAR_CUDA="ON", PATH=path, PYTHONPATH=str(tmp_path))
    assert f"FNPAR_NVCC:FILEPATH={tmp_path}/{chosen}/bin/nvcc" in log


@pytest.mark.slow
def test_without_a_compiler_the_sdist_installs_the_portable_path_and_says_so(source, tmp_path):
    command, log = install(build_sdist(source), tmp_path, CXX=str(tmp_path / "no-compiler"))
    assert "portable path" in log
    report = run(command, "check", cwd=tmp_path)
    assert "xla (the portable path)" in report
    assert "install a C++17 compiler" in report
