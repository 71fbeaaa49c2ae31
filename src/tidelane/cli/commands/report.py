"""Commands that account for GPU time and money."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from tidelane.cli.commands.tokens import PANEL, seconds_of
from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, clock, plain, print_json, print_table
from tidelane.model.errors import Refused

if TYPE_CHECKING:
    from tidelane.model.team_views import CostLine, Statement, TokenLine

commands = typer.Typer()
report = typer.Typer(help="Account for GPU time, tokens, money and energy.", no_args_is_help=True)
commands.add_typer(report, name="report", rich_help_panel=PANEL)

AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
_REMAINDERS = {"idle": "(idle)", "tier": "(tier prices)"}
_HOURS = {"gpu_hours": "GPU-HOURS", "cpu_hours": "CORE-HOURS", "memory_gib_hours": "GIB-HOURS"}


def _option(help_: str) -> Any:
    return typer.Option(help=help_, show_default=False)


@report.command()
def cost(
    by: Annotated[
        list[str] | None,
        _option("queue (default), user, pool, model, tier, resource, workload, label:KEY."),
    ] = None,
    period: Annotated[
        str | None, _option("2026-03, 2026-Q1, today, week, month (default), last-month, ...")
    ] = None,
    start: Annotated[str | None, _option("A date or time, in place of a period.")] = None,
    end: Annotated[str | None, _option("The first date or time that is left out.")] = None,
    every: Annotated[str | None, _option("A line for each day, week, month, ...")] = None,
    timezone: Annotated[str, typer.Option(help="Where days begin.")] = "UTC",
    queue: Annotated[str | None, _option("Only work in this queue or below it.")] = None,
    user: Annotated[str | None, _option("Only this user's work.")] = None,
    as_csv: AsCsv = False,
    focus: Annotated[bool, typer.Option("--focus", help="Print CSV in FOCUS columns.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what GPUs, CPU and memory cost, and who used them."""
    from tidelane.model.team_views import Statement

    if as_json and (as_csv or focus):
        raise Refused("--json does not go with --csv or --focus. Choose one.")
    query = {"by": by, "period": period, "start": start, "end": end, "every": every}
    query |= {"timezone": timezone, "queue": queue, "user": user}
    if as_csv or focus:
        query["format"] = "focus" if focus else "csv"
        print(transport().call("GET", "/reports/cost", bytes, query=query).decode(), end="")
        return
    statement = transport().call("GET", "/reports/cost", Statement, query=query)
    if as_json:
        print_json(statement)
    else:
        _show(statement, dated=every is not None)


@report.command()
def tokens(
    by: Annotated[list[str] | None, _option("service (default), key, model or user.")] = None,
    period: Annotated[
        str | None, _option("2026-03, 2026-Q1, today, week, month (default), last-month, ...")
    ] = None,
    start: Annotated[str | None, _option("A date or time, in place of a period.")] = None,
    end: Annotated[str | None, _option("The first date or time that is left out.")] = None,
    timezone: Annotated[str, typer.Option(help="Where days begin.")] = "UTC",
    as_csv: AsCsv = False,
    as_json: AsJson = False,
) -> None:
    """Show the tokens that callers used."""
    from tidelane.model.team_views import TokenLine

    query = {"by": by, "period": period, "start": start, "end": end, "timezone": timezone}
    lines = transport().call("GET", "/reports/tokens", list[TokenLine], query=query)
    nothing = "No tokens were counted in this period."
    _print(TokenLine, lines, as_csv, as_json, *_token_table(lines), nothing)


@report.command()
def rightsizing(
    since: Annotated[str, typer.Option(help="How far back to include finished work.")] = "7d",
    min_time: Annotated[
        str, typer.Option(help="How long work that still runs must have been measured.")
    ] = "10m",
    as_csv: AsCsv = False,
    as_json: AsJson = False,
) -> None:
    """Show where workloads ask for more than they use."""
    from tidelane.model.team_views import Advice

    query = {"since": seconds_of("--since", since), "min_time": seconds_of("--min-time", min_time)}
    advice = transport().call("GET", "/reports/rightsizing", list[Advice], query=query)
    rows = (
        (f"{a.owner}/{a.workload}", a.finding, a.requested, a.recommended, a.saving, a.evidence)
        for a in advice
    )
    head = ("WORKLOAD", "FINDING", "REQUESTED", "RECOMMENDED", "SAVING", "EVIDENCE")
    nothing = f"Nothing to advise, among work that has succeeded or been measured for {min_time}."
    _print(Advice, advice, as_csv, as_json, head, rows, nothing)


