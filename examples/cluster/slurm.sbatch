#!/usr/bin/env bash
# Status: RUN on one node with two CPU tasks, by scripts/one_node_slurm.sh.
#         NOT RUN on several nodes or on GPUs.
#
#   sbatch examples/cluster/slurm.sbatch digits --out /shared/runs/digits
#
# The folder must be on a file system that all nodes share. For GPUs, add --gpus-per-node and as
# many tasks a node; each task takes one. There is no launcher, and so no secret to hand out.
# After scancel, submit the same command again to resume. A preempted job queues again by itself.

#SBATCH --job-name=fnpar
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time limit, all ranks save the same step and exit.
#SBATCH --signal=TERM@120

# srun answers SIGTERM by killing its tasks. So it runs in a session of its own, and this script
# has Slurm pass the signal to the tasks instead, and stays until they have saved.
trap 'scancel --quiet --signal=TERM "$SLURM_JOB_ID"' TERM
setsid srun --label --kill-on-bad-exit "${PYTHON:-python3}" -m fnpar train "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
code=$?

# Slurm may count a job that ends within its grace time as failed, and not as preempted.
if ((code)) && [[ $(squeue -h -j "$SLURM_JOB_ID" -t running -O PreemptTime) == [0-9]* ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
