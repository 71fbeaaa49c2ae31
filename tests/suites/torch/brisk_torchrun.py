"""The real `torchrun`, spared two waits that are PyTorch's own and take most of a test's time.

Its workers are forked, so none imports PyTorch again, and it misses a node after 5 s, not 15 s.
"""

import os
import sys

import torch._dynamo  # noqa: F401  # Every optimizer imports it.
from torch.distributed.run import main

if "PET_RDZV_CONF" in os.environ:
    os.environ["PET_RDZV_CONF"] += ",keep_alive_interval=1,keep_alive_max_attempt=5"
main(["--start-method=fork", "--run-path", *sys.argv[1:]])
