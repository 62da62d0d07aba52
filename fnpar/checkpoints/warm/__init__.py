"""Starting a run from a checkpoint that another program wrote with Orbax.

`source` finds the checkpoint and reads it, `matching` finds a state's trees in it, and `start` puts
them in the state.
"""

from fnpar.checkpoints.warm.source import is_plain_orbax
from fnpar.checkpoints.warm.start import read_params, warm_start

__all__ = ["is_plain_orbax", "read_params", "warm_start"]
