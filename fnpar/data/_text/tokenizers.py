"""Hugging Face tokenizers."""

from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np

from fnpar._errors import UsageError
from fnpar._extras import require
from fnpar.data._files import PathLike, decode, opened

_MAX_BYTES = 1 << 26
_PIECE = 1 << 17
# Between two words, or after a lone line break: where no common tokenizer has a token's middle.
_SEAM = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\w)")


def find_tokenizer(name: PathLike) -> str:
    """The text of a tokenizer.json, given the file, its folder or a Hugging Face name."""
    path = Path(name).expanduser()
    if os.path.isdir(path):
        path /= "tokenizer.json"
    elif isinstance(name, str) and not os.path.exists(path) and not _is_path(name):
        hub = require("huggingface_hub", extra="pretrained", purpose="Loading a tokenizer by name")
        try:
            path = Path(hub.hf_hub_download(name, "tokenizer.json"))
        except (OSError, ValueError, hub.errors.EntryNotFoundError) as error:
            raise UsageError(
                f"There is no file or folder {name}, and no tokenizer.json of that name can be "
                "fetched from Hugging Face; check the name and the connection. The client says: "
                + " ".join(str(error).split())
            ) from None
    with opened(path) as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise UsageError(f"{path} is over 64 MiB, the limit for a tokenizer; is it the right file?")
    return decode(content, path)


def _is_path(name: str) -> bool:
    return name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)


class Tokenizer:
    """Text to token numbers, with no special token added and none cut off."""

    def __init__(self, definition: str, source: object) -> None:
        library = require("tokenizers", extra="pretrained", purpose="Tokenizing text")
        try:
            tokenizer = library.Tokenizer.from_str(definition)
            if hasattr(tokenizer, "compile"):  # Version 1.
                tokenizer.truncation = tokenizer.padding = None
                tokenizer = tokenizer.compile()
            else:
                tokenizer.no_truncation()
                tokenizer.no_padding()
        except Exception as error:  # Before version 1, the library raises nothing narrower.
            raise UsageError(
                f"{source} is not a tokenizer ({str(error)[:200]}); give a tokenizer.json, its "
                "folder, or a Hugging Face name."
            ) from None
        self._tokenizer = tokenizer
        self.size: int = max(tokenizer.get_vocab().values(), default=0) + 1

    def encode(self, text: str, source: object) -> np.ndarray:
        """In pieces, since the library takes many times a text's size in memory."""
        pieces, start = [np.zeros(0, np.int32)], 0
        while start < len(text):
            seam = _SEAM.search(text, start + _PIECE, start + 8 * _PIECE)
            end = seam.start() if seam else start + 8 * _PIECE
            try:
                encoding = self._tokenizer.encode(text[start:end], add_special_tokens=False)
            except Exception as error:  # The library raises nothing narrower here either.
                raise UsageError(
                    f"The tokenizer cannot encode {source} ({str(error)[:200]}); use one that has "
                    "a token for unknown words."
                ) from None
            pieces.append(np.array(encoding.ids, np.int32))
            start = end
        return np.concatenate(pieces)
