"""Which of a point and a comma is a column's decimal mark."""

import numpy as np
import pytest

from fnpar import UsageError, data
from fnpar.data import describe, read_inputs


@pytest.fixture
def train(tmp_path):
    def train(content, **options):
        (path := tmp_path / "t.csv").write_text(content)
        return data.table(path=path, label="y", validation_path=path, **options)

    return train


def raw(inputs, dataset):
    features = dataset.preprocessing["features"]
    return inputs * [x["scale"] for x in features] + [x["mean"] for x in features]


POINTS = "a,b,y\n0.5,1.25,p\n2,3,q\n"
COMMAS = "a;b;y\n0,5;1.200,5;p\n2;3;q\n"
SHEET = 'a,b,y\n"0,5","1.200,5",p\n2,3,q\n'


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ('a,b,y\n"1,2",1.100,p\n3,2.300,q\n', [1.2, 1.1]),
        ('b,a,y\n1.100,"1,2",p\n0.5,3,q\n', [1.1, 1.2]),
        ("a;b;y\n1,2;1.100;p\n3;950;q\n", [1.2, 1100]),
        ("a;b;y\n1.2;1.100;p\n3;950;q\n", [1.2, 1.1]),
        ('a,b,y\n1.2,"1,100",p\n3,950,q\n', [1.2, 1100]),
        ("a\tb\ty\n1,2\t1,100\tp\n3\t950\tq\n", [1.2, 1.1]),
    ],
)
def test_training_and_the_same_file_later_agree(train, content, first):
    dataset = train(content)
    np.testing.assert_allclose(raw(dataset.train["inputs"], dataset)[0], first, rtol=1e-4)
    np.testing.assert_array_equal(dataset.validation["inputs"], dataset.train["inputs"])


@pytest.mark.parametrize(
    "content",
    [
        'a,b,y\n"1,2",1.100,p\n3,950,q\n',
        "a\tb\ty\n1,2\t1.100\tp\n3\t2.300\tq\n",
        "a;b;y\n1.2;1,100;p\n3;2,300;q\n",
    ],
)
def test_another_column_alone_makes_no_thousands(train, content):
    with pytest.raises(UsageError, match=r"line 2, column 'b': .* could be .* set decimal"):
        train(content)


@pytest.mark.parametrize(
    ("trained", "new", "values"),
    [
        (COMMAS, "a;b\n2;1.100\n", [2, 1100]),
        (COMMAS, "a;b\n2,125;3\n", [2.125, 3]),
        (COMMAS, "a,b\n0.5,1.100\n", [0.5, 1.1]),
        (COMMAS, "a,b\n2,1.100\n", None),
        (SHEET, "a,b\n2,1.100\n", [2, 1100]),
        (POINTS, "a;b\n2;1.100\n", [2, 1.1]),
        (POINTS, 'a,b\n2,"1,100"\n', [2, 1100]),
        (POINTS, 'a,b\n"1,2",1.100\n', [1.2, 1.1]),
        (POINTS, "a;b\n1,2;1,100\n", [1.2, 1.1]),
        (POINTS, "a;b\n1,2;1.100\n", None),
        ("a;b;y\n0,5;1200;p\n2;3;q\n", "a;b\n2;1.100\n", [2, 1100]),
    ],
)
def test_a_new_file_goes_by_the_run(train, tmp_path, trained, new, values):
    dataset = train(trained)
    (path := tmp_path / "new.csv").write_text(new)
    if values is None:
        with pytest.raises(UsageError, match=r"could be 1\.1 or 1100.* add a 0"):
            read_inputs(path, describe(dataset))
    else:
        inputs = read_inputs(path, describe(dataset))
        np.testing.assert_allclose(raw(inputs, dataset)[0], values, rtol=1e-3)


def test_held_out_targets_go_by_the_run_too(train, tmp_path):
    train("x;y\n1;0,5\n2;2.000,5\n")
    (path := tmp_path / "held.csv").write_text("x;y\n1;1.000\n")
    dataset = data.table(path=tmp_path / "t.csv", label="y", validation_path=path)
    np.testing.assert_allclose(dataset.validation["labels"], [[-0.0005]], rtol=1e-5)


def test_a_description_of_format_1_has_only_the_option(train, tmp_path):
    dataset = train(COMMAS, decimal=",")
    description = describe(dataset) | {"format": 1}
    del description["preprocessing"]["found"]
    (path := tmp_path / "new.csv").write_text("a;b\n2;1.100\n")
    np.testing.assert_allclose(raw(read_inputs(path, description), dataset), [[2, 1100]])


def test_a_file_with_the_one_feature_alone_goes_by_the_run(train, tmp_path):
    dataset = train("a;y\n0,5;p\n2;q\n")
    (path := tmp_path / "new.csv").write_text("a\n3,250\n1,100\n")
    values = raw(read_inputs(path, describe(dataset)), dataset)
    np.testing.assert_allclose(values, [[3.25], [1.1]], rtol=1e-6)
