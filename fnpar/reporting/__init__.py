"""One HTML page about runs, from their folders. Nothing here imports JAX.

`folders`, `files` and `runs` read the logs, and `settings` groups the runs. `curves`, `layers`,
`scaling` and `tables` work out what each section shows. `plots` and `canvas` draw with Matplotlib,
and `page` fills the Jinja templates in `templates/`.
"""

from fnpar.reporting.folders import read_runs
from fnpar.reporting.numbers import counted
from fnpar.reporting.page import is_report, render

__all__ = ["counted", "is_report", "read_runs", "render"]
