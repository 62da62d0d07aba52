"""Writing a folder that `transformers` loads."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fnpar.exporting import manifest
from fnpar.exporting.folder import destination, drafting, save_weights
from fnpar.exporting.manifest import as_json

_SHARD_BYTES = 2**31


def write_for_transformers(
    tensors: Mapping[str, np.ndarray],
    folder: str | os.PathLike[str],
    *,
    files: Mapping[str, bytes],
    source: Mapping[str, Any],
) -> None:
    """The tensors in float32, beside `files`. The manifest lets a later export replace them."""
    with drafting(destination(folder)) as draft:
        for name, content in files.items():
            (draft / name).write_bytes(content)
        _write_weights(tensors, draft)
        manifest.write(draft, {"for": manifest.TRANSFORMERS, "source": source})


def byte_tokenizer() -> dict[str, bytes]:
    """The files of a tokenizer whose tokens are the bytes of UTF-8."""
    # The library's byte-level steps spell a byte as itself if that prints, or else from U+0100 on.
    others = [*range(33), *range(127, 161), 173]
    vocabulary = {chr(256 + others.index(x) if x in others else x): x for x in range(256)}
    step = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    definition = {"version": "1.0", "added_tokens": [], "pre_tokenizer": step, "decoder": step}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    return {
        "tokenizer.json": as_json(definition | {"model": model}),
        "tokenizer_config.json": as_json(settings),
    }


def _write_weights(tensors: Mapping[str, np.ndarray], draft: Path) -> None:
    """A file at a time, since each needs contiguous copies of its tensors."""
    groups = list(_groups(tensors))
    places: dict[str, str] = {}
    for number, names in enumerate(groups, 1):
        part = f"-{number:05}-of-{len(groups):05}" if len(groups) > 1 else ""
        path = draft / f"model{part}.safetensors"
        values = {name: np.ascontiguousarray(tensors[name], np.float32) for name in names}
        save_weights(values, path, metadata={"format": "pt"})
        places |= dict.fromkeys(names, path.name)
    if len(groups) > 1:
        total = {"total_size": sum(4 * x.size for x in tensors.values())}
        index = as_json({"metadata": total, "weight_map": places})
        (draft / "model.safetensors.index.json").write_bytes(index)


def _groups(tensors: Mapping[str, np.ndarray]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, values in tensors.items():
        if names and size + 4 * values.size > _SHARD_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += 4 * values.size
    yield names
