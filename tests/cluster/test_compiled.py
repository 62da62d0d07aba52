"""The compilation cache: its files, and real ranks that start again."""

import os
import shutil
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import pytest

from fnpar.cluster import agreement
from fnpar.cluster.compiled import settings
from fnpar.cluster.compiled.store import Store, make_private
from tests.cluster.processes import python

KIB = 1024
# Counts what JAX asks of the cache, and what it does not find there.
COUNTING = """
    import fnpar
    fnpar.init()
    import atexit, collections, jax, numpy as np
    events = collections.Counter()
    jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
    def report(*results):
        asked = events["compile_requests_use_cache"]
        print("compiled", asked - events["cache_hits"], "of", asked, "result", *results)
"""
TRAINING = """
    import optax
    rate, steps = float(sys.argv[1]), int(sys.argv[2])

    @fnpar.parallelize
    def step(state, x):
        return state.apply_gradients({"w": rate * x.mean(0)}), {"loss": x.mean()}

    def evaluation(state):
        return fnpar.evaluate(lambda state, x: {"loss": x @ state.params["w"]}, state, data)

    data, strategy = np.ones((64, 4), "f"), fnpar.strategies.mean(optax.sgd(1.0))
    state = fnpar.TrainState.create({"w": jax.numpy.zeros(4)}, strategy, replicas=2)
    options = dict(batch_size_per_replica=4, steps=steps, evaluation=evaluation, directory="run")
    if RANK:
        state = fnpar.fit(step, state, data, **options)
    else:
        state = fnpar.fit(step, state, data, **options)
    report(np.asarray(state.params["w"])[0])
"""
REPORT = r"compiled (\d+) of (\d+) result (.*)"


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


def test_ranks_at_different_lines_and_paths_start_again_without_compiling(start, tmp_path):
    source = textwrap.dedent("""
        import os, sys
        RANK = int(os.environ["FNPAR_RANK"])
    """) + textwrap.dedent(COUNTING + TRAINING)
    for rank in range(2):
        (tmp_path / f"rank{rank}.py").write_text(source)

    def run(rate, steps):
        script = 'exec "$0" rank$FNPAR_RANK.py "$@"'
        command = "sh", "-c", script, sys.executable, rate, steps
        job = start.launch("-n 2 --max-restarts 0", *command, env={"FNPAR_CACHE": "cache"})
        return job.exits_with(0).find(REPORT)

    assert [(int(new) > 4, result) for new, _, result in run(1, 2)] == [(True, "-2.0")] * 2
    assert [(new, int(asked) > 4, x) for new, asked, x in run(1, 4)] == [("0", True, "-4.0")] * 2


@pytest.mark.slow
def test_ranks_agree_when_only_some_find_their_programs_or_the_step_has_changed(start, tmp_path):
    def run(rate, steps, caches):
        prelude = f"os.environ['FNPAR_CACHE'] = {caches!r}[RANK]\n" + textwrap.dedent(
            COUNTING + TRAINING
        )
        job = start.launch("-n 2 --max-restarts 0", *python(prelude), rate, steps).exits_with(0)
        assert "Warning" not in job.output
        found = sorted(job.find(rf"\[rank (\d)\] {REPORT}"))
        return [int(new) for _, new, _, _ in found], {result for *_, result in found}

    run(1, 2, "ab")
    for steps, caches in (4, "ac"), (6, "db"):
        compiled, results = run(1, steps, caches)
        assert ([x > 0 for x in compiled], results) == (
            [x in "cd" for x in caches],
            {f"-{steps}.0"},
        )
    assert run(3, 8, "ab") == ([1, 1], {"-12.0"})
    for number, path in enumerate(tmp_path.glob("[ab]/*/*")):
        path.write_bytes(path.read_bytes()[: -1 if number % 2 else None])
    assert run(3, 10, "ab")[1] == {"-18.0"}
    assert run(3, 12, "ab") == ([0, 0], {"-24.0"})


def test_callbacks_and_threads_get_their_own_programs(start):
    program = """
    import threading
    shift = float(sys.argv[1])
    called = jax.jit(lambda x: jax.pure_callback(lambda x: np.float32(x + shift), x, x))(1.0)
    # Functions of one name, which compile at the same time.
    lowered = [jax.jit(lambda x: jax.numpy.sin(x) * 0 + n).lower(0.0) for n in range(8)]
    results = {}
    def work(n):
        results[n] = int(lowered[n].compile()(0.0))
    threads = [threading.Thread(target=work, args=(n,)) for n in range(8)]
    for thread in threads:
        thread.start()
        shift == 1 or thread.join()
    for thread in threads:
        thread.join()
    report(called, *map(results.get, range(8)))
    """
    for shift in 1, 2:
        job = start(*python(COUNTING + program), shift, env={"FNPAR_CACHE": "cache"}).exits_with(0)
        assert job.find(REPORT)[0][2] == f"{1 + shift}.0 0 1 2 3 4 5 6 7"
        assert "Warning" not in job.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "kept", "said"),
    [
        ({}, True, False),
        ({"JAX_ENABLE_COMPILATION_CACHE": 0}, False, False),
        ({"JAX_COMPILATION_CACHE_DIR": "own"}, False, False),
        ({"JAX_COMPILATION_CACHE_MAX_SIZE": 1000}, False, False),
        ({"JAX_COMPILATION_CACHE_MAX_SIZE": 10**6}, True, False),
        ({"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 100}, False, False),
        ({"XLA_FLAGS": "--xla_dump_to=dump"}, False, False),
        ({"FNPAR_CACHE": "/dev/null/cache"}, False, True),
    ],
)
def test_the_users_settings_win(start, tmp_path, env, kept, said):
    program = python(COUNTING + "    report(jax.jit(lambda x: x + 1)(1))")
    job = start(*program, env={"FNPAR_CACHE": "cache"} | env).exits_with(0)
    assert job.find(REPORT)[0][2] == "2"
    assert bool(list(tmp_path.glob("cache/*/*"))) == kept
    assert ("Set FNPAR_CACHE" in job.output) == said


def test_another_native_library_is_another_context(tmp_path, monkeypatch):
    monkeypatch.setattr("fnpar.kernels.library.folders", lambda: [tmp_path])
    contexts = {settings._context(1), settings._context(2)}
    for content in b"one", b"two":
        (tmp_path / "libfnpar_cpu.so").write_bytes(content)
        contexts.add(settings._context(1))
    assert len(contexts) == 4
    assert all(jax.__version__ in context for context in contexts)
