"""The options of `srun`: which are read, which ignored and which refused."""

from __future__ import annotations

import os
import re

from tidelane.batch.flags import flags, read_flags
from tidelane.batch.plan import BatchPlan
from tidelane.batch.pyxis import check_image, image_of, volumes_of
from tidelane.batch.steps import StepRequest

_READ = flags("""
    nodes,N= ntasks,n= ntasks-per-node= tasks-per-node= nodelist,w= exclude,x= relative,r=
    cpus-per-task,c= gres= gpus,G= gpus-per-node= gpus-per-task= gpu-bind= overlap label,l
    kill-on-bad-exit,K? wait,W= output,o= error,e= open-mode= chdir,D= export= jobid= mpi=
    unbuffered,u exclusive? exact whole quiet,Q verbose,v preserve-env,E job-name,J=
    distribution,m= container-image= container-mounts= container-workdir= container-name=
    container-env= container-writable no-container-mount-home no-container-remap-root
    no-container-entrypoint
""")
_IGNORED = flags("""
    account,A= partition,p= qos,q= time,t= mem= mem-per-cpu= mem-per-gpu= cpus-per-gpu= cpu-bind=
    cpu_bind= mem-bind= hint= threads-per-core= accel-bind= oversubscribe,s
    overcommit,O no-kill,k? network= cpu-freq= gpu-freq= gres-flags= pty comment=
    constraint,C= reservation= ntasks-per-core= ntasks-per-socket= cores-per-socket= mincpus=
    sockets-per-node= propagate? signal= slurmd-debug= resv-ports? disable-status,X
    container-mount-home container-remap-root container-entrypoint
""")
_REFUSALS = {
    "input,i=": "every task gets srun's input. Redirect it with <",
    "ntasks-per-gpu= gpus-per-socket= tres-per-task=": "use --ntasks and --gpus-per-task",
    "multi-prog het-group=": "a step runs one command. Start an srun for each",
    "bcast?": "files are not copied to the nodes. Use a shared folder",
    "prolog= epilog= task-prolog= task-epilog=": "put those lines in the command",
    "container= container-save=": "name an image in a registry with --container-image",
}
NO_PMI = "Tidelane has no PMI server, so MPI runs only on one node, under mpirun"
REFUSED = {name: why for names, why in _REFUSALS.items() for name in flags(names)}
OPTIONS = {**_READ, **_IGNORED, **flags(" ".join(_REFUSALS))}
_VARIABLES = {
    "SLURM_NTASKS": "ntasks",
    "SLURM_NTASKS_PER_NODE": "ntasks-per-node",
    "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit",
}


def read_options(words: list[str], plan: BatchPlan) -> tuple[dict[str, str], list[str]]:
    """The options, from flags or from variables that the script has set, and the command.

    Raises `ValueError`.
    """
    given, command = read_flags(words, OPTIONS)
    options = {
        name: os.environ[variable]
        for variable, name in _VARIABLES.items()
        if os.environ.get(variable) not in (None, "", plan.env.get(variable))
    }
    options.update((name, value) for name, value, _ in given)
    if "kill-on-bad-exit" in options:
        options["kill-on-bad-exit"] = options["kill-on-bad-exit"] or "1"
    if refused := next((name for name in options if name in REFUSED), None):
        raise ValueError(f"--{refused}: {REFUSED[refused]}")
    if options.get("mpi", "none") != "none":
        raise ValueError(f"--mpi: {NO_PMI}")
    if options.get("export", "ALL").split(",")[0].upper() != "ALL":
        raise ValueError("--export: tasks always get the script's variables. Begin it with ALL")
    if re.split("[:,]", options.get("distribution", "block"))[0] not in ("block", "*"):
        raise ValueError("--distribution: tasks are numbered node by node. Write block")
    _check_container(options, plan)
    if "container-workdir" in options:
        options["chdir"] = options["container-workdir"]
    if not command or ":" in command[:1]:
        raise ValueError("it needs one command to run")
    return options, command


def _check_container(options: dict[str, str], plan: BatchPlan) -> None:
    """The job is in its container already, since sbatch has read these options in the script."""
    try:
        if "container-image" in options:
            check_image(image_of(options["container-image"]), plan.image)
    except ValueError as error:
        raise ValueError(f"--container-image: {error}") from None
    for volume in volumes_of(options.get("container-mounts", "")):
        if volume not in plan.volumes:
            raise ValueError(f"--container-mounts: the job has no {volume}. Give it to sbatch")


def ignored_in(options: dict[str, str]) -> list[str]:
    binding = ["--gpu-bind"] if options.get("gpu-bind", "none") != "none" else []
    return [f"--{name}" for name in options if name in _IGNORED] + binding


def request_of(plan: BatchPlan, options: dict[str, str]) -> StepRequest:
    def number(name: str, text: str | None = None) -> int | None:
        text = options.get(name) if text is None else text
        if text is not None and not text.isdecimal():
            raise ValueError(f"--{name}: {options[name]!r} is not a count")
        return None if text is None else int(text)

    def gpus(name: str) -> int | None:
        return number(name, options[name].rpartition(":")[2]) if name in options else None

    def ranks(name: str) -> tuple[int, ...]:
        known = {n: rank for names in (plan.hosts(), plan.nodes) for rank, n in enumerate(names)}
        hosts = list(filter(None, options.get(name, "").split(",")))
        if unknown := [host for host in hosts if host not in known and name == "nodelist"]:
            raise ValueError(f"--nodelist: {unknown[0]} is not one of {','.join(plan.nodes)}")
        return tuple(known[host] for host in hosts if host in known)

    number("wait")
    per_node = gpus("gpus-per-node")
    for gres in options.get("gres", "").split(","):
        if gres == "none" or gres.split(":")[0] == "gpu":
            count = gres.rpartition(":")[2]
            per_node = int(count) if count.isdecimal() else int(gres != "none")
    return StepRequest(
        nodes=number("nodes", options.get("nodes", "0").partition("-")[0]) or 0,
        tasks=number("ntasks") or 0,
        tasks_per_node=number("ntasks-per-node") or number("tasks-per-node") or 0,
        wanted=ranks("nodelist"),
        excluded=(*ranks("exclude"), *range(min(number("relative") or 0, len(plan.nodes)))),
        gpus=gpus("gpus"),
        gpus_per_node=per_node,
        gpus_per_task=gpus("gpus-per-task"),
        bind_gpus=options["gpu-bind"] != "none" if "gpu-bind" in options else plan.bind_gpus,
        overlap="overlap" in options,
    )
