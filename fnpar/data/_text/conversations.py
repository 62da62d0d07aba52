"""One example of chat: its tokens, and which of them are answers."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fnpar._errors import UsageError
from fnpar.data._json_lines import keys_of, kind_of
from fnpar.data._text.tokenizers import Tokenizer

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_MARK = "\U0010fffd"  # A character for private use.


class Encoded(NamedTuple):
    tokens: np.ndarray
    counts: np.ndarray
    cut: bool  # Whether some of the answers did not fit.


def encode_example(record: Mapping[str, Any], tokenizer: Tokenizer, length: int) -> Encoded:
    """The first `length` tokens. An error's message is to follow the place of the example."""
    prompt, completion = record.get("prompt"), record.get("completion")
    if record.get("messages") is not None:
        messages, first = _messages(record["messages"], "messages"), 0
    elif isinstance(prompt, list) and isinstance(completion, list):
        messages = _messages(prompt, "prompt") + _messages(completion, "completion")
        first = len(prompt)
    elif isinstance(prompt, str) and isinstance(completion, str):
        return _joined(prompt, completion, tokenizer, length)
    elif "prompt" in record and "completion" in record:
        raise UsageError(
            f"'prompt' is {kind_of(prompt)} and 'completion' is {kind_of(completion)}, but both "
            "must be strings, or both lists of messages."
        )
    else:
        raise UsageError(
            f"the object has {keys_of(record)}, but needs 'messages', or 'prompt' and 'completion'."
        )
    answers = [i for i, x in enumerate(messages) if i >= first and x["role"] == "assistant"]
    if not (answers := [i for i in answers if messages[i].get("weight") != 0]):
        raise UsageError(
            "there is no answer to learn from; add a message with the role 'assistant'."
        )
    return _Conversation(messages, _tools(record.get("tools")), tokenizer).encoded(answers, length)


def _tools(given: Any) -> list[Any] | None:
    if isinstance(given, str):  # As data sets store them, whose columns need one type.
        with contextlib.suppress(ValueError, RecursionError):
            given = json.loads(given.strip() or "null")
    if given is not None and not isinstance(given, list):
        raise UsageError(f"'tools' is {kind_of(given)}, but must be a list.")
    return given or None


def _messages(given: Any, key: str) -> list[Message]:
    if not isinstance(given, list):
        raise UsageError(f"{key!r} is {kind_of(given)}, but must be a list of messages.")
    messages = []
    for number, message in enumerate(given, 1):
        if not isinstance(message, dict) or "role" not in message:
            what = (
                f"has {keys_of(message)}" if isinstance(message, dict) else f"is {kind_of(message)}"
            )
            raise UsageError(f"message {number} {what}, but needs 'role' and 'content'.")
        role, content = str(message["role"]).strip().lower(), message.get("content")
        if role not in _ROLES:
            raise UsageError(
                f"message {number} has the role {role[:60]!r}; use 'system', 'user', "
                "'assistant' or 'tool'."
            )
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            what = kind_of(content) if "content" in message else "missing"
            raise UsageError(f"the 'content' of message {number} is {what}, but must be text.")
        if message.get("weight") not in (None, 0, 1):
            raise UsageError(
                f"the 'weight' of message {number} is {str(message['weight'])[:60]!r}, but must be "
                "the number 0 or 1."
            )
        # Tables fill the keys that only other messages have, and templates ask which are there.
        present = {key: x for key, x in message.items() if x not in (None, [])}
        messages.append({**present, "role": role, "content": content or ""})
    return messages


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _joined(prompt: str, completion: str, tokenizer: Tokenizer, length: int) -> Encoded:
    asked, tokens = tokenizer.prompt(prompt), tokenizer.prompt(prompt + completion)
    if (start := _shared(asked, tokens)) < len(asked):
        # A token spans both. But when the model answers, it has read the prompt's own tokens.
        apart = np.concatenate([asked, tokenizer.encode(completion, "the completion")])
        if tokenizer.decode(apart) == tokenizer.decode(tokens):
            tokens, start = apart, len(asked)
    if tokens[start:][-1:].tolist() != [tokenizer.end]:
        tokens = np.pad(tokens, (0, 1), constant_values=tokenizer.end or 0)
    return Encoded(
        tokens[:length], (np.arange(len(tokens)) >= start)[:length], len(tokens) > length
    )


