"""`fnpar.init(deterministic=True)`. What it does on a GPU cannot be seen here."""

import os
import subprocess
import sys

import jax
import pytest

import fnpar


def test_xla_takes_the_flags_beside_the_users_own():
    """It aborts at one that it does not know."""
    program = """
import os, fnpar, jax
fnpar.init(deterministic=True)
print(len(jax.devices()), jax.numpy.ones(2).sum(), os.environ["XLA_FLAGS"])
fnpar.init(deterministic=True)
"""
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=3", "JAX_PLATFORMS": "cpu"}
    said = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | flags, text=True
    )
    assert said.startswith("3 2.0 ")
    assert "--xla_gpu_deterministic_ops=true" in said


def test_it_is_refused_once_it_would_have_no_effect():
    jax.devices()
    with pytest.raises(fnpar.UsageError, match="before JAX starts"):
        fnpar.init(deterministic=True)
