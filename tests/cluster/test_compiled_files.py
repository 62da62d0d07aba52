"""The files of the compilation cache."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import pytest

from fnpar.cluster import agreement
from fnpar.cluster.compiled import settings
from fnpar.cluster.compiled.store import Store, make_private

KIB = 1024


@pytest.fixture
def store(tmp_path):
    make_private(tmp_path / "programs")
    return Store(tmp_path / "programs", "context", limit=2048 * KIB)


def file_of(store, key, program):
    before = set(store.folder.iterdir())
    store.put(key, program)
    (path,) = set(store.folder.iterdir()) - before
    return path


def later(store, **changes):
    return Store(**{"folder": store.folder, "context": "context", "limit": store.limit} | changes)


def test_a_program_is_found_only_by_its_key_in_its_context(store):
    path = file_of(store, "a", b"program")
    assert (later(store).get("a"), store.get("b")) == (b"program", None)
    assert later(store, context="other").get("a") is None
    assert (path.stat().st_mode & 0o777, store.folder.stat().st_mode & 0o777) == (0o600, 0o700)


def test_a_damaged_or_misplaced_file_is_never_served_and_is_replaced(store):
    path, other = file_of(store, "a", b"program"), file_of(store, "b", b"another").read_bytes()
    whole = path.read_bytes()
    torn = [whole[:length] for length in range(len(whole))]
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for content in (*torn, *flipped, whole + b"\0", other):
        path.write_bytes(content)
        assert store.get("a") is None
        store.put("a", b"program")
        assert store.get("a") == b"program"


def test_what_others_could_have_written_is_refused(store, monkeypatch):
    file_of(store, "open", b"program").chmod(0o660)
    store.put("own", b"program")
    assert store.get("open") is None
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert store.get("own") is None
        with pytest.raises(PermissionError):
            make_private(store.folder)
    store.folder.chmod(0o750)
    with pytest.raises(PermissionError):
        make_private(store.folder)


def test_a_rank_does_not_offer_a_file_that_is_cut_short_or_not_private(store):
    """On GPUs the others would load theirs, while it compiled and waited for them."""
    store.put("whole", b"program")
    whole = store.inventory()
    file_of(store, "open", b"program").chmod(0o640)
    torn = file_of(store, "torn", b"program")
    torn.write_bytes(torn.read_bytes()[:-1])
    assert store.inventory() == whole != set()


def test_the_least_recently_used_go_first_and_other_files_stay(store):
    store = later(store, limit=310 * KIB)
    (store.folder / "notes.txt").write_bytes(bytes(400 * KIB))
    for age, key in enumerate("abc"):
        os.utime(file_of(store, key, bytes(100 * KIB)), (age, age))
    store.get("a")
    store.put("d", bytes(100 * KIB))
    store.put("huge", bytes(311 * KIB))
    assert [key for key in (*"abcd", "huge") if store.get(key)] == ["a", "c", "d"]
    assert len(os.listdir(store.folder)) == 4


def test_a_full_or_deleted_folder_does_no_harm(store, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        store.put("a", b"program")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=KIB**2))
        store.put("a", b"program")
    store.folder.rmdir()  # Which shows that nothing was left.
    store.put("a", b"program")
    store.put("b", b"another")
    assert store.get("b") == b"another"


def test_readers_never_see_half_of_what_others_write(store):
    def work(number):
        for _ in range(30):
            (own := later(store, limit=300 * KIB)).put(str(number % 2), bytes([number]) * 99 * KIB)
            found = own.get(str(number % 2))
            assert found == bytes([found[0]]) * 99 * KIB if found else True
            yield bool(found)

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(lambda number: sum(work(number)), range(4))) > 30


def test_gpu_ranks_load_only_what_all_have_from_one_compilation(tmp_path, monkeypatch):
    first, second = (Store(tmp_path / name, "context", 2048 * KIB) for name in "ab")
    first.put("compiled apart", b"1")
    second.put("compiled apart", b"2")
    second.origin = first.origin
    for store, own in (first, "first's"), (second, "second's"):
        store.put("common", b"3")
        store.put(own, b"4")
    stores = [later(store) for store in (first, second)]
    offer = [stores[0].origin.hex(), sorted(first.inventory())]
    monkeypatch.setattr(agreement, "broadcast", lambda _: offer)
    lacks = sorted(first.inventory() - second.inventory())
    monkeypatch.setattr(agreement, "gather", lambda own: [own, lacks])
    for store in stores:
        settings._keep_to_common_programs(store)
        keys = "common", "compiled apart", "first's", "second's"
        assert [key for key in keys if store.get(key)] == ["common"]
    assert stores[0].origin == stores[1].origin


def test_another_native_library_is_another_context(tmp_path, monkeypatch):
    monkeypatch.setattr("fnpar.kernels.library.folders", lambda: [tmp_path])
    contexts = {settings._context(1), settings._context(2)}
    for content in b"one", b"two":
        (tmp_path / "libfnpar_cpu.so").write_bytes(content)
        contexts.add(settings._context(1))
    assert len(contexts) == 4
    assert all(jax.__version__ in context for context in contexts)
