"""Joins the other ranks as the framework named first does, and adds up their numbers."""

import sys

import progress
import torch

if "accelerate" in sys.argv:
    import accelerate

    accelerate.Accelerator()
else:
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # Or it would compile its own collectives.
    deepspeed.init_distributed("gloo")
total = torch.tensor([torch.distributed.get_rank() + 1])
torch.distributed.all_reduce(total)
progress.say(f"total {total.item()} with {' '.join(sys.argv[1:])}")
torch.distributed.destroy_process_group()
