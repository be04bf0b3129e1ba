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
