"""Examples for language models, from text and from files of tokens."""

from fnpar.data._text.examples import text, text_inputs, tokens

__all__ = ["text", "text_inputs", "tokens"]
