"""A model as a folder that JAX can run without fnpar, and predictions from such a folder."""

from fnpar.exporting.folder import check_free
from fnpar.exporting.loading import Model
from fnpar.exporting.predictions import Predictions
from fnpar.exporting.writing import export

__all__ = ["Model", "Predictions", "check_free", "export", "lowering", "manifest", "writing"]
