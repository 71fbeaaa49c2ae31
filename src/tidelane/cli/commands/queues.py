"""The command that shows queues."""

import typer

from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, print_json, print_table
from tidelane.model.units import GIB
from tidelane.model.views import QueueView, ResourceQuotaView

commands = typer.Typer()


@commands.command(rich_help_panel="Teams")
def queues(as_json: AsJson = False) -> None:
    """List queues, with the GPUs and other resources that they hold against their quotas."""
    found = transport().call("GET", "/queues", list[QueueView])
    if as_json:
        print_json(found)
    else:
        head = ("NAME", "PARENT", "GPUS", "GUARANTEE", "LIMIT", "WEIGHT", "WAITING")
        print_table(head, [row for queue in found for row in _rows(queue)])
        if rows := [_resource_row(queue, quota) for queue in found for quota in queue.by_resource]:
            print()
            print_table(("NAME", "RESOURCE", "USED", "GUARANTEE", "LIMIT"), rows)


def _rows(queue: QueueView) -> list[tuple[object, ...]]:
    amounts = map(_number, (queue.used, queue.guarantee, queue.limit, queue.weight))
    return [
        (queue.name, queue.parent, *amounts, queue.pending),
        *(
            (f"{queue.name}:{q.model}", "", *map(_number, (q.used, q.guarantee, q.limit)), "", "")
            for q in queue.by_model
        ),
    ]


def _resource_row(queue: QueueView, quota: ResourceQuotaView) -> tuple[str, ...]:
    written = _size if quota.resource == "memory" else _number
    amounts = (quota.used, quota.guarantee, quota.limit)
    return queue.name, quota.resource, *map(written, amounts)


def _size(mib: float | None) -> str:
    return "" if mib is None else f"{mib / GIB:.1f}".removesuffix(".0") + "GiB"


def _number(amount: float | None) -> str:
    return "" if amount is None else f"{amount:g}"
