import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "digit"], "did you mean digits?"),
        (["train", "digits", "--profile", "5:3"], "FIRST:LAST"),
        (["plan", "digits", "--devices", "0"], "above 0"),
        (["tune", "digits", "--seconds", "-1"], "above 0"),
        (["compare", "digits", "--out", ""], "--out is empty"),
    ],
)
def test_a_mistake_in_the_arguments(cli, arguments, message):
    code, _, errors = cli(*arguments)
    assert (code, message in errors) == (2, True), errors


def test_help_and_config_mistakes_need_no_jax(tmp_path):
    program = (
        "import sys; from fnpar.cli.main import main\n"
        "assert main(['train', 'digits', '--set', 'run.epoch=1']) == 2\n"
        "try: main(['--help'])\n"
        "finally: assert 'jax' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(command in done.stdout for command in ("train", "plan", "launch", "check"))


@pytest.mark.parametrize("command", ["train", "compare", "tune"])
def test_init_comes_before_jax_is_imported(command):
    program = (
        "import sys, fnpar; from fnpar.cli.main import main\n"
        "fnpar.init = lambda **options: sys.exit(f'JAX is loaded: {\"jax\" in sys.modules}')\n"
        f"main(['{command}', 'digits'])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr == "JAX is loaded: False\n"
