"""A model as a folder that JAX can run without fnpar, and predictions from such a folder.

A language model can also be written for `transformers`, by `hugging_face`.
"""

from fnpar.exporting.folder import destination, folder_named
from fnpar.exporting.hugging_face import byte_tokenizer, write_for_transformers
from fnpar.exporting.loading import Model, read_source, read_weights
from fnpar.exporting.manifest import Folder, as_json
from fnpar.exporting.predictions import Predictions, are_predictions
from fnpar.exporting.writing import export, write

__all__ = [
    "Folder",
    "Model",
    "Predictions",
    "are_predictions",
    "as_json",
    "byte_tokenizer",
    "destination",
    "export",
    "folder_named",
    "read_source",
    "read_weights",
    "write",
    "write_for_transformers",
]
