"""Runs a traced step with a sharded optimizer's arrays in slices, one on each device along "data".

The step was traced on whole arrays, so it means what it would mean unsharded. A value stays in
slices while `operations` knows how to compute on them, and is gathered for all else. That needs
its partners to be the same on all replicas, which `variation` tells. `running` joins the two.
"""

from fnpar.step.programs.slices.running import has_marks, run

__all__ = ["has_marks", "run"]
