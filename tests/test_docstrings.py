import doctest
import importlib
from pathlib import Path

import pytest

import fnpar

ROOT = Path(fnpar.__file__).parent
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
    for path in sorted(ROOT.rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_examples_in_docstrings(name):
    module = importlib.import_module(name)
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert "+SKIP" not in Path(module.__file__).read_text(encoding="utf-8")
    assert not failed
