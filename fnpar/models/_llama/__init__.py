"""Llama and its relatives.

`network` computes the `architecture`, which `factory` takes from its arguments, or from the
config.json that `files` reads and writes.
"""

from fnpar.models._llama.factory import llama
from fnpar.models._llama.files import link, to_config
from fnpar.models._llama.network import Llama, fuses_attention

__all__ = ["Llama", "fuses_attention", "link", "llama", "to_config"]
