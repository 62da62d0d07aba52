import json

import numpy as np
import pytest

from fnpar import UsageError
from tests.launching import on_two_ranks
from tests.loop import toy
from tests.loop.test_evaluation import by_pairs


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Two ranks resume a lone process's run, after three attempts in which they differ."""
    folder = tmp_path_factory.mktemp("job")
    toy.fit(steps=2, directory=folder / "run")
    output = on_two_ranks("tests.loop.two_ranks", folder)
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    return folder, ranks, output


def test_two_processes_continue_the_run_of_one(job):
    folder, ranks, _ = job
    alone = toy.fit(steps=6, directory=folder / "alone")
    np.testing.assert_array_equal(toy.ids_seen(folder / "run"), toy.ids_seen(folder / "alone"))
    np.testing.assert_allclose(ranks[0]["w"], alone.params["w"], atol=1e-6)
    losses = (toy.DATA["x"] @ np.float64(ranks[0]["w"]) - toy.DATA["y"]) ** 2
    assert ranks[0]["eval"] == {"loss": pytest.approx(losses.mean(), rel=1e-5), "examples": 50}
    assert ranks[0]["eval"] == ranks[1]["eval"]


def test_each_process_reads_only_its_replicas_examples(job):
    folder, ranks, _ = job
    by_replica = toy.ids_seen(folder / "run").reshape(6, 4, 2)[2:]
    for rank in (0, 1):
        assert ranks[rank]["read"] == by_replica[:, rank::2].reshape(4, 4).tolist()
        assert ranks[rank]["fingerprinted"] == 1 + 2 * toy.EXAMPLES


def test_one_process_logs_and_all_save_by_one_clock(job):
    folder, _, output = job
    assert output.count("step 6/6") == 1
    assert toy.saved_steps(folder / "run") == [4, 5, 6]


def test_ranks_that_differ_are_told_how(job):
    _, ranks, _ = job
    assert ranks[0]["errors"] == ranks[1]["errors"]
    for fact, error in zip(["initial param", "steps", "program"], ranks[0]["errors"], strict=True):
        assert f"differ: {fact}" in error
        assert "rank 1" in error


def test_each_rank_resumes_its_own_iterator_and_the_shortest_ends_a_pass(job):
    folder, _, output = job
    by_replica = toy.ids_seen(folder / "stream").reshape(2, 9, 4, 2)
    for rank in (0, 1):
        expected = ((np.arange(36) + 20 * rank) % 50).tolist()
        assert by_replica[:, :, rank::2].reshape(2, 36).tolist() == [expected] * 2
    assert output.count("Rank 0's data ends after 9 batches") == 1
    assert [e["processes"] for e in toy.records(folder / "stream", "events.jsonl")] == [2] * 4
    with pytest.raises(UsageError, match="2 in all, but this job has 1"):
        toy.fit(data=toy.Batches(), epochs=3, directory=folder / "stream")


def test_one_ranks_faulty_iterator_is_reported_on_all(job):
    causes = ["unreadable", "no batch on rank 1", "float32[4, 6]", "begin with the same batch"]
    for rank in job[1]:
        for cause, error in zip(causes, rank["stream_errors"], strict=True):
            assert cause in error


def test_ranks_stop_early_together_and_evaluate_uneven_shares(job):
    ids = np.arange(50)
    losses = (toy.DATA["x"].astype(np.float64).sum(1) - toy.DATA["y"]) ** 2
    for rank in job[1]:
        assert rank["stopped_at"] == 3
        assert rank["auc"] == pytest.approx(by_pairs(ids // 4, ids % 3 == 0, np.ones(50)))
        assert rank["stream_eval"] == {"loss": pytest.approx(losses.mean()), "examples": 50}


def test_ranks_agree_on_a_trial_and_resume_across_the_growth_to_the_same_bits(job):
    (resumed, calm), other = (rank["grown"] for rank in job[1])
    assert [resumed, calm] == other == [calm, calm]
    assert calm[0] == 2
