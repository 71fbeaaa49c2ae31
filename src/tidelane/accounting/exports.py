"""A statement as CSV: plain, or in the columns of the FinOps specification FOCUS 1.2."""

from datetime import UTC
from decimal import Decimal

from tidelane.formats.spreadsheet import to_csv
from tidelane.model.calendar import format_moment, parse_moment, period_around, zone_of
from tidelane.model.team_views import CostLine, Statement

FOCUS_DIMENSIONS = ("queue", "user", "workload", "pool", "model", "tier", "labels", "resource")

_SERVICES = {
    "gpu": ("Tidelane GPUs", "GPU time", "GPU-Hours", "gpu_hours"),
    "cpu": ("Tidelane CPU", "CPU time", "Core-Hours", "cpu_hours"),
    "memory": ("Tidelane Memory", "Memory", "GiB-Hours", "memory_gib_hours"),
}
"""By resource: its service, its name in a sentence, its unit, and the field that counts it."""
_DESCRIPTIONS = {
    "usage": "{} that a workload held",
    "idle": "{} that no workload held",
    "tier": "What the prices of tiers leave over or short of the cost",
}


def plain_csv(statement: Statement) -> str:
    head = ("start", "end", "kind", *statement.by, "gpu_hours", "cost", "currency")
    rows = (
        (
            *(n.start, n.end, n.kind, *n.group.values(), n.gpu_hours, _money(n)),
            *(statement.currency, n.cpu_hours, n.memory_gib_hours),
        )
        for n in statement.lines
    )
    return to_csv((*head, "cpu_hours", "memory_gib_hours"), rows)


def focus_csv(statement: Statement, account: str) -> str:
    """The statement must be by `FOCUS_DIMENSIONS`, and by a period no longer than a month."""
    group = dict.fromkeys(statement.by, "") | {"resource": "gpu"}
    blank = CostLine("idle", group, statement.start, statement.end, 0, 0, 0)
    rows = (list(_focus_row(statement, account, line).values()) for line in statement.lines)
    return to_csv(list(_focus_row(statement, account, blank)), rows)


def _focus_row(statement: Statement, account: str, line: CostLine) -> dict[str, object]:
    start_ns, end_ns = parse_moment(line.start, UTC), parse_moment(line.end, UTC)
    month = period_around(start_ns, "month", zone_of(statement.timezone))
    used, group = line.kind != "tier", line.group
    service, what, unit, field = _SERVICES[group["resource"]]
    hours = getattr(line, field) if used else None
    return {
        **dict.fromkeys(
            ("BilledCost", "ContractedCost", "EffectiveCost", "ListCost"), _money(line)
        ),
        "BillingAccountId": account,
        "BillingAccountName": "Tidelane",
        "BillingCurrency": statement.currency,
        "BillingPeriodStart": _utc(month[0]),
        "BillingPeriodEnd": _utc(month[1]),
        "ChargeCategory": "Usage" if used else "Adjustment",
        "ChargeClass": None,
        "ChargeDescription": _DESCRIPTIONS[line.kind].format(what),
        "ChargeFrequency": "Usage-Based",
        "ChargePeriodStart": _utc(start_ns),
        "ChargePeriodEnd": _utc(end_ns),
        **dict.fromkeys(("ConsumedQuantity", "PricingQuantity"), hours),
        **dict.fromkeys(("ConsumedUnit", "PricingUnit"), unit if used else None),
        **dict.fromkeys(("InvoiceIssuerName", "ProviderName", "PublisherName"), "Tidelane"),
        **dict.fromkeys(("ResourceId", "ResourceName"), group["workload"]),
        "ServiceCategory": "Compute",
        "ServiceName": service,
        **dict.fromkeys(("SubAccountId", "SubAccountName"), group["queue"]),
        "Tags": group["labels"],
        "x_Kind": line.kind,
        **{f"x_{name.title()}": group[name] for name in ("user", "pool", "model", "tier")},
        "x_Resource": group["resource"],
        **dict.fromkeys(("CommitmentDiscountStatus", "InvoiceId")),
        "ResourceType": "Workload" if group["workload"] else None,
        "ServiceSubcategory": "Other (Compute)",
    }


def _money(line: CostLine) -> Decimal:
    return Decimal(line.cost_micros).scaleb(-6)


def _utc(at_ns: int) -> str:
    return format_moment(at_ns, UTC).replace("+00:00", "Z")
