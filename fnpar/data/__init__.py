"""Data sets, and readers for the files that they come in.

Each kind of file has a subpackage, with a function that makes a `Dataset` of it and one that
prepares a new file for the trained model. A new reader adds the first here, and the second to
`_preprocessing`. `__all__` is for users. The other names here are for the layers above.
"""

from fnpar.data._arrays import arrays, digits, fashion_mnist
from fnpar.data._clicks import clicks
from fnpar.data._dataset import Dataset, describe, is_language
from fnpar.data._decoding import decode
from fnpar.data._inputs import IDS, are_ids, are_keys, count, table_ids
from fnpar.data._labels import LEFT_OUT
from fnpar.data._limits import check_limits
from fnpar.data._preprocessing import read_inputs
from fnpar.data._tables import table
from fnpar.data._text import (
    Tokenizer,
    chat,
    load_tokenizer,
    stored_tokenizer,
    text,
    text_decoder,
    tokens,
)

__all__ = [
    "Dataset",
    "arrays",
    "chat",
    "clicks",
    "digits",
    "fashion_mnist",
    "table",
    "table_ids",
    "text",
    "tokens",
]
