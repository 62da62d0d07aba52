"""Hugging Face tokenizers, with their special tokens and their chat template."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fnpar._errors import UsageError
from fnpar._extras import require
from fnpar.data._files import PathLike
from fnpar.data._text.templates import Template
from fnpar.data._text.tokenizer_files import find_tokenizer

_PIECE = 1 << 17
# Between two words, or after a lone line break: where no common tokenizer has a token's middle.
_SEAM = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\w)")
# For a tokenizer whose settings name no end token, as GPT-2's do not.
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


def load_tokenizer(name: PathLike) -> Tokenizer:
    """From a tokenizer.json, its folder, or the name of a model on Hugging Face."""
    return Tokenizer(*find_tokenizer(name), source=name)


def stored_tokenizer(description: Mapping[str, Any]) -> Tokenizer | None:
    """The one that made the training data's tokens, if any did."""
    stored = description.get("preprocessing") or {}
    if stored.get("kind") not in ("text", "chat") or not stored["tokenizer"]:
        return None
    return Tokenizer(
        stored["tokenizer"], stored.get("tokenizer_config", {}), "The stored tokenizer"
    )


def text_decoder(description: Mapping[str, Any]) -> Callable[[Iterable[int]], str] | None:
    """From a model's tokens to text, if it was trained on text."""
    if tokenizer := stored_tokenizer(description):
        return tokenizer.decode
    if (description.get("preprocessing") or {}).get("kind") == "text":
        return lambda tokens: bytes(x for x in tokens if x < 256).decode(errors="replace")
    return None


