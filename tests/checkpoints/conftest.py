import shutil

import pytest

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
