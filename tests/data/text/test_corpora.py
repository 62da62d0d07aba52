"""Text and tokens in many files, which are prepared once and never held in memory."""

import concurrent.futures
import errno
import gzip
import json
import os
import shutil
import tracemalloc
from pathlib import Path

import filelock
import numpy as np
import pytest

from fnpar import UsageError, data
from fnpar.data import Tokenizer, describe, read_inputs
from tests.data.text.conftest import spelt

TEXTS = ["one é\n", "", "two\nlines\n", "three"]


@pytest.fixture(autouse=True)
def _small_groups_and_lazy_rows(letters, monkeypatch):
    monkeypatch.setattr("fnpar.data._text.cache._GROUP_BYTES", 10)
    monkeypatch.setattr("fnpar.data._text.examples._LOADED_TOKENS", 0)


@pytest.fixture
def tokenized(monkeypatch):
    """The texts that have been tokenized."""
    texts, encode = [], Tokenizer.encode_each

    def encode_each(self, batch, source):
        texts.extend(batch := list(batch))
        return encode(self, batch, source)

    monkeypatch.setattr(Tokenizer, "encode_each", encode_each)
    return texts


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True, parents=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def stream(read, path, **options):
    """All tokens, which are the same whether rows are read in order or one by one."""
    split = read(path=path, validation_path=path, context=1, **options).train
    backwards = np.arange(len(split["labels"]))[::-1]
    np.testing.assert_array_equal(split["labels"][backwards][::-1], split["labels"][:])
    return [split["inputs"][0].item(), *split["labels"][:].ravel().tolist()]


@pytest.mark.parametrize("path", ["d", "d/**/*.txt*", ["d/a.txt", "d/[bc]*", Path("d/e")]])
def test_text_in_a_folder_a_pattern_or_a_list(path, monkeypatch):
    monkeypatch.setattr("fnpar.data._text.streams._OPEN_FILES", 3)
    write({"d/README.md": "no", "d/.hidden.txt": "no", "d/a.txt": TEXTS[0].encode("utf-16")})
    write({"d/b.txt": "", "d/c.txt.gz": gzip.compress(b"two\r\nlines\r\n"), "d/e/f.txt": TEXTS[3]})
    assert bytes(stream(data.text, path)).decode() == "".join(TEXTS)
    assert spelt(stream(data.text, path, tokenizer="tok")) == "".join(f"{x}</s>" for x in TEXTS)


def test_each_line_of_json_is_a_document(letters):
    write({"a": "\n".join(json.dumps({"id": 1, "body": text}) for text in TEXTS)})
    documents = list(filter(None, TEXTS))
    assert bytes(stream(data.text, "a", field="body")).decode() == "\n".join([*documents, ""])
    letters(bos_token="<s>", add_bos_token=True, eos_token="<turn>")
    tokens = stream(data.text, "a", field="body", tokenizer="tok")
    assert spelt(tokens) == "".join(f"<s>{x}<turn>" for x in documents)
    dataset = data.text(path="a", field="body", tokenizer="tok", context=3)
    assert read_inputs("a", describe(dataset)).ravel().tolist() == tokens
    for record, message in [
        ({"body": ""}, "no 'text', but the key 'body'; set field"),
        ({"messages": []}, 'read it as "chat"'),
        ({"text": None}, "'text' is null"),
    ]:
        write({"a": '{"text": "a"}\n' + json.dumps(record)})
        with pytest.raises(UsageError, match=f"a, line 2: .*{message}"):
            data.text(path="a")


def test_shards_of_tokens_are_joined_and_those_held_out_are_not_trained_on():
    values = np.arange(35615, 35655, dtype="<u2")  # The first starts like gzip.
    write({"d/0.bin": values[:7].tobytes(), "d/1.bin.gz": gzip.compress(values[7:9].tobytes())})
    np.save("d/2.npy", values[9:20].astype(">i8"))
    np.savez_compressed("d/3.npz", values[20:30])
    write({"d/val.bin": values[30:].tobytes()})
    assert stream(data.tokens, "d", dtype="uint16") == values.tolist()
    dataset = data.tokens(path="d", validation_path="d/val.bin", dtype="uint16", context=4)
    assert dataset.train["labels"][[6, 1]].tolist() == [
        values[25:29].tolist(),
        values[5:9].tolist(),
    ]
    assert (len(dataset.train["labels"]), dataset.classes) == (7, 35655)
    with pytest.raises(UsageError, match=r"Token 6 of d/2\.npy is 35630"):
        data.tokens(path="d", dtype="uint16", classes=35630)
    write({"d/meta.pkl": "xy"})
    with pytest.raises(UsageError, match=r"meta\.pkl .*different kinds"):
        data.tokens(path="d", dtype="uint16")


