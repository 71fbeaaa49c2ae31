"""Checks of this installation, and of the cluster that its commands reach."""

import os
import platform
import tempfile
from importlib import import_module

import tidelane
from tidelane.client.api import Client
from tidelane.doctor.check import Context, Skipped
from tidelane.host.home import find_access, home
from tidelane.model.errors import TidelaneError, Unavailable
from tidelane.model.units import counted
from tidelane.policy.rules import Expression, Rule, RuleCheck
from tidelane.policy.sandbox import Sandbox

ANSWER_WITHIN_S = 10
MAX_PROBLEMS_SHOWN = 20


def install(context: Context) -> None:
    for part in ("server", "gateway", "agent"):
        _load(f"tidelane.{part}.main", f"The {part}")
    context.note(
        f"Tidelane {tidelane.__version__} loads on Python {platform.python_version()}, "
        f"{platform.system()} {platform.release()}."
    )


def policies(context: Context) -> None:
    _load("tidelane.policy.cel_worker", "The policy engine")
    rule = Rule("doctor", "workload", checks=(RuleCheck(Expression("1 + 1 == 3")),))
    try:
        findings = Sandbox().ask("checks", [rule], {"workload": {}}).findings
    except Unavailable:
        raise TidelaneError(
            "The process that runs policies ends as it starts. Install Tidelane again."
        ) from None
    if not findings:
        raise TidelaneError("The policy engine let a false rule pass. Install Tidelane again.")
    context.note("The policy engine runs a rule.")


def state_folder(context: Context) -> None:
    nearest = next(path for path in (home(), *home().parents) if os.path.exists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise TidelaneError(
            f"Cannot write in {home()}: {error.strerror}. Set TIDELANE_HOME to another folder."
        ) from None
    context.note(f"{home()} can be written.")


def server(context: Context) -> None:
    cluster_client().workloads(limit=1)
    context.note(f"{find_access().url} answers and accepts the token.")


def nodes(context: Context) -> None:
    client = cluster_client()
    try:
        found = client.nodes()
    except TidelaneError:
        raise Skipped("The server does not list them. See the check called server.") from None
    if not found:
        raise TidelaneError('The cluster has no node. Start one with "tidelane agent".')
    ready = [node for node in found if node.state == "ready"]
    gpus = sum(len(node.gpus) for node in ready)
    emulated = sum(len(node.gpus) for node in ready if node.emulated)
    context.note(
        f"{len(ready)} of {counted(len(found), 'node')} ready, with {counted(gpus, 'GPU')}"
        + (f" ({emulated} emulated)." if emulated else ".")
    )
    problems = [
        f"{node.name} is not responding. Check that its agent runs and reaches the server."
        for node in found
        if node.state == "silent"
    ]
    problems += [
        f"GPU {gpu.index} of {node.name} takes no work: {gpu.fault}."
        for node in found
        for gpu in node.gpus
        if gpu.fault
    ]
    if not (ready or problems):
        problems.append('No node takes work. "tidelane nodes" shows why.')
    if (more := len(problems) - MAX_PROBLEMS_SHOWN) > 0:
        problems[MAX_PROBLEMS_SHOWN:] = [f'"tidelane nodes" shows {more} more.']
    if problems:
        raise TidelaneError("\n".join(problems))


def _load(module: str, name: str) -> None:
    try:
        import_module(module)
    except ImportError as error:
        raise TidelaneError(f"{name} does not load: {error}. Install Tidelane again.") from None


def cluster_client() -> Client:
    try:
        return Client(timeout=ANSWER_WITHIN_S)
    except Unavailable as no_cluster:
        raise Skipped(str(no_cluster)) from None
