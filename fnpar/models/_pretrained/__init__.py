"""Models in the files of `transformers`, whatever their architecture.

`source` finds the files, `settings` checks the values of config.json, and `weights` moves tensors
into and out of a model.
"""

from fnpar.models._pretrained.settings import Settings, show
from fnpar.models._pretrained.source import Source
from fnpar.models._pretrained.weights import Link, filled, tensors_of

__all__ = ["Link", "Settings", "Source", "filled", "show", "tensors_of"]
