"""The files of a pretrained model, in a folder or on the Hugging Face Hub. None is unpickled."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fnpar._errors import UsageError
from fnpar._extras import require
from fnpar.models._pretrained.settings import Settings, show

_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_JSON_LIMIT = 2**20
_FLOATS = ("F64", "F32", "F16", "BF16")


@dataclasses.dataclass(frozen=True)
class Stored:
    """One tensor of a safetensors file, whose values are not read until they are asked for."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def require_floats(self) -> None:
        if self.dtype not in _FLOATS:
            raise UsageError(
                f"{self.name} in {self.path} has the type {self.dtype}, but must have one of "
                f"{', '.join(_FLOATS)}; use weights that are not quantized."
            )

    def read(self, index: tuple[slice, ...]) -> np.ndarray:
        """The file is opened each time, since what was read of a mapped file stays in memory."""
        with _opened(self.path) as file:  # NumPy knows bfloat16 because JAX has been imported.
            return file.get_slice(self.name)[index] if index else file.get_tensor(self.name)


class Source:
    """A folder as `save_pretrained` of `transformers` writes it, or such a model's Hub name."""

    def __init__(self, weights: str | os.PathLike[str]) -> None:
        self.name = os.fspath(weights)
        path = os.path.expanduser(self.name)
        self._folder = Path(path) if os.path.isdir(path) else None
        if self._folder:
            return
        if os.path.exists(path):
            raise UsageError(
                f"{self.name} is a file; give the folder with config.json and {_WHOLE}."
            )
        if not (isinstance(weights, str) and _HUB_NAME.fullmatch(weights)):
            raise UsageError(
                f"{self.name!r} is neither a folder nor a Hugging Face name "
                'such as "distilbert/distilgpt2".'
            )

    def config(self, model: str) -> Settings:
        """What config.json says. Messages call our implementation `model`."""
        path = self._find("config.json")
        if path is None:
            raise UsageError(f"{self.name} has no config.json; put the model's beside its weights.")
        return Settings(path, _read_object(path), model)

    def generation_config(self) -> dict[str, Any]:
        """Its settings, or else config.json's special tokens. Any "eos_token_id" is a list."""
        keys = ("bos_token_id", "eos_token_id", "pad_token_id")
        if path := self._find("generation_config.json"):
            settings = _read_object(path)
        else:
            config = self.config("generation")
            path, settings = config.path, {key: config.get(key) for key in keys}
        ignored = ("_from_model_config", "transformers_version")
        settings = {k: v for k, v in settings.items() if v is not None and k not in ignored}
        ends = settings.get("eos_token_id", [])
        ends = ends if isinstance(ends, list) else [ends]
        if any(type(end) is not int for end in ends):
            raise UsageError(f"{path} has eos_token_id = {show(ends)}, but needs token numbers.")
        return settings | ({"eos_token_id": ends} if ends else {})

    def has(self, name: str) -> bool:
        return self._find(name) is not None

    def tensors(self) -> Iterator[Stored]:
        for path in self._shards():
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    header = file.get_slice(name)
                    yield Stored(path, name, tuple(header.get_shape()), header.get_dtype())

    def require_context(self, context: int, input_shape: Sequence[int] | None) -> None:
        if input_shape is not None and not (len(input_shape) == 1 and input_shape[0] <= context):
            raise UsageError(
                f"{self.name} takes rows of up to {context:,} tokens, but the examples have shape "
                f"{tuple(input_shape)}; use text with a context of {context:,} or less."
            )

    def require_vocabulary(self, vocabulary: int, classes: int | None, padding: int = 0) -> None:
        if classes is not None and not vocabulary - padding <= classes <= vocabulary:
            raise UsageError(
                f"{self.name} has a vocabulary of {vocabulary:,} tokens, but the data has "
                f"{classes:,} classes; encode the text with the model's own tokenizer (in a "
                "config, data.tokenizer), or for a file of its tokens set data.classes."
            )

    def _shards(self) -> Iterator[Path]:
        if whole := self._find(_WHOLE):
            yield whole
            return
        index = self._find(_INDEX)
        if index is None:
            raise UsageError(
                f"{self.name} has neither {_WHOLE} nor {_INDEX}. fnpar never opens pickles such "
                "as pytorch_model.bin, which can run code. If you trust one, load it with "
                "transformers, and write safetensors with `save_pretrained`."
            )
        places = _read_object(index).get("weight_map")
        if not isinstance(places, dict) or not all(map(_is_shard_name, places.values())):
            raise UsageError(
                f"{index} needs a weight_map from each tensor to the name of a .safetensors file "
                "beside it; save the model again."
            )
        for name in sorted(set(places.values())):
            if (path := self._find(name)) is None:
                raise UsageError(f"{index} lists {name}, which is missing; fetch it.")
            yield path

    def _find(self, name: str) -> Path | None:
        if self._folder:
            return self._folder / name if os.path.isfile(self._folder / name) else None
        hub = require("huggingface_hub", extra="pretrained", purpose="Loading a model by name")
        try:
            return Path(hub.hf_hub_download(self.name, name))
        except hub.errors.LocalEntryNotFoundError as error:
            if hub.try_to_load_from_cache(self.name, name) is not None:
                return None  # The cache remembers that the Hub has no such file.
            failure: Exception = error
        except hub.errors.EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            failure = error
        cause = " ".join(str(failure).split())
        raise UsageError(
            f"There is no folder {self.name}, and {name} of a model of that name cannot be fetched "
            f"from Hugging Face; check the name and the connection. The client says: {cause}"
        )


def _opened(path: Path) -> Any:
    safetensors = require("safetensors", extra="pretrained", purpose="Reading weights")
    try:
        return safetensors.safe_open(path, framework="numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise UsageError(
            f"Cannot read {path} as safetensors: {error}. If it is cut short, or is a pointer of "
            "Git LFS, fetch it again."
        ) from None


def _is_shard_name(name: Any) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[\w.-]+\.safetensors", name))


def _read_object(path: Path) -> dict[str, Any]:
    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if table.setdefault(key, value) not in (value,):
                raise ValueError(f"{key} is given twice")
        return table

    try:
        if path.stat().st_size > _JSON_LIMIT:
            raise ValueError("it is larger than the limit of 1 MiB")
        content = json.loads(path.read_bytes(), object_pairs_hook=without_conflicts)
        if not isinstance(content, dict):
            raise ValueError("it does not start with {")
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(
            f"Cannot read {path} as a JSON object: {error}. Correct it, or fetch it again."
        ) from None
    return content
