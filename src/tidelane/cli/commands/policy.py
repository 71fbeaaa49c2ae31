"""Commands for rules and presets."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tidelane.cli.commands.tokens import PANEL
from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, plain, print_json, print_table
from tidelane.model.errors import Refused
from tidelane.model.units import counted

if TYPE_CHECKING:
    from tidelane.model.specs.base import Spec
    from tidelane.model.team_views import PolicyCheck

commands = typer.Typer()
policy = typer.Typer(help="Try rules.", no_args_is_help=True)
commands.add_typer(policy, name="policy", rich_help_panel=PANEL)


@policy.command()
def check(
    files: Annotated[
        list[Path] | None, typer.Option("--file", "-f", help="Policies, workloads or both.")
    ] = None,
    running: Annotated[bool, typer.Option("--running", help="Add what is running.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show which workloads break which rules, and change nothing.

    Files that hold both policies and workloads need no server. Otherwise the applied policies
    count too, and files without workloads are tried on what is running. The exit code is 2 if
    something would be refused.
    """
    from tidelane.formats.spec_files import located, read_specs
    from tidelane.model.team_views import PolicyCheck

    documents = read_specs(files) if files else []
    specs = [document.spec for document in documents]
    running = running or not any(spec.type in ("job", "service") for spec in specs)
    try:
        if running or not any(spec.type == "policy" for spec in specs):
            body = {"specs": [spec.written() for spec in specs], "running": running}
            result = transport().call("POST", "/policy/check", PolicyCheck, body=body)
        else:
            result = _check_here(specs)
    except Refused as refusal:
        raise located(refusal, documents) from None
    if as_json:
        print_json(result)
    else:
        _show(result, [document.tree.place() for document in documents])
    raise typer.Exit(2 if any(each.action == "refuse" for each in result.violations) else 0)


@commands.command(rich_help_panel=PANEL)
def presets(as_json: AsJson = False) -> None:
    """List the sizes that a workload can name as its preset."""
    found = transport().call("GET", "/presets", list[dict[str, Any]])
    if as_json:
        print_json(found)
        return
    fields = ("name", "gpu", "cpu", "memory", "description")
    print_table([field.upper() for field in fields], ([p.get(f) for f in fields] for p in found))


def _check_here(specs: list["Spec"]) -> "PolicyCheck":
    from tidelane.host.home import unix_user
    from tidelane.model.identity import Identity, Role
    from tidelane.model.specs.governance import PresetSpec
    from tidelane.model.specs.workloads import WorkloadSpec
    from tidelane.policy.admission import Case, PolicyAdmission
    from tidelane.policy.presets import presets_for

    caller = Identity(unix_user(), Role.MEMBER)
    cases = [
        Case(caller, s, document=i) for i, s in enumerate(specs) if isinstance(s, WorkloadSpec)
    ]
    sizes = presets_for((spec for spec in specs if isinstance(spec, PresetSpec)), fleet=())
    return PolicyAdmission().trial(specs, [], cases, sizes)


def _show(result: "PolicyCheck", places: list[str]) -> None:
    for warning in result.warnings:
        typer.echo(f"warning: {plain(warning)}", err=True)
    rows = (
        (
            v.workload,
            "running" if v.document is None else places[v.document],
            v.policy,
            v.action,
            v.message,
        )
        for v in result.violations
    )
    policies = "1 policy" if result.policies == 1 else f"{result.policies} policies"
    all_well = f"No violations: {counted(result.workloads, 'workload')} against {policies}."
    print_table(("WORKLOAD", "WHERE", "POLICY", "ACTION", "MESSAGE"), rows, all_well)