def test_one_changed_token_changes_the_digest_and_a_move_does_not():
    def digests(folder):
        texts = [data.text(path=folder, context=2, tokenizer=x) for x in (None, "tok")]
        sets = [*texts, data.tokens(path=folder, context=2, dtype="uint8")]
        return {x.train["inputs"].digest for x in sets}

    write({"a/1": "some more text", "b/2": "some more text", "c/1": "some mere text"})
    assert digests("a") == digests("b")
    assert not digests("a") & digests("c")


def read_all(path="d"):
    return spelt(stream(data.text, path, tokenizer="tok"))


def test_tokenizing_is_done_once_and_again_for_what_has_changed(letters, tokenized, capsys):
    write({"d/a": "the first file", "d/b": "the second file"})
    assert read_all() == "the first file</s>the second file</s>"
    assert "Tokenizing d/a with 1 more: 100% of" in capsys.readouterr().err
    shutil.copytree("d", "moved")
    assert read_all() == read_all("moved")
    assert (len(tokenized), capsys.readouterr().err) == (2, "")

    times = os.stat("d/b")
    write({"d/b": "the SECOND file"})
    os.utime("d/b", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert read_all() == "the first file</s>the SECOND file</s>"
    assert tokenized[2:] == ["the SECOND file"]
    letters(eos_token="<turn>")
    assert read_all() == "the first file<turn>the SECOND file<turn>"


@pytest.mark.parametrize("pattern", ["*.bin", "*.json", "*.digest"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x[:-2],
        lambda x: bytes(len(x)),
        lambda x: x.replace(b"6", b"7").replace(b"W", b"X"),
    ],
)
def test_a_damaged_cache_is_made_again(pattern, damage):
    write({"d/a": "the t6"})
    expected = read_all()
    for path in Path("cache").glob(pattern):
        draft = path.with_suffix(".new")
        draft.write_bytes(damage(path.read_bytes()))
        draft.replace(path)
    assert read_all() == expected == "the t6"


def test_readers_at_the_same_time_share_the_work(tokenized):
    write({f"d/{i:02}": f"the file number {i}" for i in range(12)})
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = set(pool.map(read_all, ["d"] * 3))
    assert results == {"".join(f"the file number {i}</s>" for i in range(12))}
    assert len(tokenized) == 12


def test_without_locks_or_a_folder_to_write_to(monkeypatch, tokenized, caplog):
    def fail(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    write({"d/a": "some text", "file": ""})
    monkeypatch.setattr(filelock.FileLock, "acquire", fail)
    assert (read_all(), len(tokenized)) == ("some text", 1)
    monkeypatch.setenv("FNPAR_CACHE", "file/cache")
    assert read_all() == "some text"
    assert "set FNPAR_CACHE" in caplog.text


def test_memory_is_flat_and_a_second_start_reads_no_corpus(monkeypatch):
    for name in (
        "_files.PART_BYTES",
        "_text.cache.CHUNK_BYTES",
        "_text.corpora._BATCH_CHARACTERS",
    ):
        monkeypatch.setattr(f"fnpar.data.{name}", 1 << 13)

    def load(path):
        tracemalloc.start()
        try:
            describe(data.text(path=path, tokenizer="tok"))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    line = json.dumps({"text": "some words " * 90}) + "\n"
    write({"first": line, "small": line * 100, "large": line * 1000})
    _, small, large = map(load, ["first", "small", "large"])
    assert large < 1.2 * small
    load("large")  # By now the file is old enough for its digest to be remembered.
    before = bytes_read()
    load("large")
    assert bytes_read() - before < len(line) * 300


def test_a_bad_byte_far_into_a_file_is_named_by_its_line(monkeypatch):
    monkeypatch.setattr("fnpar.data._files.PART_BYTES", 16)
    write({"a": b"a line\r\n" * 50 + b"\x81"})
    with pytest.raises(UsageError, match="line 51 has the byte 0x81"):
        data.text(path="a")


@pytest.mark.parametrize("line", ['"One\\ntwo"', '["One", "two"]'])
def test_lines_of_json_without_objects_are_not_taken_for_text(tmp_path, line):
    (path := tmp_path / "lines.json").write_text(f"{line}\n" * 50)
    with pytest.raises(UsageError, match="in JSON, and not an object"):
        data.text(path=path, context=4)
