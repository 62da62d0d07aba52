import os

import pytest

from fnpar.cli.outputs import replacing


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "out.csv"
    path.write_bytes(b"earlier")
    usual_mode = path.stat().st_mode

    def write(*pieces):
        with replacing(path) as file:
            file.writelines(pieces)

    with pytest.raises(TypeError):
        write(b"half", None)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["out.csv"], b"earlier")
    write(b"new")
    assert (os.listdir(tmp_path), path.read_bytes()) == (["out.csv"], b"new")
    assert path.stat().st_mode == usual_mode
