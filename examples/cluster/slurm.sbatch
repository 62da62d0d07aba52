#!/usr/bin/env bash
# Status: RUN on one node with two CPU tasks, by scripts/one_node_slurm.sh.
#         NOT RUN on several nodes or on GPUs.
#
#   sbatch examples/cluster/slurm.sbatch digits --out /shared/runs/digits
#
# The folder must be on a file system that all nodes share. For GPUs, add --gpus-per-node and as
# many tasks a node; each task takes one. Submit the same command again to resume.

#SBATCH --job-name=fnpar
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time limit, all ranks save the same step and exit.
#SBATCH --signal=TERM@120

srun --label --kill-on-bad-exit "${PYTHON:-python3}" -m fnpar train "$@"
