"""From a config to its objects: the data, the model and its step, the strategy and the mesh."""

from fnpar.experiments.building.optimization import build_growth, build_schedule, build_strategy
from fnpar.experiments.building.task import Task, batch_like, load_dataset, traffic_of
from fnpar.experiments.building.tuning import variables
from fnpar.experiments.building.workload import Workload, last_step, resolve

__all__ = [
    "Task",
    "Workload",
    "batch_like",
    "build_growth",
    "build_schedule",
    "build_strategy",
    "last_step",
    "load_dataset",
    "meshes",
    "resolve",
    "traffic_of",
    "variables",
]
