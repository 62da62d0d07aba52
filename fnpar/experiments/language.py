"""A trained language model and its tokenizer: to generate text, or to export for `transformers`."""

from __future__ import annotations

import codecs
import dataclasses
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from fnpar import data, exporting, models
from fnpar._errors import UsageError
from fnpar.experiments.config import Table
from fnpar.experiments.exports import Saved

_DEFAULT_TOKENS = 256


@dataclasses.dataclass
class LanguageModel:
    """`settings` are those of a generation_config.json."""

    model: Any
    tokenizer: data.Tokenizer | None
    """None if the tokens are bytes."""
    settings: Table

    @classmethod
    def open(cls, name: str, step: int | None, tokenizer: str | None) -> LanguageModel:
        """From a run, an export, or a Hugging Face folder or name."""
        folder = exporting.folder_named(name)
        if name and folder.is_dir() and not (folder / "config.json").exists():
            saved = Saved(name)
            found = _tokenizer(saved, tokenizer)
            if found is None and not _reads_bytes(saved):
                raise UsageError(f"{name} was trained on token numbers; give --tokenizer.")
            weights = jax.tree.map(_widened, saved.read(step)[0])
            model = models.merge_adapters(saved.task.model(**weights))
            if not hasattr(model, "new_cache"):
                model = models.Uncached(model, *saved.description["input_shape"])
            return cls(model, found, _settings(saved, found))
        if step is not None:
            raise UsageError(f"{name} is not a run, and has no steps to choose; leave --step out.")
        source = models.Source(name)
        source.config("generation")  # First, so that a wrong name is reported as a model's.
        found = data.load_tokenizer(tokenizer or name)
        return cls(models.from_transformers(source), found, _with_tokens(source, found))

    def continued(
        self, prompt: str, *, chat: bool, limit: int | None, **sampling: Any
    ) -> Iterator[str]:
        """The text that follows `prompt`, in pieces as they come."""
        tokens, context = self._encoded(prompt, chat), self.model.context
        if not len(tokens):
            raise UsageError("The prompt has no tokens; give some text to continue.")
        room = context + 1 - len(tokens)
        if room < 1 and limit is None:
            raise UsageError(
                f"The prompt has {len(tokens):,} tokens, but the model's context is {context:,}; "
                "use a shorter one."
            )
        limit = limit or min(room, _DEFAULT_TOKENS)
        stop = self.settings.get("eos_token_id", [])
        following = models.generate(self.model, tokens, max_tokens=limit, stop=stop, **sampling)
        if limit > room:
            print(
                f"Warning: the text may grow beyond the model's context of {context:,} tokens, "
                "and then lose its sense.",
                file=sys.stderr,
            )
        if self.tokenizer is None:
            known = (bytes([x]) for x in following if x < 256)  # A vocabulary may be padded.
            return codecs.iterdecode(known, "utf-8", "replace")
        return _pieces(self.tokenizer, tokens.tolist(), following)

    def _encoded(self, prompt: str, chat: bool) -> np.ndarray:
        if self.tokenizer is None:
            if chat:
                raise UsageError("The model reads bytes, and has no chat template; drop --chat.")
            return np.frombuffer(os.fsencode(prompt), np.uint8)
        if not chat:
            return self.tokenizer.prompt(prompt)
        messages = [{"role": "user", "content": prompt}]
        text = self.tokenizer.render(messages, add_generation_prompt=True)
        return self.tokenizer.encode(text, "the prompt")


def export_for_transformers(
    name: str, out: str | None, step: int | None, tokenizer: str | None
) -> str:
    """Returns a sentence on which step it took, and why."""
    saved = Saved(name)
    found = _tokenizer(saved, tokenizer)
    models.require_savable(saved.task.model(*saved.task.shapes))
    if out is None and saved.earlier:
        raise UsageError(f"{name} is an export; give --out for the folder to write.")
    out = str(saved.folder / "transformers") if out is None else out
    saved.require_writable(out)
    if exporting.destination(out) == saved.folder.resolve():
        raise UsageError(f"--out is {out}, which is being exported; choose another folder.")
    files = found.files() if found else exporting.byte_tokenizer() if _reads_bytes(saved) else {}
    settings = _settings(saved, found)
    weights, source, reason = saved.read(step)
    config, tensors = models.for_transformers(saved.task.model(**jax.tree.map(_widened, weights)))
    # Left out, these would be read as those of the first model of the type.
    config |= {
        f"{role}_token_id": settings.get(f"{role}_token_id") for role in ("bos", "eos", "pad")
    }
    config |= {"dtype": "float32", "torch_dtype": "float32"}
    described = {"config.json": config, "generation_config.json": settings}
    described_files = {key: exporting.as_json(value) for key, value in described.items()}
    exporting.write_for_transformers(tensors, out, files=files | described_files, source=source)
    remark = "" if files else ". It has no tokenizer; to add one, export again with --tokenizer"
    reason = "the export's" if saved.earlier else reason
    return f"Exported step {source['step']}, {reason}, to {out}{remark}"


def _tokenizer(saved: Saved, given: str | None) -> data.Tokenizer | None:
    """The run's own. A run on token numbers has the one that is given, or that of its weights."""
    if not data.is_language(saved.description):
        raise UsageError(
            f"{saved.folder} is not a language model: it was trained on "
            f"{saved.config.data.name}, and not on text, tokens or chat."
        )
    stored = data.stored_tokenizer(saved.description)
    if stored or _reads_bytes(saved):
        if given:
            raise UsageError(f"{saved.folder} knows its own tokens; leave --tokenizer out.")
        return stored
    source = _pretrained(saved)
    name = given or (source.name if source and source.has("tokenizer.json") else None)
    return data.load_tokenizer(name) if name else None


def _reads_bytes(saved: Saved) -> bool:
    stored = saved.description["preprocessing"]
    return stored["kind"] == "text" and not stored["tokenizer"]


def _pretrained(saved: Saved) -> models.Source | None:
    section = saved.config.model
    weights = section.arguments.get("weights") if section.name in ("llama", "gpt2") else None
    return models.Source(weights) if weights else None


def _settings(saved: Saved, tokenizer: data.Tokenizer | None) -> Table:
    return _with_tokens(None if _reads_bytes(saved) else _pretrained(saved), tokenizer)


def _with_tokens(source: models.Source | None, tokenizer: data.Tokenizer | None) -> Table:
    """The source's settings for generation. The tokens that end an answer are added."""
    settings = source.generation_config() if source else {}
    ends = settings.get("eos_token_id", [])
    if tokenizer and tokenizer.stops:
        settings["eos_token_id"] = list(dict.fromkeys([*ends, *tokenizer.stops.values()]))
    if tokenizer and tokenizer.begin is not None:
        settings.setdefault("bos_token_id", tokenizer.begin)
    return settings


def _pieces(tokenizer: data.Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """A token's text depends on its neighbours, and a character may take several tokens."""
    row = prompt.copy()  # Part of it might start within a character.
    shown = len(tokenizer.decode(row))
    for token in itertools.chain(tokens, [None]):
        row += [] if token is None else [token]
        text = tokenizer.decode(row)
        if token is None or not text.endswith("\ufffd"):
            yield text[shown:]
            shown = max(shown, len(text))


def _widened(x: Any) -> Any:
    """Frozen weights are stored in the run's compute type."""
    is_float = jax.dtypes.issubdtype(x.dtype, np.floating)
    return x.astype(np.float32) if is_float and x.dtype.itemsize < 4 else x
