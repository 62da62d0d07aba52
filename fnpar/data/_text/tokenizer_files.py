"""The files of a Hugging Face tokenizer, in a folder or on the Hub."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fnpar._errors import UsageError
from fnpar._extras import require
from fnpar.data._decoding import decode
from fnpar.data._files import PathLike, opened

_MAX_BYTES = 1 << 26
_SETTINGS = "tokenizer_config.json"


def find_tokenizer(name: PathLike) -> tuple[str, dict[str, Any]]:
    """The text of a tokenizer.json, and its settings, given the file, its folder or a Hub name.

    The settings are those of tokenizer_config.json, with what `transformers` keeps in other files.
    """
    path = Path(name).expanduser()
    if isinstance(name, str) and not os.path.exists(path) and not _is_path(name):
        try:
            path = _download(name, "tokenizer.json")
        except FileNotFoundError as error:
            raise UsageError(
                f"There is no file or folder {name}, and no tokenizer.json of that name can be "
                f"fetched from Hugging Face; check the name and the connection. The client says: "
                f"{error}"
            ) from None
        return read_small(path), _settings(path.parent, lambda file: _download(name, file))
    path = path / "tokenizer.json" if os.path.isdir(path) else path
    # Beside a file of another name, they may be another tokenizer's.
    return read_small(path), _settings(path.parent, None) if path.name == "tokenizer.json" else {}


def read_small(path: Path) -> str:
    with opened(path) as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise UsageError(f"{path} is over 64 MiB, the limit for a tokenizer; is it the right file?")
    return decode(content, path)


def _is_path(name: str) -> bool:
    return name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)


def _download(name: str, file: str) -> Path:
    hub = require("huggingface_hub", extra="pretrained", purpose="Loading a tokenizer by name")
    try:
        return Path(hub.hf_hub_download(name, file))
    except (OSError, ValueError, hub.errors.EntryNotFoundError) as error:
        cause = " ".join(str(error).split())
        absent = isinstance(error, hub.errors.EntryNotFoundError)
        if isinstance(error, hub.errors.LocalEntryNotFoundError):  # The Hub has not answered.
            known = hub.try_to_load_from_cache(name, file) is not None
            absent = known or hub.constants.HF_HUB_OFFLINE
        if absent or file != _SETTINGS:
            raise FileNotFoundError(cause) from None
        raise UsageError(
            f"{file} of {name}, which names its end token, cannot be fetched from Hugging Face; "
            f"check the connection, or give the tokenizer's folder. The client says: {cause}"
        ) from None


def _settings(folder: Path, download: Callable[[str], Path] | None) -> dict[str, Any]:
    def find(file: str, *, needed: bool = True) -> Path | None:
        if os.path.isfile(folder / file):
            return folder / file
        try:
            return download(file) if download and needed else None
        except FileNotFoundError:
            return None

    settings = _read_object(find(_SETTINGS))
    if template := find("chat_template.jinja", needed="chat_template" not in settings):
        settings["chat_template"] = read_small(template)
    if not settings.get("eos_token"):
        settings |= _read_object(find("special_tokens_map.json"))
    for key, value in settings.items():
        if key.endswith("_token") and isinstance(value, dict):
            settings[key] = value.get("content")
    return settings


def _read_object(path: Path | None) -> dict[str, Any]:
    content = read_small(path) if path else "{}"
    try:
        return {**json.loads(content, parse_constant=lambda _: None)}
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is not a JSON object ({error}); fetch it again.") from None
