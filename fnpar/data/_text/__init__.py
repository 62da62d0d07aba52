"""Examples for language models, from text, conversations and files of tokens.

`shards` lists the files. `corpora` and `chat` turn them into tokens, which `cache` keeps on disk
and `streams` reads back a row at a time.
"""

from fnpar.data._text.chat import chat
from fnpar.data._text.examples import text, text_inputs, tokens
from fnpar.data._text.tokenizers import Tokenizer, load_tokenizer, stored_tokenizer, text_decoder

__all__ = [
    "Tokenizer",
    "chat",
    "load_tokenizer",
    "stored_tokenizer",
    "text",
    "text_decoder",
    "text_inputs",
    "tokens",
]
