"""Porting a Flax and Optax script takes ten lines or fewer."""

import difflib

from tests.test_examples import EXAMPLES, last_accuracy, python


def test_the_port_touches_at_most_ten_lines():
    before, after = (
        (EXAMPLES / "port" / name).read_text().splitlines() for name in ("before.py", "after.py")
    )
    changes = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    touched = sum(max(j - i, n - m) for kind, i, j, m, n in changes if kind != "equal")
    assert 0 < touched <= 10
    assert not any("import" in line and "fnpar" in line for line in before)


def test_the_ported_script_learns(tmp_path):
    assert last_accuracy(python(EXAMPLES / "port/after.py", cwd=tmp_path)) > 0.95
