"""Fits launchers to a gang, so that each forms one world on it and lets its ranks save.

A launcher whose user has said how many nodes there are is left to that.
"""

import functools
import os
import shlex
import sys
from typing import Any

import torch


def shield_loader_workers(module: Any) -> None:
    """torchrun signals a rank's process group, as it does in a pod or when its gang is resized."""
    set_handlers = module._set_worker_signal_handlers

    def set_handlers_in_own_group() -> None:
        os.setpgid(0, 0)
        set_handlers()

    module._set_worker_signal_handlers = set_handlers_in_own_group


def join_accelerate(module: Any) -> None:
    validate, launch_alone = module._validate_launch_command, module.simple_launcher
    nodes = int(os.environ["NNODES"])

    def validate_for_gang(args: Any) -> Any:
        machines, processes, rank = args.num_machines, args.num_processes, args.machine_rank
        result = validate(args)
        placed_by_config = machines is None and args.num_machines > 1 and args.main_process_ip
        if machines not in (None, nodes) or placed_by_config:
            return result
        if processes is None or processes % nodes:
            args.num_processes = nodes * int(os.environ["PET_NPROC_PER_NODE"])
        args.num_machines = nodes
        args.machine_rank = int(os.environ["NODE_RANK"]) if rank is None else rank
        if not args.main_process_ip:
            args.main_process_ip = os.environ["MASTER_ADDR"]
            args.main_process_port = int(os.environ["MASTER_PORT"])
        # Its default for DeepSpeed is to reach the other nodes by ssh.
        args.deepspeed_multinode_launcher = args.deepspeed_multinode_launcher or "standard"
        return result

    def launch(args: Any) -> None:
        """Accelerate takes this way with one GPU on each node, or none, and gives out no ranks."""
        if args.num_machines == 1 or args.mpirun_hostfile:
            launch_alone(args)
            return
        if args.cpu or not torch.accelerator.is_available():
            os.environ["ACCELERATE_USE_CPU"] = "true"
        module.multi_gpu_launcher(args)

    module._validate_launch_command, module.simple_launcher = validate_for_gang, launch


def join_deepspeed(module: Any) -> None:
    """Through torchrun: DeepSpeed's own way across nodes would pick GPUs that are not the job's."""
    run_alone = module.main

    def main(argv: Any = None) -> Any:
        args = module.parse_args(argv)
        if os.path.isfile(args.hostfile) or args.num_nodes == 1 or args.autotuning:
            return run_alone(argv)
        python = [] if args.no_python else [sys.executable, "-u", *["-m"] * args.module]
        program = shlex.join([*python, args.user_script])
        local_rank = "" if args.no_local_rank else '"--local_rank=$LOCAL_RANK"'
        line = f"exec {program} {local_rank} {shlex.join(args.user_args)}"
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
        return os.execv(sys.executable, [*torchrun, "/bin/sh", "-c", line])

    module.main = main


def join_lightning(module: Any) -> None:
    create = module.Trainer.__init__

    @functools.wraps(create)
    def create_for_gang(trainer: Any, *args: Any, **settings: Any) -> None:
        # Scripts make a second Trainer with one device, to test on one rank after training.
        is_aside = settings.get("devices") == 1 and torch.distributed.is_initialized()
        if not (is_aside or "single" in str(settings.get("strategy")).lower()):
            # Under torchrun the first is the size of an elastic gang as it is now.
            nodes = os.environ.get("GROUP_WORLD_SIZE") or os.environ["NNODES"]
            settings.setdefault("num_nodes", int(nodes))
        create(trainer, *args, **settings)

    module.Trainer.__init__ = create_for_gang
