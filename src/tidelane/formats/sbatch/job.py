"""A script and its options into a job spec."""

import os
import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

from tidelane.formats.sbatch import options as sources
from tidelane.formats.sbatch.extras import container, mail, node_choice
from tidelane.formats.sbatch.options import IGNORED, REFUSED, Option, last_of
from tidelane.formats.sbatch.shape import read, shape_of
from tidelane.formats.sbatch.steps import read_steps
from tidelane.formats.slurm_times import parse_start
from tidelane.formats.slurm_units import parse_limit
from tidelane.model.errors import Problem, Refused
from tidelane.model.specs.batch import array_indexes
from tidelane.model.specs.fields import MAX_TEXT
from tidelane.model.specs.parsing import parse_spec
from tidelane.model.units import format_duration, format_size

_DEPENDENCIES = {"afterok": "after", "afterany": "after_any", "afternotok": "after_failure"}
_OF_THIS_MACHINE = re.compile(
    r"(?:TIDELANE|SLURMD?|SBATCH|SRUN|SSH|XDG|PET|DBUS)_.*|\w+_VISIBLE_DEVICES|MASTER_(?:ADDR|PORT)"
    r"|NODE_RANK|NNODES|HOME|USER|LOGNAME|HOSTNAME|(?:OLD)?PWD|SHLVL|TMPDIR|DISPLAY|_"
)
_OF_THE_IMAGE = re.compile(r"\A(?:PATH\Z|LD_|CUDA_HOME|CONDA_|VIRTUAL_ENV|PYTHONHOME)|[^\w.-]")
"""Variables that would hide the programs of an image, or that no container can be given."""
_CREDENTIAL = re.compile(
    r"(?:\A|_)(?:\w*(?:TOKEN|SECRET|PASSWORD|PASSWD|KEY|CREDENTIAL)S?|PASS|AUTH|PAT)(?:_|\Z)",
    re.IGNORECASE,
)
_LOGIN = re.compile(r"://[^/\s:]*:[^/\s]*@")


@dataclass(frozen=True)
class BatchJob:
    spec: dict[str, Any]
    warnings: list[str]
    options: dict[str, Option]
    singleton: bool
    """It waits for its owner's other jobs of the same name, which only the server knows."""

    def inherited(self, env: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
        """The submitter's variables that go with the job, and those held back as credentials."""
        export = self.options["export"].value if "export" in self.options else "ALL"
        if "ALL" not in export.upper().split(","):
            return {}, []
        given = self.spec.get("env", {})
        env = {k: v for k, v in env.items() if not (_OF_THIS_MACHINE.fullmatch(k) or k in given)}
        if "image" in self.spec:
            env = {k: v for k, v in env.items() if not (_OF_THE_IMAGE.search(k) or "\n" in v)}
        held = [k for k, v in env.items() if _CREDENTIAL.search(k) or _LOGIN.search(v)]
        kept = {k: v for k, v in env.items() if k not in held and _is_text(k) and _is_text(k + v)}
        return kept, sorted(held)


def read_job(
    script: str,
    source: str,
    given: Sequence[Option] = (),
    arguments: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    now: datetime | None = None,
) -> BatchJob:
    """`given` are the options of the command line, and `env` and `now` are the submitter's."""
    if not script.startswith("#!"):
        message = 'a batch script starts with its interpreter. Add a line like "#!/bin/bash".'
        raise Refused(Problem(message, place=f"{source}:1"))
    header, warnings = sources.from_header(script, source)
    options = sources.settled(header, sources.from_environment(env or {}), given)
    _check_supported(options, warnings)
    values = {name: option.value for name, option in options.items()}
    shape = shape_of(options, warnings)
    job_name = values.get("job-name") or os.path.basename(source).replace("<stdin>", "sbatch")
    name = re.sub(r"\A\W+", "", re.sub(r"[^\w.@+-]+", "-", job_name))[:100] or "job"
    limit_ns = read(options["time"], parse_limit) if "time" in options else None
    indexes, count, parallel = read(options["array"], _array) if "array" in options else ("", 0, 0)
    needs = read(options["dependency"], _dependencies) if "dependency" in options else {}
    singleton = needs.pop("singleton", None) is not None
    warning = read(options["signal"], _signal) if "signal" in options else None
    requeue = last_of(options, "requeue", "no-requeue")
    start = partial(parse_start, now=now or datetime.now())
    of_steps = read_steps(script[:MAX_TEXT], source, env or {}, shape.nodes, warnings)
    slurm = {
        "job_name": job_name if job_name != name else None,
        **{name: values.get(name) for name in ("partition", "account", "qos")},
        "arguments": list(arguments),
        "tasks": shape.tasks,
        "tasks_per_node": shape.tasks_per_node,
        "cpus_per_task": shape.cpus_per_task,
        "gpus_per_task": shape.gpus_per_task,
        "bind_gpus": False if values.get("gpu-bind") == "none" else None,
        "array": indexes,
        **{stream: values.get(stream) for stream in ("input", "output", "error")},
        "open_mode": read(options["open-mode"], _open_mode) if "open-mode" in options else None,
        "signal": warning,
        "requeue": requeue.name == "requeue" if requeue else None,
    }
    spec = {
        "type": "job",
        "name": name,
        "queue": values.get("queue"),
        "nodes": shape.nodes,
        "gpu": shape.gpus
        and (f"{shape.gpu_model}:{shape.gpus}" if shape.gpu_model else shape.gpus),
        "cpu": shape.cpus,
        "memory": shape.memory_mib and format_size(shape.memory_mib),
        "resources": shape.resources,
        "selector": dict(read(o, _pair) for o in given if o.name == "selector"),
        "priority": _priority(options),
        "max_duration": limit_ns and format_duration(limit_ns),
        "array": count and _as_range(indexes, count),
        "array_parallel": parallel,
        **needs,
        **node_choice(options, shape.nodes, warnings),
        **mail(options, warnings),
        **container(options, of_steps, warnings),
        "hold": "hold" in options or None,
        "begin": read(options["begin"], start) if "begin" in options else None,
        "labels": {"comment": values["comment"]} if values.get("comment") else None,
        "workdir": os.path.abspath(values.get("chdir") or "."),
        "env": _exported(values.get("export", ""), env or {}),
        "slurm": _given(slurm),
        "run": script,
    }
    spec = _given(spec)
    try:
        parse_spec(spec)
    except Refused as refusal:
        raise Refused(*(replace(problem, place=source) for problem in refusal.problems)) from None
    return BatchJob(spec, warnings, options, singleton)


def _is_text(value: str) -> bool:
    """Python keeps the bytes of a variable that are not UTF-8 as surrogates."""
    return bool(value) and not re.search("[\ud800-\udfff]", value)


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value or value is False}


