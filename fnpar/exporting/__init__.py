"""A model as a folder that JAX can run without fnpar, and predictions from such a folder."""

from fnpar.exporting.loading import Model
from fnpar.exporting.predictions import Predictions
from fnpar.exporting.renewal import EarlierExport
from fnpar.exporting.writing import destination, export, write

__all__ = ["EarlierExport", "Model", "Predictions", "destination", "export", "write"]