class Tokenizer:
    """Text to token numbers and back, with no special token added and none cut off.

    Attributes:
        size: The largest token's number plus one.
        begin: The token that the tokenizer puts before a text, if it does.
        end: The token that ends a text, if there is one.
    """

    def __init__(self, definition: str, settings: Mapping[str, Any], source: object) -> None:
        library = require("tokenizers", extra="pretrained", purpose="Tokenizing text")
        try:
            tokenizer = library.Tokenizer.from_str(definition)
            if hasattr(tokenizer, "compile"):  # Version 1.
                tokenizer.truncation = tokenizer.padding = None
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_truncation()
                tokenizer.no_padding()
            around = tokenizer.encode("", add_special_tokens=True).ids
        except Exception as error:  # Before version 1, the library raises nothing narrower.
            raise UsageError(
                f"{source} is not a tokenizer ({str(error)[:200]}); give a tokenizer.json, its "
                "folder, or a Hugging Face name."
            ) from None
        self._tokenizer, self._source, vocabulary = tokenizer, source, tokenizer.get_vocab()
        added = {x["content"] for x in json.loads(definition).get("added_tokens") or ()}
        self._added = {x: vocabulary[x] for x in added if x in vocabulary}
        self.size: int = max(vocabulary.values(), default=0) + 1
        end = settings.get("eos_token") or next((x for x in _USUAL_ENDS if x in self._added), None)
        self.end: int | None = vocabulary.get(str(end)) if end else None
        first = vocabulary.get(str(settings.get("bos_token")))
        leads = around and (around[0] != self.end or around[0] == first)
        self.begin: int | None = around[0] if leads else None
        if settings.get("add_bos_token") is True and first is not None:
            self.begin = first
        self._adds_begin = self.begin is not None and around[:1] != [self.begin]
        self.stored = {
            "tokenizer": definition,
            "tokenizer_config": {**settings, **({"eos_token": end} if end else {})},
        }

    def files(self) -> dict[str, bytes]:
        """What `AutoTokenizer` of `transformers` loads, by name."""
        # A model's own class would rebuild the tokenizer, and split some texts in another way.
        settings = self._settings | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
        }
        settings.pop("auto_map", None)  # It names code, which is not carried along.
        definition = str(self.stored["tokenizer"])
        if self._adds_begin:  # That class pays no heed to add_bos_token.
            definition = _beginning_with(definition, settings["bos_token"], self.begin)
        return {
            "tokenizer.json": definition.encode(),
            "tokenizer_config.json": (json.dumps(settings, indent=2) + "\n").encode(),
        }

    def is_like(self, other: Tokenizer) -> bool:
        """Whether most tokens have the same numbers in both, as when some have only been added."""
        ours, theirs = self._tokenizer.get_vocab(), other._tokenizer.get_vocab()
        return 2 * len(ours.items() & theirs.items()) > len(theirs)

    def encode(self, text: str, source: object) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.int32), *self.encode_each(pieces([text]), source)])

    def encode_each(self, texts: Iterable[str], source: object) -> list[np.ndarray]:
        """On all cores. The library takes many times their size in memory."""
        valid = [x if x.isascii() else x.encode(errors="replace").decode() for x in texts]
        try:
            encodings = self._tokenizer.encode_batch(valid, add_special_tokens=False)
        except Exception as error:  # The library raises nothing narrower here either.
            raise UsageError(
                f"The tokenizer cannot encode {source} ({str(error)[:200]}); use one that has "
                "a token for unknown words."
            ) from None
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def prompt(self, text: str) -> np.ndarray:
        """A text that no template has made, with the begin token if the tokenizer has one."""
        tokens = self.encode(text, "the prompt")
        if self.begin is None or tokens[:1].tolist() == [self.begin]:
            return tokens
        return np.insert(tokens, 0, self.begin)

    def decode(self, tokens: Iterable[int]) -> str:
        known = [int(token) for token in tokens if 0 <= token < self.size]
        return self._tokenizer.decode(known, skip_special_tokens=False)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = False,
        tools: Any = None,
    ) -> str:
        """The text that the chat template makes of `messages`."""
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        if (template := self._templates.get(name)) is None:
            raise UsageError(
                f"{self._source} has no chat template. Use the tokenizer of a model that was tuned "
                "for chat, give the data a template, or write prompts and completions."
            )
        return template.render(messages, add_generation_prompt=add_generation_prompt, tools=tools)

    @functools.cached_property
    def stops(self) -> dict[str, int]:
        """The tokens that end an answer: the end token, and the template's own if it has one."""
        found = {} if self.end is None else {self._settings["eos_token"]: self.end}
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ue000"}]
        try:
            after = self.render(probe).partition("\ue000")[2].lstrip()
        except UsageError:
            return found
        closing = [x for x in self._added if x.strip() and after.startswith(x)]
        return found | {x: self._added[x] for x in sorted(closing, key=len)[-1:]}

    @property
    def _settings(self) -> Any:
        return self.stored["tokenizer_config"]

    @functools.cached_property
    def _templates(self) -> dict[str, Template]:
        given = self._settings.get("chat_template") or []
        named = given if isinstance(given, list) else [{"name": "default", "template": given}]
        tokens = {key: x for key, x in self._settings.items() if key.endswith("_token") and x}
        return {
            str(x.get("name")): Template(x["template"], tokens)
            for x in named
            if isinstance(x, dict) and isinstance(x.get("template"), str)
        }


def _beginning_with(definition: str, token: str, number: int | None) -> str:
    """A tokenizer.json whose last step puts that token before each text."""
    begin = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    step = {
        "type": "TemplateProcessing",
        "single": [begin, first],
        "pair": [begin, first, begin, second],
        "special_tokens": {token: {"id": token, "ids": [number], "tokens": [token]}},
    }
    content = json.loads(definition)
    if earlier := content.get("post_processor"):
        step = {"type": "Sequence", "processors": [earlier, step]}
    return json.dumps(content | {"post_processor": step})


def pieces(parts: Iterable[str]) -> Iterator[str]:
    """The text that `parts` make up, in pieces of a size to tokenize, however it was parted."""
    text, start = "", 0

    def next_end() -> int:
        seam = _SEAM.search(text, start + _PIECE, start + 8 * _PIECE)
        return seam.start() if seam else start + 8 * _PIECE

    for part in parts:
        text, start = text[start:] + part, 0
        while len(text) - start > 8 * _PIECE:
            yield text[start : (start := next_end())]
    while start < len(text):
        yield text[start : (start := next_end())]
