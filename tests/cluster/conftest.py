import contextlib

import pytest

from tests.cluster.processes import Starter


@pytest.fixture
def start(tmp_path):
    with contextlib.closing(Starter(tmp_path)) as starter:
        yield starter
