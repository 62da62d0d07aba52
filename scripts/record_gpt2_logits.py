"""Records the logits of `transformers` that the tests compare `fnpar.models.gpt2` with.

    python scripts/record_gpt2_logits.py tests/recordings/gpt2/distilgpt2.npz

It needs torch and transformers, and not fnpar. With --all it keeps every logit, in about 200 MB.
"""

import argparse

import numpy as np
import torch
import transformers

NAME = "distilbert/distilgpt2"
TEXT = (
    "Each replica works out a gradient from its own examples. Where two gradients point the same "
    "way, Adasum takes their mean; where they are orthogonal, it takes their sum.\n\n"
    "def pair(a, b):\n    return a + b  # 1,024 × 768, naïvely\n"  # noqa: RUF001
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--all", action="store_true")
    args = parser.parse_args()

    model = transformers.GPT2LMHeadModel.from_pretrained(NAME, dtype=torch.float32).eval()
    context, vocabulary = model.config.n_positions, model.config.vocab_size
    random = np.random.default_rng(0)
    text = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT)["input_ids"]
    noise = random.integers(vocabulary, size=context - 2 * len(text) - 1)
    tokens = np.array([*text, *noise, vocabulary - 1, *text])
    with torch.no_grad():
        logits = model(torch.tensor(tokens)[None]).logits[0].numpy()

    positions, entries = np.arange(context), np.arange(vocabulary)
    if not args.all:
        positions = np.unique([*range(16), *range(0, context, 32), *range(context - 16, context)])
        likeliest = np.argsort(logits[positions])[:, -4:].ravel()
        entries = np.unique([0, vocabulary - 1, *likeliest, *random.choice(vocabulary, 256)])
    np.savez(
        args.out,
        tokens=tokens.astype(np.int32),
        positions=positions.astype(np.int32),
        entries=entries.astype(np.int32),
        logits=logits[np.ix_(positions, entries)],
        log_sum_exp=torch.logsumexp(torch.tensor(logits), -1).numpy(),
    )
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    print(f"{len(positions)} positions by {len(entries)} entries")


if __name__ == "__main__":
    main()
