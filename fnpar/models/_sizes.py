"""Checks on the sizes that several models take."""

from __future__ import annotations

from collections.abc import Sequence

from fnpar._checks import positive_int
from fnpar._errors import UsageError

MAX_LAYERS = 1024


def require_layers(layers: int) -> None:
    if positive_int("layers", layers) > MAX_LAYERS:
        raise UsageError(f"layers is {layers}, but must be from 1 to {MAX_LAYERS:,}.")


def require_widths(name: str, widths: Sequence[int]) -> None:
    if len(widths) > MAX_LAYERS:
        raise UsageError(f"{name} lists {len(widths):,} layers, but may have up to {MAX_LAYERS:,}.")
    if any(width < 1 for width in widths):
        raise UsageError(f"{name} is {list(widths)}, but every layer needs a width of 1 or more.")


def require_tokens(model: str, input_shape: Sequence[int]) -> None:
    if len(input_shape) != 1:
        raise UsageError(
            f"{model} takes rows of tokens, but the examples have shape {tuple(input_shape)}; use "
            "data such as text, or another model."
        )
