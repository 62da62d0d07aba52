#!/usr/bin/env bash
# Status: NOT RUN on a TPU. Finding a worker's place in its slice is tested against a mock of the
# metadata service, in tests/cluster/test_placement.py.
#
#   examples/cluster/cloud_tpu.sh TPU_NAME ZONE digits --set run.replicas=32 --out gs://BUCKET/run
#
# Every worker needs fnpar and jax[tpu]. Each runs one process, which drives all of its chips, so
# there is no launcher, and no secret to hand out. Run the same command again to resume.
set -euo pipefail

name=$1 zone=$2
shift 2
gcloud compute tpus tpu-vm ssh "$name" --zone "$zone" --worker all \
  --command "python3 -m fnpar train $(printf '%q ' "$@")"
