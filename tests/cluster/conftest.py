import contextlib
import os

import pytest

from tests.cluster.processes import Starter


@pytest.fixture(scope="session")
def bytecode(tmp_path_factory):
    """Where bytecode may not be written beside its source, each child would compile JAX anew."""
    if not os.environ.get("PYTHONDONTWRITEBYTECODE"):
        return {}
    folder = os.environ.get("PYTHONPYCACHEPREFIX") or tmp_path_factory.mktemp("bytecode")
    return {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}


@pytest.fixture
def start(tmp_path, bytecode):
    with contextlib.closing(Starter(tmp_path, bytecode)) as starter:
        yield starter
