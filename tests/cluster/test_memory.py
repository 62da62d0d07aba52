import resource

import pytest

from fnpar import UsageError
from fnpar.cluster import memory


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/task", {"job/memory.max": "1000", "job/task/memory.max": "max"}),
        ("0::/as/the/host/sees/it", {"memory.max": "1000"}),
        ("4:memory:/a\n3:cpu:/b", {"memory/a/memory.limit_in_bytes": "1000", "b/memory.max": "1"}),
    ],
    ids=["slurm", "container", "version 1"],
)
def test_a_cgroups_limit_is_found(tmp_path, monkeypatch, own, files):
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    assert memory.host_limit() == (1000, "this process's cgroup")


def test_devices_whose_threads_could_not_start_are_refused(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (2**32, -1))
    memory.require_room_for_devices(64)
    with pytest.raises(UsageError, match=r"65 CPU devices .* ulimit -v allows; use at most 64"):
        memory.require_room_for_devices(65)
