#!/usr/bin/env bash
# Starts a throwaway one-node Slurm, submits examples/cluster/slurm.sbatch to it, sends the job
# SIGTERM mid-run, and submits it again. The result must equal that of `fnpar launch -n 2`.
# Before that, it checks that srun reports the exit code of a rank that gives up.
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
NodeName=localhost CPUs=2
PartitionName=all Nodes=localhost Default=YES State=UP
CONF
slurmctld
slurmd
until_true '[[ $(sinfo --noheader --format %t) == idle ]]'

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
queue_is_empty='[[ -z $(squeue --noheader) ]]'

job=$(submit)
until_true '[[ -d slurm/checkpoints/100 ]]'
scancel --signal TERM "$job"
until_true "$queue_is_empty"
grep "Stopped at step" "slurm-$job.out"

job=$(submit)
until_true "$queue_is_empty"
grep "Resuming at step" "slurm-$job.out"
grep '"processes": 2' slurm/summary.json >/dev/null

"$PYTHON" -m fnpar launch -n 2 --log-dir ranks -- \
  "$PYTHON" -m fnpar train "${arguments[@]}" --out launch >launch.log 2>&1
diff <(grep params_sha256 slurm/summary.json) <(grep params_sha256 launch/summary.json)
echo "$(sinfo --version): the same parameters as under fnpar launch."
