"""The cases of a sweep that only `make test-all` runs. Each kind keeps one case outside them."""

import pytest


def slow(*cases):
    """For `parametrize`. A tuple is one case's arguments."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else (case,)), marks=pytest.mark.slow)
        for case in cases
    ]
