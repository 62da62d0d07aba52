"""A program written against a release keeps working in every later one."""

import subprocess
import sys
from pathlib import Path

from tests.promises import surface

PINNED = Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_nothing_that_was_promised_has_changed():
    assert sorted(set(PINNED) - set(surface.lines())) == []


def test_nothing_is_public_by_accident():
    """An addition is promised for good. If it is meant, add its line to surface.txt."""
    assert sorted(set(surface.lines()) - set(PINNED)) == []


def test_help_waits_for_no_heavy_import():
    """Which is what keeps it under half a second."""
    command = [sys.executable, "-X", "importtime", "-m", "fnpar", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "fnpar.cli.main" in imported
    assert not imported & {"jax", "numpy", "pydantic", "rich", "etils"}
