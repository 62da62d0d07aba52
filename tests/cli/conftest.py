import sys

import jax
import pytest

import fnpar
from fnpar.cli.main import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in an empty folder; gives its code, output and errors."""
    devices = jax.devices()

    def init(cpu_devices, deterministic):
        monkeypatch.setattr(jax, "devices", lambda: devices[:cpu_devices])
        monkeypatch.setattr(jax, "device_count", lambda: cpu_devices)

    def run(*arguments, **settings):
        for key, value in settings.items():
            arguments += ("--set", f"{key.replace('__', '.')}={value}")
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as error:
            code = error.code
        return code, *capsys.readouterr()

    monkeypatch.setattr(fnpar, "init", init, raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    return run
