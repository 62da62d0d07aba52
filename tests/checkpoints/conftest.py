import shutil

import pytest

from fnpar.checkpoints import arrays
from tests.checkpoints.support import save_steps


@pytest.fixture(scope="session")
def saved_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    save_steps(folder, 1, 2, 3)
    return folder


@pytest.fixture
def folder(saved_once, tmp_path):
    """A folder of this test's own, with steps 1, 2 and 3."""
    return shutil.copytree(saved_once, tmp_path / "checkpoints")


@pytest.fixture(params=["cpu", "accelerator"])
def either_device(request, monkeypatch):
    """The second has CPUs treated as devices with memory of their own."""
    monkeypatch.setattr(arrays.reading, "_has_own_memory", lambda _: request.param != "cpu")
