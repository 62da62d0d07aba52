"""The train state, and the compiled step that runs a user's function on all replicas.

`state` holds `apply_gradients`, `parallel` compiles the step, and `replicate` maps it over the
replicas that `layout` and `sharding` lay on a mesh. `programs` holds what is done to the traced
function on the way.
"""

from fnpar.collectives import DATA_AXIS, REPLICA_AXES
from fnpar.step.checksums import checksum, without_key_type
from fnpar.step.cost import exchange_cost
from fnpar.step.layout import Layout, nearest_multiples, place
from fnpar.step.meshes import make_mesh
from fnpar.step.metrics import Unreduced, exact, reduce_steps
from fnpar.step.microbatches import gradients
from fnpar.step.parallel import ParallelStep, donates, parallelize, unreduced, without_waiting
from fnpar.step.pipelines import Schedule, pipeline
from fnpar.step.precision import Precision
from fnpar.step.programs import strays_so_far
from fnpar.step.replicate import map_examples
from fnpar.step.sharding import fully_sharded, restricted
from fnpar.step.state import (
    TrainState,
    accumulating,
    is_state,
    map_states,
    require_in_range,
    states_in,
    with_room,
    with_row_numbers,
)

__all__ = [
    "DATA_AXIS",
    "REPLICA_AXES",
    "Layout",
    "ParallelStep",
    "Precision",
    "Schedule",
    "TrainState",
    "Unreduced",
    "accumulating",
    "checksum",
    "donates",
    "exact",
    "exchange_cost",
    "fully_sharded",
    "gradients",
    "is_state",
    "make_mesh",
    "map_examples",
    "map_states",
    "memory",
    "nearest_multiples",
    "parallelize",
    "pipeline",
    "place",
    "reduce_steps",
    "require_in_range",
    "restricted",
    "states_in",
    "strays_so_far",
    "unreduced",
    "with_room",
    "with_row_numbers",
    "without_key_type",
    "without_waiting",
]
