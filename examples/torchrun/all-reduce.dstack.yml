type: task
name: all-reduce
nodes: 2

files:
  - all_reduce.py

commands:
  # On hosts without Docker, install torch beforehand.
  - command -v torchrun >/dev/null || pip install torch numpy
  # Gloo goes by the host's name, which is often a loopback address. This is the default route's interface.
  - |
    interface=$(awk '$2 == "00000000" { print $1; exit }' /proc/net/route)
    export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-$interface}
  - >
    torchrun
    --nnodes=$DSTACK_NODES_NUM
    --node_rank=$DSTACK_NODE_RANK
    --nproc_per_node=$((DSTACK_GPUS_PER_NODE > 0 ? DSTACK_GPUS_PER_NODE : 1))
    --master_addr=$DSTACK_MASTER_NODE_IP
    --master_port=29500
    all_reduce.py
