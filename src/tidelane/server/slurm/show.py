"""What `scontrol show` prints. Keys that mean nothing in Tidelane are left out."""

from tidelane.model.amounts import MAX_SPAN
from tidelane.server.slurm.invocation import CLUSTER_NAME, SLURM_VERSION, Invocation
from tidelane.server.slurm.job import SlurmJob
from tidelane.server.slurm.node import SlurmNode
from tidelane.server.slurm.notation import NULL, duration, hostlist, moment, size, tres
from tidelane.server.slurm.squeue import MIN_JOB_AGE_S


def job_lines(job: SlurmJob) -> list[str]:
    workload, zone, array = job.workload, job.call.zone, ""
    if workload.array:
        array = f"ArrayJobId={workload.array} ArrayTaskId={job.task_id} "
        array += f"ArrayTaskThrottle={n} " if (n := job.spec.array_parallel) else ""
    eligible_ns = max(workload.begin_ns, job.submitted_ns)
    held = job.reason in ("JobHeldUser", "JobHeldAdmin", "Dependency")
    files = (("StdErr", "error"), ("StdIn", "input"), ("StdOut", "output"))
    lines = [
        f"JobId={job.raw_id} {array}JobName={job.name}",
        f"UserId={workload.owner}({job.call.uid_of(workload.owner)})",
        f"Priority={job.spec.priority} Account={job.account} QOS={job.qos}",
        f"JobState={job.state} Reason={job.reason} Dependency={job.dependency}",
        f"Requeue={job.slurm.requeue:d} Restarts={workload.attempt} BatchFlag=1 Reboot=0 "
        f"ExitCode={job.exit_code}",
        f"RunTime={duration(job.elapsed_ns)} TimeLimit={duration(job.limit_ns)} TimeMin=N/A",
        f"SubmitTime={moment(job.submitted_ns, zone)} "
        f"EligibleTime={moment(None if held else eligible_ns, zone)}",
        f"StartTime={moment(job.started_ns, zone)} EndTime={moment(job.ends_ns, zone)} "
        "Deadline=N/A",
        f"Partition={job.partition}",
        f"NodeList={hostlist(job.nodes)}",
        job.batch_host and f"BatchHost={job.batch_host}",
        f"NumNodes={job.node_count} NumCPUs={job.cpus} NumTasks={job.tasks} "
        f"CPUs/Task={job.slurm.cpus_per_task or 1}",
        f"TRES={tres(job.tres)}",
        f"MinCPUsNode={job.cpus_per_node} MinMemoryNode={size(job.spec.memory)}",
        f"WorkDir={job.workdir or NULL}",
        job.comment and f"Comment={job.comment} ",
        *(f"{key}={path}" for key, stream in files if (path := job.stream(stream))),
        job.gres and f"TresPerNode={job.gres}",
    ]
    return list(filter(None, lines))


def node_lines(node: SlurmNode, partitions: list[str]) -> list[str]:
    flag = "" if node.is_open else "+DRAIN"
    state = "DOWN+NOT_RESPONDING" if node.state == "down*" else node.use.upper() + flag
    booked = {
        "cpu": node.cpus_booked,
        "mem": node.memory_booked_mib and size(node.memory_booked_mib),
        "gres/gpu": len(node.gpus_booked),
    }
    lines = [
        f"NodeName={node.name}",
        f"CPUAlloc={node.cpus_booked} CPUEfctv={node.cpus} CPUTot={node.cpus}",
        f"AvailableFeatures={NULL}",
        f"Gres={node.gres}",
        f"NodeAddr={node.address} NodeHostName={node.name}",
        f"RealMemory={node.memory_mib} AllocMem={node.memory_booked_mib}",
        f"State={state}",
        f"Partitions={','.join(partitions)} ",
        f"CfgTRES={_capacity([node], with_count=False)}",
        f"AllocTRES={tres(booked)}",
    ]
    return [*lines, f"Reason={node.reason}"] if node.reason else lines


def partition_lines(name: str, is_default: bool, nodes: list[SlurmNode]) -> list[str]:
    return [
        f"PartitionName={name}",
        f"AllocNodes=ALL Default={'YES' if is_default else 'NO'} QoS=N/A",
        "DefaultTime=NONE Hidden=NO",
        "MaxNodes=UNLIMITED MaxTime=UNLIMITED MinNodes=0 MaxCPUsPerNode=UNLIMITED",
        f"Nodes={hostlist(node.name for node in nodes) or NULL}",
        f"State=UP TotalCPUs={sum(node.cpus for node in nodes)} TotalNodes={len(nodes)}",
        "DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED",
        f"TRES={_capacity(nodes, with_count=True)}",
    ]


def config_lines(call: Invocation) -> list[str]:
    settings = {
        "ClusterName": CLUSTER_NAME,
        "GresTypes": "gpu",
        "MaxArraySize": MAX_SPAN,
        "MinJobAge": f"{MIN_JOB_AGE_S} sec",
        "PreemptMode": "REQUEUE",
        "SLURM_VERSION": SLURM_VERSION,
    }
    heading = f"Configuration data as of {moment(call.now_ns, call.zone)}"
    return [heading, *(f"{key:23} = {value}" for key, value in settings.items())]


def _capacity(nodes: list[SlurmNode], with_count: bool) -> str:
    cpus = sum(node.cpus for node in nodes)
    return tres(
        {
            "cpu": cpus,
            "mem": size(sum(node.memory_mib for node in nodes)),
            "node": len(nodes) * with_count,
            "billing": cpus,
            "gres/gpu": sum(len(node.models) for node in nodes),
        }
    )