@report.command()
def budgets(as_csv: AsCsv = False, as_json: AsJson = False) -> None:
    """Show how far each budget is spent, and when it will run out."""
    from tidelane.model.team_views import BudgetView

    found = transport().call("GET", "/budgets", list[BudgetView])
    rows = (
        (
            b.name,
            " ".join(filter(None, (b.queue, b.user))) or "all",
            f"{b.spent:,.2f} of {b.limit:,.2f} {b.unit}",
            b.state,
            b.action,
            _minute(b.exhausted_by or ""),
            b.period,
            f"{_minute(b.period_end)} {b.timezone}",
        )
        for b in found
    )
    head = ("NAME", "FOR", "SPENT", "STATE", "ACTION", "RUNS OUT", "PERIOD", "RESETS")
    nothing = 'There is no budget. Apply a spec with "type: budget".'
    _print(BudgetView, found, as_csv, as_json, head, rows, nothing)


@report.command()
def prices(as_csv: AsCsv = False, as_json: AsJson = False) -> None:
    """Show every price that is or has been in force."""
    from tidelane.model.team_views import PriceView

    found = transport().call("GET", "/prices", list[PriceView])
    rows = (
        (p.name, p.pool, p.gpu, p.tier, p.price, p.cpu, p.memory, clock(p.since), clock(p.until))
        for p in found
    )
    head = ("SET BY", "POOL", "GPU", "TIER", "GPU-HOUR", "CORE-HOUR", "GIB-HOUR", "SINCE", "UNTIL")
    nothing = 'There is no price. Apply a spec with "type: price".'
    _print(PriceView, found, as_csv, as_json, head, rows, nothing)


def _print(kind: type, views: list[Any], as_csv: bool, as_json: bool, *table: Any) -> None:
    if as_json:
        print_json(views)
    elif as_csv:
        from tidelane.formats.spreadsheet import to_csv

        print(to_csv(list(kind.__annotations__), (list(vars(v).values()) for v in views)), end="")
    else:
        print_table(*table)


def _show(statement: "Statement", dated: bool) -> None:
    sums = {key: sum(getattr(line, key) for line in statement.lines) for key in _HOURS}
    shown = [key for key, hours in sums.items() if hours or key == "gpu_hours"]

    def row(line: "CostLine") -> list[str]:
        group = list(line.group.values())
        if remainder := _REMAINDERS.get(line.kind):
            place = group.index("") if "" in group else len(group) - 1
            group[place] = f"{group[place]} {remainder}".strip()
        amounts = (f"{getattr(line, key):,.2f}" for key in (*shown, "cost"))
        return [line.start[:10]] * dated + [*group, *amounts]

    print(f"From {_minute(statement.start)} to {_minute(statement.end)}, {statement.timezone}\n")
    head = ["FROM"] * dated + [plain(name).upper() for name in statement.by]
    totals = (f"{amount:,.2f}" for amount in (*(sums[key] for key in shown), statement.total))
    total = ["total", *[" "] * (len(head) - 1), *totals]
    head += [*(_HOURS[key] for key in shown), statement.currency]
    print_table(head, [*map(row, statement.lines), total])
    if difference := statement.tier_difference:
        print(
            f"\n(tier prices): at the prices of their tiers, workloads paid {abs(difference):,.2f} "
            f"{statement.currency} {'less' if difference > 0 else 'more'} than their use cost."
        )
    if statement.unpriced_gpu_hours:
        print(f'\n{statement.unpriced_gpu_hours:,.2f} GPU-hours have no price. See "type: price".')
    if statement.tokens:
        print()
        print_table(*_token_table(statement.tokens))


def _token_table(lines: list["TokenLine"]) -> tuple[list[str], list[list[object]]]:
    fields = [name for line in lines[:1] for name, value in vars(line).items() if value is not None]
    rows = [[getattr(line, name) for name in fields] for line in lines]
    return [name.upper().replace("_", "-") for name in fields], rows


def _minute(moment: str) -> str:
    return moment[:16].replace("T", " ")
