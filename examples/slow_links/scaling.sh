#!/usr/bin/env bash
# Runs `heterps bench scaling` on CPU nodes that are network namespaces of this machine. Each node
# sends to their switch at RATE, in tc's units. It needs root, and iproute2.
#
#   scaling.sh NODES RANKS_PER_NODE RATE [the options of heterps bench scaling]
#   scaling.sh 2 1 500mbit onehot16 --mode weak --model sparse --out 500mbit.json
set -euo pipefail

if [[ $# -lt 3 || ! $1 =~ ^[1-9][0-9]?$ || ! $2 =~ ^[1-9][0-9]*$ ]]; then
  echo "Usage: $0 NODES RANKS_PER_NODE RATE [OPTIONS], with 1 to 99 nodes" >&2
  exit 2
fi
nodes=$1 ranks=$2 rate=$3
shift 3

switch=heterps-$$ made=()
clean_up() {
  for launcher in $(jobs -p); do kill "$launcher" 2>/dev/null || true; done
  wait
  for name in "${made[@]}"; do ip netns delete "$name"; done
}
trap clean_up EXIT

ip netns add "$switch"
made+=("$switch")
ip -n "$switch" link add name switch up type bridge
for ((node = 0; node < nodes; node++)); do
  name=$switch-$node
  ip netns add "$name"
  made+=("$name")
  ip -n "$switch" link add name "port$node" up master switch type veth peer name cable netns "$name"
  ip -n "$name" address add "192.0.2.$((node + 1))/24" dev cable
  ip -n "$name" link set cable up
  ip -n "$name" link set lo up
  # The burst holds one of the kernel's largest packets, and the queue is too long to drop any.
  tc -n "$name" qdisc add dev cable root tbf rate "$rate" burst 72k limit 64m
done

unset HETERPS_RANKS_PER_NODE
for ((node = 0; node < nodes; node++)); do
  GLOO_SOCKET_IFNAME=cable OMP_NUM_THREADS=1 ip netns exec "$switch-$node" \
    torchrun --nnodes "$nodes" --nproc-per-node "$ranks" --node-rank "$node" \
    --master-addr 192.0.2.1 --master-port 29500 -m heterps bench scaling --device cpu "$@" &
done
for ((node = 0; node < nodes; node++)); do wait -n; done
