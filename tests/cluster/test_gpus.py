"""Sharing out GPUs under a scheduler. Slurm 22.05 sets the variables so on a node of eight."""

import pytest

from fnpar import UsageError
from fnpar.cluster.rendezvous import detect
from fnpar.cluster.rendezvous.gpus import share_out

ALL = "0,1,2,3,4,5,6,7"
PAIRS = ["0,1", "2,3", "4,5", "6,7"]
LOW, HIGH = "0,1,2,3", "4,5,6,7"


def slurm(bound, *, cgroup=False, nodes=1, **more):
    """The choices of tasks that are bound to the given GPUs, on each of the nodes."""
    views = []
    for node in range(nodes):
        for local, gpus in enumerate(bound):
            env = {
                "SLURM_STEP_NUM_TASKS": nodes * len(bound),
                "SLURM_STEP_NUM_NODES": nodes,
                "SLURM_STEP_NODELIST": f"gpu[0-{nodes}]",
                "SLURM_PROCID": len(views),
                "SLURM_LOCALID": local,
                "SLURM_NODEID": node,
                "SLURM_GPUS_ON_NODE": 8,
                "SLURM_STEP_GPUS": gpus,
                "CUDA_VISIBLE_DEVICES": gpus and (ALL[: len(gpus)] if cgroup else gpus),
            }
            env = {name: str(value) for name, value in (env | more).items() if value is not None}
            views.append(detect(env).gpus)
    return share_out(views)


@pytest.mark.parametrize("cgroup", [False, True])
@pytest.mark.parametrize(
    ("bound", "places"),
    [
        pytest.param([ALL] * 4, [0, 1, 2, 3], id="gpus-per-node"),
        pytest.param([ALL], [None], id="one task"),
        pytest.param([None] * 4, [0, 1, 2, 3], id="gpu-bind=none"),
        pytest.param(PAIRS, [None] * 4, id="gpus-per-task, mask_gpu"),
        pytest.param([LOW, HIGH], [None] * 2, id="gpus-per-task=4"),
        pytest.param(list("3210"), [None] * 4, id="map_gpu, single"),
        pytest.param([LOW, HIGH] * 2, [0, 0, 1, 1], id="closest, cyclic"),
        pytest.param([LOW, LOW, HIGH], [0, 1, 0], id="closest, block"),
    ],
)
def test_each_task_gets_gpus_that_no_other_takes(bound, places, cgroup):
    assert slurm(bound, cgroup=cgroup, nodes=2) == places * 2


@pytest.mark.parametrize(
    ("tasks", "hints"),
    [
        (4, {"SLURM_STEP_GPUS": None, "SLURM_GPUS_ON_NODE": None}),
        (2, {"SLURM_STEP_GPUS": None, "SLURM_GPUS_ON_NODE": None, "SLURM_GPUS_PER_TASK": "a100:2"}),
        (2, {"SLURM_STEP_GPUS": LOW}),
    ],
)
def test_tasks_that_all_see_0_and_1_in_their_cgroups_keep_both(tasks, hints):
    assert slurm(PAIRS[:tasks], cgroup=True, **hints) == [None] * tasks


@pytest.mark.parametrize("choice", [{"JAX_LOCAL_DEVICE_IDS": "1"}, {"JAX_PLATFORMS": "cpu"}])
def test_more_tasks_than_gpus_are_refused_unless_the_user_has_chosen(choice):
    with pytest.raises(UsageError, match="3 tasks share the GPUs 0,1"):
        slurm(["0,1"] * 3)
    assert slurm(["0,1"] * 3, **choice) == [None] * 3


@pytest.mark.parametrize(
    ("seen", "places"), [([LOW] * 2, [0, 1]), (PAIRS[:2], [None] * 2), (["0", "1"], [None] * 2)]
)
def test_open_mpi(seen, places):
    job = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    envs = [
        job | {"OMPI_COMM_WORLD_RANK": str(rank), "CUDA_VISIBLE_DEVICES": gpus}
        for rank, gpus in enumerate(seen)
    ]
    assert share_out([detect(env).gpus for env in envs]) == places
