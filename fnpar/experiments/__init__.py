"""The config, and the run, comparison or export that it describes.

`config` reads and checks a config, and `building` makes its data, model and strategy. With those,
`training` runs it in a folder, `planning` estimates its cost, `timing` looks for faster settings,
`comparing` trains variations of it, and `exports` turns a run's folder into an export. `language`
generates text with one, and writes it for `transformers`.

Only `config` can be imported without JAX, and so before `fnpar.init`.
"""

from fnpar.experiments.wording import printable

__all__ = [
    "building",
    "comparing",
    "config",
    "exports",
    "language",
    "planning",
    "printable",
    "timing",
    "training",
]
