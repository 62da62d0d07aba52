#!/usr/bin/env bash
# Trains on two "hosts": network namespaces joined by a veth pair, with a launcher in each.
# Mid-run the link is cut and then mended. The job must notice, restart on both hosts, and end
# with the same parameters as an undisturbed run.
#
#   sudo scripts/two_hosts.sh [PYTHON]
#
# Needs root and iproute2. The namespaces have no route to anywhere else, and are removed at exit.
set -euo pipefail

python=${1:-python3}
work=$(mktemp -d)
hosts=("fnpar-$$-0" "fnpar-$$-1")
launchers=()
export JAX_PLATFORMS=cpu FNPAR_STALL_TIMEOUT=${FNPAR_STALL_TIMEOUT:-5}
export FNPAR_SECRET_FILE=$work/secret

clean_up() {
  local status=$?
  if ((status)); then tail -n 40 "$work"/*.log >&2 || true; fi
  for host in "${hosts[@]}"; do
    ip netns pids "$host" 2>/dev/null | xargs -r kill -KILL 2>/dev/null || true
    ip netns delete "$host" 2>/dev/null || true
  done
  rm -rf "$work"
}
trap clean_up EXIT
trap 'exit 143' TERM INT

start() {
  launchers=()
  for node in 0 1; do
    ip netns exec "${hosts[node]}" "$python" -m fnpar launch -n 1 --log-dir "$work/ranks" \
      --nodes 2 --node-rank "$node" --coordinator 10.0.0.1:29500 -- \
      "$python" -m fnpar train digits --set run.steps=400 --out "$work/$1" \
      >"$work/$1-$node.log" 2>&1 &
    launchers+=($!)
  done
}

finish() {
  for launcher in "${launchers[@]}"; do wait "$launcher"; done
}

await() {
  local deadline=$((SECONDS + 90))
  until "$@" 2>/dev/null; do
    ((SECONDS < deadline)) || { echo "Gave up waiting for: $*" >&2; exit 1; }
    sleep 0.02
  done
}

ip netns add "${hosts[0]}"
ip netns add "${hosts[1]}"
ip link add wire netns "${hosts[0]}" type veth peer name wire netns "${hosts[1]}"
for node in 0 1; do
  ip -n "${hosts[node]}" address add "10.0.0.$((node + 1))/24" dev wire
  ip -n "${hosts[node]}" link set lo up
  ip -n "${hosts[node]}" link set wire up
done

start calm
finish

start cut
await test -d "$work/cut/checkpoints/100"
ip -n "${hosts[1]}" link set wire down
await grep -m 1 "No sign of life from rank 1" "$work/cut-0.log"
await grep -m 1 "No sign of life from rank 0" "$work/cut-1.log"
ip -n "${hosts[1]}" link set wire up
finish
grep "Restart" "$work"/cut-?.log --no-filename

grep -q '"processes": 2' "$work/cut/summary.json"
diff <(grep params_sha256 "$work/calm/summary.json") <(grep params_sha256 "$work/cut/summary.json")
echo "Two hosts: the same parameters after a cut link."
