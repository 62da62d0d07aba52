"""The manual's code runs, its commands and configs are valid, and its links lead somewhere."""

import re
import shlex
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnpar
from fnpar.cli.main import _parser
from fnpar.cluster import preemption
from fnpar.experiments.building import build_strategy, resolve
from fnpar.experiments.comparing import sweep
from fnpar.experiments.config import find_config, parse_config, read_tables, shipped_configs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [code for language, code in found if language in languages]


def pages_with(*languages):
    pages = [page for page in PAGES if blocks(page, *languages)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def the_readers_own():
    """What the pages leave to the reader: a model, its loss, and data."""

    def init_params(key):
        up, down = jax.random.normal(key, (2, 4, 4))
        return {"up": up, "down": down, "gain": jnp.ones(4)}

    def loss_fn(params, batch, key):
        return jnp.square(batch["x"] @ params["up"] @ params["down"] * params["gain"]).mean() / 99

    def batch_at(step):
        return {"x": np.ones((128, 4), np.float32), "mask": np.ones(128, bool)}

    @fnpar.parallelize
    def train_step(state, batch):
        return state.apply_gradients(jax.grad(loss_fn)(state.params, batch, state.key)), {}

    params = init_params(jax.random.key(0))
    return {"jax": jax, "optax": optax, "fnpar": fnpar, **locals()}


@pages_with("python")
def test_the_code_runs(page, tmp_path, monkeypatch):
    devices = jax.devices()[: 8 if page.stem == "large-models" else 2]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(jax, "device_count", lambda: len(devices))
    monkeypatch.setattr(jax, "local_device_count", lambda: len(devices))
    monkeypatch.setattr(fnpar, "init", lambda **options: None, raising=False)
    monkeypatch.chdir(tmp_path)
    namespace = the_readers_own()
    with preemption.catching():  # Or `should_stop` would keep this process's signals.
        for number, code in enumerate(blocks(page, "python"), 1):
            exec(compile(code, f"{page.name}, block {number}", "exec"), namespace)


def check(tables):
    config = parse_config(tables)
    for trial in sweep.trials(resolve(config, devices=1, epoch_size=10**6)):
        assert build_strategy(trial.config).name


@pages_with("toml")
def test_the_configs_are_valid(page):
    for code in blocks(page, "toml"):
        check(read_tables(find_config("digits")) | tomllib.loads(code))


@pages_with("sh", "console")
def test_the_commands_are_valid(page):
    for line in "".join(blocks(page, "sh", "console")).splitlines():
        if re.match(r"(\$ )?fnpar [a-z]+( |$)", line) and "COMMAND" not in line:
            words = shlex.split(line.removeprefix("$ "), comments=True)
            args = _parser().parse_args(words[1:])
            if getattr(args, "config", None) in shipped_configs():
                parse_config(read_tables(find_config(args.config), args.overrides))
            else:
                assert getattr(args, "config", ".toml").endswith(".toml")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https:)([^) ]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []
