"""A config under several strategies, replica counts, rates and seeds.

`sweep` lists the runs, `running` trains them, and `standings` puts their scores in a table.
"""

from fnpar.experiments.comparing.running import compare
from fnpar.experiments.comparing.standings import table
from fnpar.experiments.comparing.sweep import trials

__all__ = ["compare", "table", "trials"]
