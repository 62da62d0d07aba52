"""Choosing Gloo's address, against mocks of what a later JAX might do. No socket is opened."""

import sys
from types import SimpleNamespace

import jaxlib
import pytest
from jaxlib import _jax

from fnpar import UsageError, _compat

NAME = "make_gloo_tcp_collectives"


def make_today(distributed_client, hostname=None, interface=None):
    return hostname


def start_today():
    try:
        return getattr(_jax, NAME)(distributed_client="client")
    except TypeError as error:
        raise RuntimeError("Unable to initialize backend 'cpu'") from error


@pytest.fixture
def start_with(monkeypatch):
    """Starts a mock JAX, checks that jaxlib is as it was, and gives what `devices` returned."""

    def start(make=make_today, devices=start_today, **options):
        results = []
        values = {"jax_platforms": None, "jax_cpu_collectives_implementation": "gloo", **options}
        mock = SimpleNamespace(
            __version__="9.9",
            config=SimpleNamespace(values=values),
            devices=lambda: results.append(devices()),
        )
        monkeypatch.setattr(_compat, "jax", mock)
        monkeypatch.setattr(_jax, NAME, make) if make else monkeypatch.delattr(_jax, NAME)
        try:
            _compat.start_backends(gloo_host="127.0.0.1")
        finally:
            assert getattr(_jax, NAME, None) is make
        return results

    return start


def never():
    pytest.fail("A back end was started, and would listen wherever it likes.")


@pytest.mark.parametrize("devices", [start_today, lambda: getattr(_jax, NAME)("c", hostname=None)])
def test_gloo_is_given_the_host(start_with, devices):
    assert start_with(devices=devices) == ["127.0.0.1"]


@pytest.mark.parametrize(
    "change",
    [
        {"make": None, "devices": never},
        {"make": lambda distributed_client, address=None: never()},
        {"devices": lambda: getattr(_jax, NAME)("client", "some host")},
        {"devices": lambda: "started without it"},
    ],
    ids=["name gone", "argument renamed", "argument given", "never called"],
)
def test_a_jaxlib_that_cannot_be_told_is_refused(start_with, change):
    with pytest.raises(UsageError, match=r"JAX 9.9 cannot .* on 127.0.0.1 alone .* Upgrade fnpar"):
        start_with(**change)


def test_a_jaxlib_without_the_module_is_refused(start_with, monkeypatch):
    monkeypatch.delattr(jaxlib, "_jax")
    monkeypatch.setitem(sys.modules, "jaxlib._jax", None)
    with pytest.raises(UsageError, match="cannot be made to listen"):
        start_with(devices=never)


@pytest.mark.parametrize(
    "option", [{"jax_platforms": "cuda"}, {"jax_cpu_collectives_implementation": "mpi"}]
)
def test_a_job_without_gloo_needs_nothing_of_jaxlib(start_with, option):
    assert start_with(make=None, devices=lambda: "started", **option) == ["started"]


def test_another_failure_is_passed_on(start_with):
    with pytest.raises(ZeroDivisionError):
        start_with(devices=lambda: 1 / 0)