class _Conversation:
    """Finds the answers in the template's text, by how that changes when a message does."""

    def __init__(self, messages: list[Message], tools: Any, tokenizer: Tokenizer) -> None:
        self._messages, self._tools, self._tokenizer = messages, tools, tokenizer
        self._text = tokenizer.render(messages, tools=tools)
        self._stop = re.compile("|".join(map(re.escape, tokenizer.stops)))

    def encoded(self, answers: list[int], length: int) -> Encoded:
        encode = functools.partial(self._tokenizer.encode, source="the messages")
        # `tokens` are those of the text from `offset` on, behind the `done` ones before that.
        tokens, done, offset, spans = encode(self._text), np.zeros(0, np.int32), 0, []
        for start, end, closed in self._spans(answers):
            before, through = encode(self._text[offset:start]), encode(self._text[offset:end])
            if closed:
                spans.append([len(done) + _shared(x, tokens) for x in (before, through)])
            else:  # The text is parted, or the answer's last mark might join a line break.
                first = len(done) + _shared(before, through)
                done = np.concatenate([done, through, [self._tokenizer.end or 0]])
                tokens, offset = encode(self._text[end:]), end
                spans.append([first, len(done)])
            if spans[-1][1] > length:
                break
        tokens = np.concatenate([done, tokens])
        counts = np.zeros(len(tokens), bool)
        for start, end in spans:
            counts[start:end] = True
        return Encoded(tokens[:length], counts[:length], bool(counts[length:].any()))

    def _spans(self, answers: list[int]) -> Iterator[tuple[int, int, bool]]:
        """Each answer's characters, and whether they end with a token that stops the model."""
        for index in answers:
            message = self._messages[index]
            if message.get("tool_calls") and not self._shows_calls(index):
                raise UsageError(
                    f"the chat template leaves out the 'tool_calls' of message {index + 1}; give "
                    "the data a template that has them, or write them into the 'content'."
                )
            end = self._place(index, message["content"] + _MARK)
            if end is None and not message.get("tool_calls"):
                raise UsageError(f"the chat template leaves out the text of message {index + 1}.")
            start = self._start(index)
            following = self._place(index + 1, _MARK) if index + 1 < len(self._messages) else None
            stop = self._stop.search(self._text, end or start or 0, following or len(self._text))
            if start is None or (not stop and message.get("tool_calls")):
                raise UsageError(
                    f"the chat template shows no end to the calls in message {index + 1}."
                )
            yield start, stop.end() if stop else end or start, bool(stop)

    def _shows_calls(self, index: int) -> bool:
        messages = self._messages.copy()
        messages[index] = {key: x for key, x in messages[index].items() if key != "tool_calls"}
        return self._tokenizer.render(messages, tools=self._tools) != self._text

    def _start(self, index: int) -> int | None:
        """After the text that prompts for an answer, if that is there; or else at the content."""
        render = functools.partial(
            self._tokenizer.render, self._messages[:index], tools=self._tools
        )
        asked = render(add_generation_prompt=True) if index else ""
        after = len(asked) if asked and self._text.startswith(asked) else None
        if after and asked != render():
            return after
        return self._place(index, _MARK + self._messages[index]["content"]) or after

    def _place(self, index: int, content: str) -> int | None:
        """Where the text first differs if a message has that content; None if it does not."""
        messages = self._messages.copy()
        messages[index] = messages[index] | {"content": content}
        text = self._tokenizer.render(messages, tools=self._tools)
        return None if text == self._text else _shared(_codes(text), _codes(self._text))


def _codes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def _shared(a: np.ndarray, b: np.ndarray) -> int:
    """How many items two vectors start with alike."""
    size = min(len(a), len(b))
    differing = np.flatnonzero(a[:size] != b[:size])
    return int(differing[0]) if differing.size else size
