import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from fnpar import UsageError, models
from fnpar.models._generation import Uncached, _extend, draw
from tests.models import gpt2_files
from tests.models.llama_files import RECORDINGS, recorded
from tests.sweeps import slow


@pytest.mark.parametrize("kind", ["mistral", *slow("llama", "qwen2")])
def test_greedy_tokens_are_those_of_transformers(kind):
    model, wanted = models.llama(weights=RECORDINGS / kind), recorded(kind)
    prompt, greedy = wanted["tokens"][0, :7], wanted["greedy"].tolist()
    assert list(models.generate(model, prompt, max_tokens=20)) == greedy
    stopped = models.generate(model, prompt, max_tokens=20, stop=[greedy[5]])
    assert list(stopped) == greedy[: greedy.index(greedy[5])]
    drawn = [
        list(models.generate(model, prompt, max_tokens=20, temperature=2, seed=x))
        for x in (1, 1, 2)
    ]
    assert drawn[0] == drawn[1] != drawn[2]
    with pytest.raises(UsageError, match="token 256, but the model knows only 256"):
        next(models.generate(model, [*prompt[:6], 256], max_tokens=20))


def test_gpt2_with_and_without_its_cache_follows_numpy(tmp_path):
    model, row = models.gpt2(weights=gpt2_files.write(tmp_path)), recorded("llama")["tokens"][:1]
    wanted = gpt2_files.logits(gpt2_files.tensors(), row)
    for runner in (model, Uncached(model, 64)):
        cache = runner.new_cache(1, 12)
        for end in (3, 6, 9):
            logits, cache = _extend(runner, row[:, end - 3 : end], cache)
            np.testing.assert_allclose(logits, wanted[:, end - 1], atol=1e-4)
        with pytest.raises(UsageError, match="positions for 64 tokens, but 65"):
            models.generate(runner, [1, 2], max_tokens=64)


@given(
    logits=st.lists(st.integers(-20, 20), min_size=1, max_size=6, unique=True),
    temperature=st.sampled_from([0.5, 1, 3]),
    top_p=st.sampled_from([0.01, 0.6, 0.9, 1]),
)
def test_draws_follow_the_nucleus(logits, temperature, top_p):
    logits = np.float64(logits) / 10
    chances, kept = np.exp(logits / temperature) / np.exp(logits / temperature).sum(), []
    for index in np.argsort(logits)[::-1]:
        if chances[kept].sum() < top_p:
            kept.append(index)
    wanted = np.bincount(kept, chances[kept] / chances[kept].sum(), len(logits))
    random = np.random.default_rng(0)
    draws = [draw(logits, temperature, top_p, random) for _ in range(400)]
    assert set(draws) <= set(kept)
    np.testing.assert_allclose(np.bincount(draws, minlength=len(logits)) / 400, wanted, atol=0.08)


@pytest.fixture(scope="module")
def model():
    return models.llama(weights=RECORDINGS / "qwen2")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": []}, "one token or more"),
        ({"prompt": "text"}, "one token or more"),
        ({"prompt": [-1]}, "one token or more"),
        ({"temperature": float("nan")}, "from 0 up"),
        ({"top_p": 0}, "above 0 and at most 1"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": -1}, "seed"),
        ({"model": nnx.Dropout(0)}, "has no cache"),
    ],
)
def test_wrong_arguments(model, arguments, message):
    with pytest.raises(UsageError, match=message):
        models.generate(**{"model": model, "prompt": [1], "max_tokens": 1} | arguments)
