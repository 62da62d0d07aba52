#!/usr/bin/env bash
# Starts a throwaway one-node Slurm, and submits examples/cluster/slurm.sbatch to it. The job is
# cancelled mid-run and submitted again, and the result must equal that of `fnpar launch -n 2`.
# Before that, it checks that a slow save survives each way to cancel or preempt the example, that
# each way to bind GPUs leaves a task its own, and that srun reports a rank's exit code.
#
#   sudo apt-get install --no-install-recommends slurmctld slurmd slurm-client munge iproute2
#   sudo scripts/one_node_slurm.sh [PYTHON]
#
# Everything runs in namespaces of its own, with loopback as the only network. When the script
# ends, however it ends, the kernel ends the daemons. The system's Slurm settings are not used.
set -euo pipefail

if [[ $$ != 1 ]]; then
  exec unshare --net --uts --pid --mount-proc --kill-child bash "$0" "$@"
fi

PYTHON=$(command -v "${1:-python3}")
example=$(realpath "$(dirname "$0")/../examples/cluster/slurm.sbatch")
work=$(mktemp -d -p /tmp) # Slurm keeps sockets there, whose paths must be short.
export PYTHON JAX_PLATFORMS=cpu SLURM_CONF=$work/slurm.conf
[[ $PYTHON == /* ]] || PYTHON=$PWD/$PYTHON
trap 'status=$?; ((status == 0)) || tail -n 30 "$work"/*.{log,out} >&2; rm -rf "$work"' EXIT
cd "$work"

until_true() {
  for _ in {1..1200}; do
    if eval "$1"; then return; fi
    sleep 0.1
  done
  echo "Gave up waiting for: $1" >&2
  return 1
}

hostname localhost
ip link set lo up
# Slurm resolves names only for address families that have an address besides 127.0.0.1.
ip address add 127.0.0.2/8 dev lo

mkdir state spool
for gpu in {0..3}; do mknod "gpu$gpu" c 1 3; done # Slurm hands out any devices that it is given.
echo "Name=gpu File=$work/gpu[0-3]" >gres.conf
mungekey --create --keyfile munge.key
munged --force --key-file munge.key --socket "$work/munge.socket" --pid-file "$work/munge.pid" \
  --log-file "$work/munge.log" --seed-file "$work/munge.seed" 2>/dev/null
cat >slurm.conf <<CONF
ClusterName=fnpar
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$work/munge.socket
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
SlurmctldLogFile=$work/slurmctld.log
SlurmdLogFile=$work/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SelectType=select/cons_tres
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=localhost CPUs=2 Gres=gpu:4
PartitionName=all Nodes=localhost Default=YES State=UP
PartitionName=gracious Nodes=localhost State=UP GraceTime=60
PartitionName=urgent Nodes=localhost State=UP PriorityTier=2
CONF
slurmctld
slurmd
until_true '[[ $(sinfo --noheader --partition all --format %t) == idle ]]'
queue_is_empty='[[ -z $(squeue --noheader) ]]'

cat >saves_slowly <<SOURCE
#!$PYTHON
import signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("ready", flush=True)
signal.sigwait([signal.SIGTERM])
time.sleep(2)
print("saved", flush=True)
sys.exit(143)
SOURCE
chmod +x saves_slowly

# Submits the example to a partition, runs a command on the job, and expects both tasks to save.
save_survives() {
  job=$(PYTHON=$work/saves_slowly sbatch --parsable -N 1 --ntasks-per-node 2 -p "$1" "$example")
  until_true '[[ $(grep -sc ready "slurm-$job.out") == 2 ]]'
  "${@:2}" "$job"
  until_true '[[ -z $(squeue --noheader --jobs "$job" --states running,completing) ]]'
  [[ $(grep -c saved "slurm-$job.out") == 2 ]]
  echo "Saved after $*."
}
preempt() { sbatch --quiet --partition urgent --ntasks 2 --wrap true; }

save_survives all scancel
save_survives all scancel --signal TERM
save_survives all scancel --signal TERM --batch
save_survives all scancel --signal TERM --full
for partition in all gracious; do
  save_survives "$partition" preempt
  [[ $(squeue --noheader --jobs "$job" --format %T) == PENDING ]]
  scancel "$job"
done

# Compares the tasks' GPUs, as fnpar shares them out, with the expected ones.
gpus_are() {
  srun --ntasks 2 --output task%t "${@:2}" sh -c 'env | grep -E "^(SLURM|CUDA)_"'
  "$PYTHON" -c "from fnpar.cluster.rendezvous import detect, gpus
tasks = [dict(line.strip().split('=', 1) for line in open(f'task{n}')) for n in (0, 1)]
places = gpus.share_out([detect(env).gpus for env in tasks])
seen = [env.get('CUDA_VISIBLE_DEVICES', '0,1,2,3') for env in tasks]
print(*(s if p is None else s.split(',')[p] for s, p in zip(seen, places)))" | grep -x "$1"
}
gpus_are "0 1" --gpus-per-node 4
gpus_are "0,1 2,3" --gpus-per-task 2
gpus_are "0 1" --gpus-per-task 2 --gpu-bind none
gpus_are "0 1" --gpus 4 --gpu-bind closest
gpus_are "3 1" --gpus 4 --gpu-bind map_gpu:3,1
gpus_are "2,3 0,1" --gpus 4 --gpu-bind mask_gpu:0xc,0x3
gpus_are "2 3" --gpus 4 --gpu-bind mask_gpu:0xc

for rank in 0 1; do
  code=0
  srun --ntasks 2 --kill-on-bad-exit "$PYTHON" -c "import sys, time, fnpar, jax
fnpar.init()
sys.exit(7) if jax.process_index() == $rank else time.sleep(600)" >exit.log 2>&1 || code=$?
  grep "task $rank: Exited with exit code 7" exit.log
  ((code != 0))
done

arguments=(digits --set run.steps=500)
submit() { sbatch --parsable --nodes 1 --ntasks-per-node 2 "$example" "${arguments[@]}" --out slurm; }

job=$(submit)
until_true '[[ -d slurm/checkpoints/100 ]]'
scancel "$job"
until_true "$queue_is_empty"
grep "Stopped at step" "slurm-$job.out"

job=$(submit)
until_true "$queue_is_empty"
grep "Resuming at step" "slurm-$job.out"
grep -q '"processes": 2' slurm/summary.json

"$PYTHON" -m fnpar launch -n 2 --log-dir ranks -- \
  "$PYTHON" -m fnpar train "${arguments[@]}" --out launch >launch.log 2>&1
diff <(grep params_sha256 slurm/summary.json) <(grep params_sha256 launch/summary.json)
echo "$(sinfo --version): the same parameters as under fnpar launch."
