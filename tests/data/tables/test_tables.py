import csv
import gzip
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnpar import UsageError, data
from fnpar.data import describe, read_inputs
from fnpar.data._splits import split

HEADER = ["Größe", "net income", "city", "kind"]
SIZES = [1.5, -0.25, 3.0, 2.75, 0.5, 4.25, -1.0, 2.0]
INCOMES = [1200.5, 31000.25, 950.0, 1234567.0, 4000.0, 5100.75, 20.0, 7000.0]
CITIES = ["Zürich", "New York", "Oslo", "Oslo", "Zürich", "New York", "Oslo", "Zürich"]
KINDS = ["cat", "dog", "cat", "émeu", "dog", "cat", "dog", "cat"]
ROWS = [list(map(str, row)) for row in zip(SIZES, INCOMES, CITIES, KINDS, strict=True)]


def join(rows=(HEADER, *ROWS), delimiter=","):
    return "".join(delimiter.join(row) + "\n" for row in rows)


CLEAN = join()
GERMAN = join(delimiter=";").replace(".", ",")


def expected(train):
    numbers = np.array([SIZES, INCOMES]).T
    scaled = (numbers - numbers[train].mean(0)) / numbers[train].std(0)
    return np.hstack([scaled, np.array(CITIES)[:, None] == ["New York", "Oslo", "Zürich"]])


def assert_clean(dataset):
    train, held = split(8, 0.1, 0, "")
    labels = np.array([0, 1, 0, 2, 1, 0, 1, 0])
    for part, rows in ((dataset.train, train), (dataset.validation, held)):
        np.testing.assert_allclose(part["inputs"], expected(train)[rows], rtol=1e-6)
        np.testing.assert_array_equal(part["labels"], labels[rows])
    assert (dataset.classes, dataset.class_names) == (3, ["cat", "dog", "émeu"])


