"""A job of two real processes."""

import subprocess
import sys
from pathlib import Path


def on_two_ranks(module, folder):
    """Runs `python -m module folder` under the launcher to a good end, and gives its output."""
    launch = "launch", "-n", "2", "--max-restarts", "0", "--"
    done = subprocess.run(
        [sys.executable, "-m", "fnpar", *launch, sys.executable, "-m", module, str(folder)],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
