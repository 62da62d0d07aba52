"""From the folder of a run, or of an earlier export, to an export.

`stored` builds the folder's model anew and finds its weights, and `writing` exports the two.
"""

from fnpar.experiments.exports.writing import export_folder

__all__ = ["export_folder"]
