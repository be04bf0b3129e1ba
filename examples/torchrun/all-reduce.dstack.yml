type: task
name: all-reduce
nodes: 2

commands:
  - |
    cat > all_reduce.py <<'EOF'
    """Every process adds its rank, plus one, to a sum that all of them get."""

    import os

    import torch
    import torch.distributed as dist

    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    total = torch.tensor([rank + 1], device="cuda" if on_gpu else "cpu")
    dist.all_reduce(total)
    print(f"rank {rank} of {size}: the sum is {total.item()}")

    dist.destroy_process_group()
    EOF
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
