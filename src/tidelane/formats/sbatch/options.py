"""The options of `sbatch`, from a script's header, the environment and the command line."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tidelane.batch.flags import BadFlag, flags, read_flags
from tidelane.model.errors import Problem, Refused

READ = flags("""
    job-name,J= nodes,N= ntasks,n= ntasks-per-node= tasks-per-node= ntasks-per-gpu= gres= gpus,G=
    gpus-per-node= gpus-per-task= gpu-bind= cpus-per-task,c= cpus-per-gpu= mincpus= mem=
    mem-per-cpu= mem-per-gpu= time,t= array,a= dependency,d= input,i= output,o= error,e= open-mode=
    chdir,D= export= signal= requeue no-requeue nice? priority= comment= distribution,m= wrap=
    parsable quiet,Q wait,W test-only ignore-pbs help,h usage
    account,A= partition,p= qos,q= begin,b= hold,H licenses,L= exclusive? nodelist,w=
    exclude,x= mail-type= mail-user= container-image= container-mounts=
""")
IGNORED = flags("""
    reservation= constraint,C= prefer= cluster-constraint=
    clusters,M= oversubscribe,s overcommit,O contiguous spread-job switches=
    use-min-nodes time-min= hint= threads-per-core= cores-per-socket=
    sockets-per-node= ntasks-per-core= ntasks-per-socket= extra-node-info,B= core-spec,S=
    thread-spec= mem-bind= cpu-freq= gpu-freq= gres-flags= tmp= network= power= profile= wckey=
    acctg-freq= mcs-label= propagate? get-user-env? kill-on-invalid-dep= no-kill,k? batch=
    wait-all-nodes= delay-boot= reboot verbose,v extra= segment= oom-kill-step? stepmgr
""")
_REFUSALS = {
    "deadline=": "a job waits for as long as it must. Use --time, and cancel it if it is late.",
    "nodefile,F=": "name the nodes with --nodelist.",
    "gpus-per-socket=": "GPUs are booked by the node. Use --gpus-per-node.",
    "tres-per-task= tres-bind=": "use --gpus-per-task and --cpus-per-task.",
    "bb= bbf=": "Tidelane has no burst buffers. Copy the data in the script.",
    "uid= gid=": "a job runs as its owner. Submit it with that user's token.",
    "export-file=": "use --export=ALL,NAME=VALUE.",
    "container= container-id= image=": "name an image in a registry with --container-image.",
    "container-workdir=": "the script starts in the folder of --chdir. Use that, or cd.",
}
REFUSED = {name: why for names, why in _REFUSALS.items() for name in flags(names)}
SLURM = READ | IGNORED | flags(" ".join(_REFUSALS))
OWN = flags("dry-run json queue= selector=")

_VARIABLES = {
    "ACCOUNT": "account",
    "ARRAY_INX": "array",
    "ERROR": "error",
    "EXPORT": "export",
    "GPUS": "gpus",
    "GPUS_PER_NODE": "gpus-per-node",
    "GPUS_PER_TASK": "gpus-per-task",
    "GRES": "gres",
    "JOB_NAME": "job-name",
    "MEM_PER_CPU": "mem-per-cpu",
    "MEM_PER_GPU": "mem-per-gpu",
    "MEM_PER_NODE": "mem",
    "OUTPUT": "output",
    "PARTITION": "partition",
    "QOS": "qos",
    "SIGNAL": "signal",
    "TIMELIMIT": "time",
}
_RIVALS = (("mem", "mem-per-cpu", "mem-per-gpu"), ("cpus-per-task", "cpus-per-gpu"))
_DIRECTIVE = re.compile(r"#(?:SBATCH|SLURM)(.*)")


@dataclass(frozen=True)
class Option:
    name: str
    value: str
    place: str = ""

    def refuse(self, message: str) -> Refused:
        return Refused(Problem(message, f"--{self.name}", place=self.place))


def from_command_line(words: Sequence[str]) -> tuple[list[Option], list[str]]:
    """The options, and the script with its arguments."""
    try:
        found, rest = read_flags(words, SLURM | OWN)
    except BadFlag as bad:
        raise Refused(str(bad)) from None
    return [Option(name, value) for name, value, _ in found], rest


def from_environment(env: Mapping[str, str]) -> list[Option]:
    variables = ((f"SBATCH_{suffix}", name) for suffix, name in _VARIABLES.items())
    return [Option(name, env[key], f"${key}") for key, name in variables if env.get(key)]


def from_header(script: str, source: str) -> tuple[list[Option], list[str]]:
    """The options, and warnings about lines that look like directives and are not."""
    words, places, warnings, in_header = list[str](), list[str](), [], True
    for number, line in enumerate(script.split("\n"), 1):
        place = f"{source}:{number}"
        if in_header and (directive := _DIRECTIVE.match(line)):
            words += _words(directive[1], place)
            places += [place] * (len(words) - len(places))
        elif re.match(r"\s*#SBATCH\s+-", line):
            why = "is indented" if in_header else "comes after the first command"
            warnings.append(f"{place}: ignoring this #SBATCH line, as Slurm does: it {why}.")
        elif in_header and re.match(r"#(?:PBS|BSUB)\s", line):
            warnings.append(f"{place}: ignoring this line. Write it as an #SBATCH line.")
        elif line.strip() and not line.lstrip().startswith("#"):
            in_header = False
    try:
        found, rest = read_flags(words, SLURM)
    except BadFlag as bad:
        raise Refused(Problem(str(bad), place=places[bad.place])) from None
    if rest:
        message = f"{rest[0][:40]!r} is not an option. Quote a value that holds a space."
        if rest[0].lower() in ("hetjob", "packjob"):
            message = "a job's nodes are all alike. Submit each part as a job of its own."
        raise Refused(Problem(message, place=places[-len(rest)]))
    return [Option(name, value, places[at]) for name, value, at in found], warnings


def settled(*layers: Sequence[Option]) -> dict[str, Option]:
    """The last word on each option. A later layer also overrides an option's rivals."""
    options: dict[str, Option] = {}
    for layer in layers:
        given = {option.name: option for option in layer}
        for rivals in _RIVALS:
            clash = [option for name, option in given.items() if name in rivals]
            if len(clash) > 1:
                raise clash[1].refuse(f"it conflicts with --{clash[0].name}. Keep one of them.")
            if clash:
                options = {name: o for name, o in options.items() if name not in rivals}
        for option in layer:
            options.pop(option.name, None)  # So that the order tells which came last.
            options[option.name] = option
    return options


def last_of(options: Mapping[str, Option], *names: str) -> Option | None:
    return next(
        (option for option in reversed(list(options.values())) if option.name in names), None
    )


def _words(line: str, place: str) -> Iterator[str]:
    """Not the shell's rules: a backslash escapes inside any quotes, but never escapes a space."""
    word, quote, escaped = "", "", False
    for character in line:
        if character.isspace() and not quote:
            if word:
                yield word
            word, escaped = "", False
        elif escaped:
            word, escaped = word + character, False
        elif character == "\\":
            escaped = True
        elif character == quote:
            quote = ""
        elif not quote and character in "\"'":
            quote = character
        elif not quote and character == "#":
            break
        else:
            word += character
    if quote:
        raise Refused(Problem(f"a {quote} is never closed. Add the other one.", place=place))
    if word:
        yield word
