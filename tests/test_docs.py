"""The manual's programs and commands run, its configs are valid, and its site is whole."""

import csv
import html
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import jax
import pytest

from fnpar.cli.main import _parser, main
from fnpar.experiments.building import build_strategy, resolve
from fnpar.experiments.comparing import sweep
from fnpar.experiments.config import find_config, parse_config, read_tables, shipped_configs
from tests.promises import surface

ROOT = Path(__file__).parents[1]
README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    split = [shlex.split(line, comments=True) for line in lines]
    return [words[1:] for words in split if words[:1] == ["fnpar"]]


def pages_with(find):
    pages = [page for page in PAGES if find(page)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def run_blocks(page, namespace):
    for number, code in enumerate(blocks(page, "python"), 1):
        exec(compile(code, f"{page.relative_to(ROOT)}, block {number}", "exec"), namespace)
    return namespace


def follow_the_manual():
    """Runs in a new process, so that the tutorial's `fnpar.init` is the first use of JAX."""
    warnings.simplefilter("error", RuntimeWarning)
    warnings.simplefilter("error", UserWarning)
    tutorial = run_blocks(TUTORIAL, {})
    assert jax.device_count() == 2
    for words in commands(TUTORIAL):
        assert words[0] == "launch" or main(words) == 0, words
    run_blocks(README, {})
    for page in PAGES:
        if page not in (README, TUTORIAL) and blocks(page, "python"):
            run_blocks(page, tutorial | {"state": jax.tree.map(jax.numpy.copy, tutorial["state"])})


@pytest.fixture
def reader(tmp_path):
    """Runs a command where a reader of the tutorial would, and then checks what that left."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "train.py").write_text("\n".join(blocks(TUTORIAL, "python")))
    (tmp_path / "pets.toml").write_text(*blocks(TUTORIAL, "toml"))
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
    }
    env.pop("JAX_NUM_CPU_DEVICES", None)

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "first" in (tmp_path / "report.html").read_text()
        rows = csv.DictReader((tmp_path / "kinds.csv").read_text().splitlines())
        assert [row["prediction"] for row in rows] == ["cat", "dog", "rabbit"]

    return run


def test_the_programs_and_the_tutorials_commands_run(reader):
    reader(sys.executable, "-c", "from tests import test_docs; test_docs.follow_the_manual()")


@pytest.mark.slow
def test_the_whole_tutorial_runs_in_a_shell(reader, tmp_path):
    reader("sh", "-ec", "".join(blocks(TUTORIAL, "sh")))
    assert '"processes": 2' in (tmp_path / "runs/first/events.jsonl").read_text()


@pages_with(lambda page: blocks(page, "toml"))
def test_the_configs_are_valid(page):
    for code in blocks(page, "toml"):
        config = parse_config(read_tables(find_config("digits")) | tomllib.loads(code))
        for trial in sweep.trials(resolve(config, devices=1, epoch_size=10**6)):
            assert build_strategy(trial.config).name


@pages_with(commands)
def test_the_commands_are_valid(page):
    for words in commands(page):
        args = _parser().parse_args(words)
        if getattr(args, "config", None) in shipped_configs():
            parse_config(read_tables(find_config(args.config), args.overrides))
        else:
            assert getattr(args, "config", ".toml").endswith(".toml")


def test_the_readme_lists_every_page():
    readme = README.read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def build_with_fault(folder, page, fault, named):
    """Builds a copy of the manual, which must fail for the added fault and for nothing else."""
    for entry in ROOT.iterdir():
        if entry.name == "docs":
            shutil.copytree(entry, folder / "docs")
        elif entry.is_file():
            shutil.copy(entry, folder)
        else:
            (folder / entry.name).symlink_to(entry)
    with (folder / page).open("a") as file:
        file.write(f"\n{fault}\n")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder / "site"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode != 0
    complaints = re.findall(r"^(?:WARNING|ERROR).*", done.stderr, re.MULTILINE)
    assert complaints, done.stderr
    assert [line for line in complaints if named not in line and "Error reading" not in line] == []


@pytest.mark.slow
def test_a_broken_anchor_fails_the_build_and_the_reference_has_all_that_is_promised(tmp_path):
    """One build serves both, since MkDocs writes the whole site before it fails on a warning."""
    build_with_fault(tmp_path, "docs/tutorial.md", "[a](performance.md#nothing)", "#nothing")
    site = {page.stem: page.read_text() for page in tmp_path.glob("site/reference/*.html")}
    text = {name: html.unescape(re.sub("<[^>]*>", "", page)) for name, page in site.items()}
    api = site["training"] + site["strategies"] + site["data"] + site["sparse"]
    promised = list(surface.lines())
    anchors = set(re.findall(r'id="(fnpar\.[\w.]+)"', api))
    assert [name for name, _ in surface.names() if name not in anchors] == []
    for name, _ in surface.names():
        members = {line.split(".")[-1] for line in promised if re.fullmatch(rf"{name}\.\w+", line)}
        section = api.partition(f'id="{name}"')[2].partition("<h3")[0]
        assert members - set(re.findall(r"\w+", re.sub("<[^>]*>", " ", section))) == set(), name
    internal = {(kind, member) for kind, names in surface.INTERNAL.items() for member in names}
    assert [name for name in anchors if tuple(name.split(".")[-2:]) in internal] == []
    assert "language-pycon" in api
    assert "<blockquote" not in api

    homes = {
        r"\$ fnpar (?:\w+ )?([-\w]+)": "commands",
        r"config (?:\w+\.)+(\w+)": "config",
        r"shipped (\w+)": "config",
        r"variable (\w+)": "environment",
    }
    for pattern, page in homes.items():
        words = {found[1] for line in promised if (found := re.match(pattern, line))}
        assert words
        assert words - set(re.findall(r"[-\w]+", text[page])) == set()


FAULTS = {
    "page": ("docs/tutorial.md", "[a](guides/nothing.md)", "guides/nothing.md"),
    "file": ("docs/tutorial.md", "[a](../examples/nothing.py)", "examples/nothing.py"),
    "readme": ("README.md", "[a](docs/reference/training.md#fnpar.nothing)", "#fnpar.nothing"),
    "reference": ("docs/tutorial.md", "[a][fnpar.nothing]", "fnpar.nothing"),
    "name": ("docs/tutorial.md", "::: fnpar.nothing", "fnpar.nothing"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("page", "fault", "named"), FAULTS.values(), ids=FAULTS)
def test_a_broken_link_or_name_fails_the_build(page, fault, named, tmp_path):
    build_with_fault(tmp_path, page, fault, named)