FORMS = {
    "clean": CLEAN,
    "tabs, gzipped": gzip.compress(join(delimiter="\t").encode()),
    "bars and spaces": join(delimiter=" | "),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1234567,0", "1.234.567").replace("31000", "31\xa0000"),
    "quoted thousands": CLEAN.replace("7000.0", '"7,000"').replace("-", "\u2212"),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": join(delimiter="\t").encode("utf-16"),
    "UTF-16, big-endian": ("\ufeff" + GERMAN).encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "decomposed": CLEAN.replace("ü", "u\u0308", 1).replace("New York", "New\xa0York", 1),
    "empty rows": "\n,,,\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title": "Pets, by kind;;;\nkind;;;\nExported;2024;;\n;;;\n" + GERMAN,
    "header case": CLEAN.replace("kind", " KIND ").replace("net income", "Net_Income"),
    "sep line": "sep=:\n" + join(delimiter=":"),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "pandas index": join([["", *HEADER], *([str(i), *row] for i, row in enumerate(ROWS))]),
    "joined files": join([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]) + "\x1a",
    "all quoted": join([[f'"{cell}"' for cell in row] for row in (HEADER, *ROWS)], ", "),
    "spaces around quotes": join([[f' "{cell}"  ' for cell in row] for row in (HEADER, *ROWS)]),
    "quoted line breaks": CLEAN.replace("net income", '"net\r\nincome"').replace(
        "New York", '"New\n\nYork"'
    ),
    "some trailing delimiters": CLEAN.replace("dog\n", 'dog,,"", \n'),
    "joined files of two writers": join([HEADER, *ROWS[:3], [*HEADER[:3], '"kind",'], *ROWS[3:]]),
    "a delimiter beyond ASCII": "sep=§\n" + join(delimiter="§"),
    "a title with quotes": '"Pets" of 2024\n"Counted,\nand weighed"\n' + CLEAN,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_trains_and_predicts_like_the_clean_one(write, form, caplog):
    path = write(FORMS[form])
    assert_clean(data.table(path=path, label="kind"))
    description = json.loads(json.dumps(describe(data.table(path=write(CLEAN, "c"), label="kind"))))
    inputs = read_inputs(path, description)
    np.testing.assert_allclose(inputs, expected(split(8, 0.1, 0, "")[0]), rtol=1e-6)
    assert inputs.dtype == np.float32
    assert not caplog.records


def numbered(header, row, count=60):
    return header + "\n" + "".join(row(i) + "\n" for i in range(count))


MISTAKES = [
    (CLEAN.replace("2.75", "2.7S"), {}, "line 5, column 'Größe': '2.7S' is not a plain number"),
    (CLEAN.replace("2.75", "1_0"), {}, "line 5, .* not a plain number"),
    (CLEAN.replace("2.75", "1e99"), {}, "line 5, .* too large"),
    (CLEAN.replace("2.75", "2,75"), {}, "line 5: the header has 4 cells, but this row has 5"),
    (CLEAN.replace("\n", ",\n").replace("2.75", "2,75"), {}, "line 5: the header has 4 cells"),
    (GERMAN.replace("2,75", "2.75"), {}, "line 5, .* decimal mark ','.*line 2, .* has '1,5'"),
    (GERMAN, {"decimal": "."}, "line 2, .* decimal is '.'"),
    (CLEAN[:-8], {}, "line 9: the header has 4 cells, but this row has 3"),
    (CLEAN.replace("Oslo", '"Oslo', 1), {}, "line 4: the row cannot be read"),
    (CLEAN.replace("émeu", '"émeu'), {}, "line 5: the row cannot be read"),
    (CLEAN.replace("New York", '"New" York'), {}, "line 3: the row cannot be read"),
    (CLEAN.replace("kind", '"kind'), {}, "line 1: the row cannot be read"),
    (CLEAN.replace("émeu", 'émeu,""""'), {}, "line 5: the header has 4 cells"),
    (CLEAN + '""""\n', {}, "line 10: the header has 4 cells, but this row has 1"),
    ('T\n\nx,c,kind\n1,"a\n\nb",p\n\n2,a\n', {}, "line 8: the header has 3 cells"),
    ('T\n\nx,c,kind\n1,"a\n\nb",p\n\n2,a,\n', {}, "line 8, column 'kind': the label is missing"),
    (CLEAN.replace("Oslo", '"', 2), {}, "line 4: a quote opens a cell .* line 5"),
    (CLEAN + "Total,5,,\n", {}, "line 10: 'Total' looks like a row of totals"),
    (CLEAN + ",,Average,\n", {}, "line 10: 'Average' looks like a row of totals"),
    (CLEAN + f"{sum(SIZES)},{sum(INCOMES)},All,cat\n", {}, "line 10: the numbers are the sums"),
    (CLEAN + "Source: a survey,,,\n", {}, "line 10: .* looks like a note"),
    (join([ROWS[0], HEADER, *ROWS]), {}, "line 1: this looks like data"),
    (CLEAN.replace("émeu", ""), {}, "line 5, column 'kind': the label is missing"),
    (CLEAN.replace("émeu", "N/A"), {}, r"line 5, .* missing \('N/A'\)"),
    (CLEAN.replace("émeu", "Cat"), {}, "line 5, .* 'Cat' is spelt 'cat' in an earlier row"),
    (CLEAN.replace("2.75", ""), {"missing": "error"}, "line 5, .* the value is missing"),
    (CLEAN.replace("city", "Größe"), {}, "Columns 1 and 3 .* both called"),
    (CLEAN.replace("city", ""), {}, "line 2: cell 3 holds 'Zürich', but its column has no name"),
    ("Pets\n" + GERMAN, {"label": "kinds"}, "no column 'kinds' .* did you mean 'kind'"),
    (CLEAN, {"ignore": ["town"]}, r"no column 'town' \(in ignore\)"),
    (CLEAN, {"features": ["kind"]}, "is the label"),
    (CLEAN, {"features": []}, "no column to learn from"),
    (CLEAN, {"task": "regression"}, "line 2, column 'kind': 'cat' is not a plain number"),
    (CLEAN, {"encoding": "klingon"}, "no text encoding 'klingon'"),
    (CLEAN, {"delimiter": ",;"}, "one character"),
    (CLEAN.encode("utf-16-le"), {}, "line 1 has a NUL .* no byte-order mark.* set encoding"),
    (CLEAN.encode().replace(b"Oslo", b"Osl\x81"), {}, "line 4 has the byte 0x81"),
    (CLEAN.encode().replace(b"Oslo", b"Osl\xf8"), {"encoding": "utf-8"}, "line 4 .* byte 0xf8"),
    (CLEAN.encode("utf-16")[:-1], {}, "UTF-16 that is cut short"),
    (gzip.compress(CLEAN.encode())[:-9], {}, "damaged archive"),
    (b"PK\3\4", {}, "a workbook"),
    ("\n\n", {}, "is empty"),
    (join([HEADER]), {}, "no rows below it"),
    (join([HEADER, ROWS[0]]), {}, "has 1 example,"),
    ("x;kind\n1.234;a\n2.500;b\n", {}, "line 2, .* could be 1.234 or 1234.* set decimal"),
    ('x,kind\n"1,234",a\n2,b\n', {}, "could be 1234 or 1.234"),
    ("x,kind\n5%,a\n10%,b\n5%,b\n", {}, "line 2, .* '5%' is not a plain number"),
    ("x,kind\n2024-01-02,a\n2024-01-03,b\n", {}, "holds dates"),
    ("x,kind\n1,a\n2,a\n", {}, "'a' in every row"),
    (numbered("x,kind", lambda i: f"u{i},{i % 2}"), {}, "60 different values .* an ID"),
    (numbered("Id,kind", lambda i: f"{i},{i // 30}"), {}, "'Id' .* looks like an ID"),
    (numbered("x,kind", lambda i: f"{i},{i % 5 * 10}"), {}, "classes or quantities; set task"),
    ("x,kind\n" + "1" * 200_000 + ",a\n", {}, "line 2, .* too large for float32"),
    ("x,kind\n" + "," * 2**20 + "1\n", {}, "line 2: the row is longer than 1,048,576 characters"),
    ("kind" + ",x" * 20_000 + "\n", {}, "20,001 columns"),
    ("kind" + ",x" * 500_000 + "\n", {}, "500,001 columns"),
    (gzip.compress(b"x,kind\n") + gzip.compress(b"1,a\n" * 2**18) * 2000, {}, "unpacks to more"),
]


@pytest.mark.parametrize(("content", "options", "message"), MISTAKES, ids=[x[2] for x in MISTAKES])
def test_a_mistake_is_named(write, content, options, message, monkeypatch):
    monkeypatch.setattr("fnpar.data._files._MAX_RATIO", 2)  # Reaches the limit sooner.
    with pytest.raises(UsageError, match=message):
        data.table(path=write(content), **{"label": "kind"} | options)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(UsageError, match=r"over 1 GiB.*Parquet"):
        data.table(path=tmp_path / "t.csv", label="y")


def test_options_settle_what_a_file_leaves_open(write, caplog):
    def read(content, **options):
        path = write(content)
        dataset = data.table(path=path, label="y", validation_path=path, **options)
        np.testing.assert_array_equal(dataset.train["inputs"], dataset.validation["inputs"])
        return dataset.preprocessing["features"][0]

    assert read("x;y\n1.250;a\n2.750;b\n", decimal=".")["mean"] == 2
    assert read("x;y\n1.250;a\n2.750;b\n", decimal=",")["mean"] == 2000
    assert read("x y\n1 a\n3 b\n", delimiter=" ")["mean"] == 2
    assert read("  x   y\n  1   a \n 13   b\n", delimiter=" ")["mean"] == 7
    assert read('x§y\n"p§q"§a\n§b\n', delimiter="§")["categories"] == ["p§q"]
    assert read("x,y\nŁódź,a\n,b\n".encode("cp1250"), encoding="cp1250")["categories"] == ["Łódź"]
    assert read("x,y\n10,a\n9.0,b\n9,b\n", categorical=["X"])["categories"] == ["9", "10"]
    assert read("x,y\nTotal,a\nTOTAL,b\n", categorical=["x"])["categories"] == ["TOTAL", "Total"]
    assert read("id,z,y\n1,5,a\n3,6,b\n", features=["id"])["mean"] == 2
    assert read("id,z,y\n1,5,a\n3,6,b\n", ignore=["id"])["name"] == "z"
    caplog.clear()
    assert read("x,y\n1.250,a\n2.750,b\n")["mean"] == 2
    assert "could be 1.25 or 1250" in caplog.text


@pytest.mark.parametrize(
    ("label", "options", "names"),
    [
        (lambda i: f"{i % 12}.0", {}, [str(i) for i in range(12)]),
        (lambda i: str(i % 2 * 2 - 1), {}, ["-1", "1"]),
        (lambda i: str(i % 3 * 50), {"task": "classification"}, ["0", "50", "100"]),
        (lambda i: ["NA", "EU"][i % 2], {"categorical": ["y"]}, ["EU", "NA"]),
        (lambda i: str(i % 3), {"task": "regression"}, None),
        (lambda i: str(i * i), {}, None),
        (lambda i: str(i % 2 / 2), {}, None),
    ],
)
def test_the_task(write, label, options, names):
    path = write(numbered("x,y", lambda i: f"{i},{label(i)}"))
    assert data.table(path=path, label="y", **options).class_names == names


def test_targets_are_standardized_with_the_way_back(write):
    dataset = data.table(path=write(CLEAN), label=["net income", "Größe"], validation_fraction=0.25)
    labels, target = dataset.train["labels"], dataset.preprocessing["target"]
    np.testing.assert_allclose([labels.mean(0), labels.std(0)], [[0, 0], [1, 1]], atol=1e-6)
    restored = dataset.validation["labels"] * target["scale"] + target["mean"]
    held = split(8, 0.25, 0, "")[1]
    np.testing.assert_allclose(restored, np.array([INCOMES, SIZES]).T[held], rtol=1e-3)
    assert dataset.classes is None


def test_a_new_file_with_gaps_and_new_categories(write, caplog):
    train = write("x,c,k,none,y\n1,a,0.1,,p\n3,b,0.1,,q\nNA,,0.1,,p\n")
    new = write("Y,extra,K,C,X\nq,?,0.1,B,4\np,?,1.1,z,\n", "new.csv")
    inputs = [[2, 0, 1, 0], [0, 0, 0, 1]]
    dataset = data.table(path=train, label="y", validation_path=new)
    assert dataset.train["inputs"].tolist() == [[-1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]]
    assert dataset.validation["inputs"].tolist() == inputs
    assert dataset.validation["labels"].tolist() == [1, 0]
    assert read_inputs(new, describe(dataset)).tolist() == inputs
    assert "line 4, column 'x': the value is missing. Such cells (2 in all)" in caplog.text
    assert "line 3, column 'C': 'z' is not among the training categories" in caplog.text
    assert "'none'" in caplog.text
    with pytest.raises(UsageError, match="line 3, column 'C': 'z' is not among"):
        data.table(path=train, label="y", validation_path=new, unseen="error")
    with pytest.raises(UsageError, match=r"line 2, .* 'r' is not among the training classes"):
        data.table(path=train, label="y", validation_path=write("x,c,k,y\n1,a,1,r\n", "v"))
    for content, message in [
        ("x,k\n1,1\n", "no column 'c'"),
        ("x;c;k\n1,234;a;1\n", "could be 1234 or 1.234.* add a 0"),
        ("x,c,k\n1,a,1\none,a,1\n", "line 3, column 'x'"),
    ]:
        with pytest.raises(UsageError, match=message):
            read_inputs(write(content, "bad.csv"), describe(dataset))


def test_a_label_that_is_also_a_value_does_not_move_the_header(write):
    dataset = data.table(path=write("x,y\n1,y\n2,n\n3,y\n"), label="y")
    assert len(dataset.train["labels"]) == 2
    with pytest.raises(UsageError, match="line 2: the header has 2 cells"):
        data.table(path=write("x,y\n1,5,y\n2,5,n\n3,5,y\n"), label="y")


@given(
    st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=6),
    st.sampled_from(["{!r}", "{:.2f}", "{:,.2f}", "{:+.6E}"]),
    st.booleans(),
)
def test_numbers_come_back_in_either_convention(tmp_path_factory, values, style, german):
    texts = [style.format(value) for value in [*values, 0.5]]
    numbers = np.array([float(text.replace(",", "")) for text in texts])
    if german:
        texts = [text.translate(str.maketrans(".,", ",.")) for text in texts]
    path = tmp_path_factory.mktemp("table") / "t.csv"
    path.write_text(join([["x"], *([text] for text in texts)], ";").replace("\n", ";\n"))
    feature = {"name": "x", "type": "numeric", "mean": 0, "scale": 1}
    settings = dict.fromkeys(["delimiter", "decimal", "encoding"]) | {"labels": []}
    preprocessing = {"kind": "table", "features": [feature], **settings}
    inputs = read_inputs(path, {"input_shape": [1], "preprocessing": preprocessing})
    np.testing.assert_array_equal(inputs[:, 0], numbers.astype(np.float32))


