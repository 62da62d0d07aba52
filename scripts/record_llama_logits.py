"""Records what `transformers` computes, for the tests to compare `fnpar.models.llama` with.

    python scripts/record_llama_logits.py tests/recordings/llama

It needs torch and transformers, and not fnpar. It saves tiny random models as `transformers` does,
each with its logits, and a sample of the logits of SmolLM2.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "Each replica works out a gradient from its own examples. Where two gradients point the same "
    "way, Adasum takes their mean; where they are orthogonal, it takes their sum.\n\n"
    "def pair(a, b):\n    return a + b  # 1,024 × 768, naïvely\n"  # noqa: RUF001
)
SIZES = {
    "vocab_size": 256,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"rope_type": "llama3", "original_max_position_embeddings": 32, "rope_theta": 50.0}
TINY = {
    "llama": {"head_dim": 12, "rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True},
    "mistral": {
        "sliding_window": 5,
        "rms_norm_eps": 1e-2,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0},
    },
    "qwen2": {"tie_word_embeddings": True},
}


def greedy(model: torch.nn.Module, prompt: np.ndarray, count: int) -> np.ndarray:
    row = torch.tensor(prompt)[None]
    mask = torch.ones_like(row)
    whole = model.generate(row, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return whole[0, len(prompt) :].numpy().astype(np.int32)


def record_tiny(kind: str, folder: Path) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **TINY[kind])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weights in model.named_parameters():  # Large, so that every one of them matters.
        weights.normal_(1 if "norm" in name else 0, 0.4)
    dtype = torch.float16 if kind == "qwen2" else torch.bfloat16
    model.to(dtype).save_pretrained(folder, max_shard_size="12KB" if kind == "mistral" else "1GB")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = np.random.default_rng(0).integers(256, size=(2, 24))
    logits = model(torch.tensor(tokens)).logits.numpy()
    recorded = {"tokens": tokens.astype(np.int32), "greedy": greedy(model, tokens[0, :7], 20)}
    np.savez(folder.with_suffix(".npz"), logits=logits[..., ::8], **recorded)


def record_real(path: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer, random = transformers.AutoTokenizer.from_pretrained(NAME), np.random.default_rng(0)
    text, vocabulary = tokenizer(TEXT)["input_ids"], model.config.vocab_size
    noise = random.integers(vocabulary, size=512 - 2 * len(text) - 1)
    tokens = np.array([*text, *noise, vocabulary - 1, *text])
    logits = model(torch.tensor(tokens)[None]).logits[0].numpy()
    positions = np.unique([*range(8), *range(0, 512, 32), *range(504, 512)])
    likeliest = np.argsort(logits[positions])[:, -4:].ravel()
    entries = np.unique([0, vocabulary - 1, *likeliest, *random.choice(vocabulary, 128)])
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    np.savez(
        path,
        tokens=tokens.astype(np.int32),
        positions=positions.astype(np.int32),
        entries=entries.astype(np.int32),
        logits=logits[np.ix_(positions, entries)],
        log_sum_exp=torch.logsumexp(torch.tensor(logits), -1).numpy(),
        answer=tokenizer.decode(greedy(model, np.array(chat), 24), skip_special_tokens=True),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    with torch.no_grad():
        for kind in TINY:
            record_tiny(kind, out / kind)
        record_real(out / "smollm2.npz")
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
