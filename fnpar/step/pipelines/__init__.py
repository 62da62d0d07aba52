"""Runs a stack of layers in stages, each on devices of its own.

`schedule` says what a stage does at each tick, `layers` runs its layers, and `running` joins them.
"""

from fnpar.step.pipelines.running import pipeline
from fnpar.step.pipelines.schedule import Schedule

__all__ = ["Schedule", "pipeline"]
