"""`fnpar tune`: timing a config on the job's devices, to find the settings that make it faster.

`measuring` leads. `settings` lists what may change without changing what is learnt, `bench`
compiles and times each choice, and `contest` decides between them. `link` measures the link,
`advice` finds the strategies that would spare it, and `findings` puts it all into words.
"""

from fnpar.experiments.timing.contest import Budget
from fnpar.experiments.timing.measuring import tune

__all__ = ["Budget", "tune"]