def _check_supported(options: Mapping[str, Option], warnings: list[str]) -> None:
    refusals = [o.refuse(REFUSED[o.name]) for o in options.values() if o.name in REFUSED]
    layout = options.get("distribution")
    if layout and re.split("[:,]", layout.value)[0] not in ("block", "*"):
        refusals.append(
            layout.refuse("tasks are numbered node by node. Write block, or remove it.")
        )
    if refusals:
        raise Refused(*(problem for refusal in refusals for problem in refusal.problems))
    ignored = [f"--{name}" for name in options if name in IGNORED]
    if "gpu-bind" in options and options["gpu-bind"].value != "none":
        ignored.append("--gpu-bind")
    if ignored:
        warnings.append(f"ignoring {', '.join(ignored)}.")
    if "constraint" in options:
        warnings.append("to choose nodes, name the GPU (--gres=gpu:a100:8) or use --selector.")


def _array(text: str) -> tuple[str, int, int]:
    """The indexes, their count, and how many run at once."""
    indexes, percent, parallel = text.replace("[", "").replace("]", "").partition("%")
    if percent and not re.fullmatch(r"\d{1,9}", parallel):
        raise ValueError(f"{parallel[:40]!r} is not a count. Write it like 0-99%10.")
    return indexes, len(array_indexes(indexes)), int(parallel or 0)


def _as_range(indexes: str, count: int) -> str | int:
    """`slurm.array` names the indexes; this says as much of them as a range can."""
    whole = re.fullmatch(r"(\d{1,5})-(\d{1,5})", indexes) and count > 1
    return indexes.replace("-", "..") if whole else count


def _dependencies(text: str) -> dict[str, list[str]]:
    if "?" in text:
        raise ValueError('a job waits for all of its dependencies. Join them with "," not "?".')
    needs: dict[str, list[str]] = {}
    for part in filter(None, text.split(",")):
        kind, *jobs = ["afterany", part] if part[0].isdigit() else part.split(":")
        if part == "singleton":
            needs[part] = []
        elif kind in _DEPENDENCIES and jobs and all(jobs) and "+" not in part:
            ids = (re.sub(r"\A(\d+)_(\d+)\Z", r"\1.\2", job.removesuffix("_*")) for job in jobs)
            needs.setdefault(_DEPENDENCIES[kind], []).extend(ids)
        else:
            raise ValueError(
                f"{part[:40]!r} is not supported. "
                "Write afterok:ID, afterany:ID, afternotok:ID or singleton."
            )
    return needs


def _signal(text: str) -> dict[str, str]:
    match = re.fullmatch(r"(?:([RB]{1,2}):)?(?:SIG)?(\w{1,8})(?:@(\d{1,5}))?", text.upper())
    names = {key: s.name[3:] for s in signal.Signals for key in (s.name[3:], str(s.value))}
    if not match or match[2] not in names or int(match[3] or 0) > 65535:
        raise ValueError(f"{text[:40]!r} is not a signal and a time. Write it like B:USR1@300.")
    to = "script" if "B" in (match[1] or "") else "steps"
    return {"name": names[match[2]], "before": f"{int(match[3] or 60)}s", "to": to}


def _open_mode(text: str) -> str:
    for mode in ("append", "truncate"):
        if text[:1].lower() == mode[0]:
            return mode
    raise ValueError(f"{text[:40]!r} is not a mode. Write append or truncate.")


def _priority(options: Mapping[str, Option]) -> int:
    if not (option := last_of(options, "nice", "priority")):
        return 0
    if not re.fullmatch(r"[+-]?\d{1,9}", option.value or "100"):
        raise option.refuse(f"{option.value[:40]!r} is not a whole number.")
    return int(option.value or 100) * (-1 if option.name == "nice" else 1)


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ValueError(f"{text[:40]!r} is not a label. Write it like site=lab.")
    return key, value


def _exported(text: str, env: Mapping[str, str]) -> dict[str, str]:
    exported = {}
    for part in re.findall(r"""(?:[^,'"]|'[^']*'|"[^"]*"|['"])+""", text):
        name, equals, value = part.partition("=")
        if equals:
            exported[name] = value
        elif name in env and name.upper() not in ("ALL", "NONE", "NIL"):
            exported[name] = env[name]
    return exported
