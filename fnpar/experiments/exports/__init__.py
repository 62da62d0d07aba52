"""From the folder of a run, or of an earlier export, to an export.

`stored` builds the folder's model anew. Its weights come from a checkpoint, in `trained`, or from
the earlier export, in `renewal`.
"""

from fnpar.experiments.exports.writing import export_folder

__all__ = ["export_folder"]