@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.text('\n",;.-0 \t\0e', max_size=3))))
def test_a_damaged_table_is_refused_or_gives_finite_inputs(tmp_path_factory, edits):
    content = CLEAN
    for place, text in edits[:3]:
        content = content[:place] + text + content[place + 1 :]
    path = tmp_path_factory.mktemp("table") / "t.csv"
    path.write_bytes(content.encode())
    try:
        dataset = data.table(path=path, label="kind")
    except UsageError:
        return
    assert np.isfinite(dataset.train["inputs"]).all()
    assert len(dataset.train["labels"]) + len(dataset.validation["labels"]) == 8


@given(
    st.lists(st.text("ab#'\"\\,; \n", max_size=6), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_pythons_csv_writes_comes_back(tmp_path_factory, cells, delimiter, quoting):
    rows = [[cell, i, "pq"[i % 2]] for i, cell in enumerate([*cells, "z"])]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([["c", "x", "y"], *rows])
    path = tmp_path_factory.mktemp("table") / "t.csv"
    path.write_bytes(file.getvalue().encode())
    dataset = data.table(path=path, label="y", categorical=["c"], validation_path=path)
    categories = dataset.preprocessing["features"][0]["categories"]
    found = [
        dict(zip(row, categories, strict=False)).get(1, "")
        for row in dataset.train["inputs"][:, :-1]
    ]
    assert found == [" ".join(row[0].split()) for row in rows]


def test_apostrophes_and_hashes_are_plain_text(write):
    path = write("c,y\n'tis,a\n#3,b\ndogs',a\n")
    dataset = data.table(path=path, label="y", validation_path=path)
    assert dataset.preprocessing["features"][0]["categories"] == ["#3", "'tis", "dogs'"]


def test_a_name_is_never_a_pattern(write):
    write(join([HEADER, *ROWS[:4]]), "t1.csv")
    assert_clean(data.table(path=write(CLEAN, "t[1].csv"), label="kind"))
    with pytest.raises(UsageError, match="No such file"):
        data.table(path=write(CLEAN).with_name("*.csv"), label="kind")


def test_windows_1252_needs_no_name_and_gives_no_warning(write, caplog):
    path = write(GERMAN.encode("cp1252"))
    assert_clean(data.table(path=path, label="kind", encoding="cp1252"))
    assert_clean(data.table(path=path, label="kind"))
    assert not caplog.records


def test_a_table_needs_no_jax(write):
    program = f"""
import sys
from fnpar import data
data.table(path={str(write(CLEAN))!r}, label="kind")
assert not {{"jax", "tokenizers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_all_unusable_columns_are_named_at_once(write):
    rows = [
        [str(i), f"2024-01-{i + 1:02}", f"name {i}", str(i % 3), "ab"[i % 2]] for i in range(28)
    ]
    with pytest.raises(UsageError, match=r"(?s)'id'.*\n.*'day'.*\n.*'who'"):
        data.table(path=write(join([["id", "day", "who", "x", "y"], *rows])), label="y")
