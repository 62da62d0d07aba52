"""One rank's watchdog, in this process, beside a mock of the other rank and the coordinator."""

import contextlib
import queue
import threading
from types import SimpleNamespace

import jax
import pytest

from fnpar.cluster import exits, watchdog
from fnpar.cluster.job import Job
from fnpar.cluster.session import Progress, session


@pytest.fixture
def first_verdict(monkeypatch):
    verdicts = queue.SimpleQueue()
    monkeypatch.setattr(exits, "abort", verdicts.put)
    monkeypatch.setattr(exits, "end_if_failed", lambda: None)
    monkeypatch.setattr(watchdog, "_excuse_compilations", lambda: None)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(session, "progress", Progress())
    monkeypatch.setattr(Job, "interval", 0.01)

    def watch(job):
        with contextlib.closing(job):
            watchdog.start(job, timeout=0.1)
            return verdicts.get(timeout=60)

    return watch


def test_a_frozen_rank_0_is_named_though_no_request_to_it_returns(first_verdict):
    closed = threading.Event()

    def frozen(*arguments, **options):
        closed.wait()
        raise RuntimeError("UNAVAILABLE")

    verdict = first_verdict(Job(SimpleNamespace(key_value_set=frozen), 1, 2, closed))
    assert verdict.blamed == [0]
    assert verdict.cause.startswith("No sign of life from rank 0 for 0.1 s")


def test_rank_0_names_a_frozen_rank_and_tells_the_others(first_verdict):
    store = {}
    client = SimpleNamespace(
        key_value_set=lambda key, value, allow_overwrite: store.update({key: value}),
        key_value_dir_get=lambda start: [x for x in store.items() if x[0].startswith(start)],
    )
    assert first_verdict(Job(client, 0, 2)).blamed == [1]
    assert "No sign of life from rank 1" in store["fnpar/verdict"]
