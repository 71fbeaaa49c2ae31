"""The command that shows queues."""

import typer

from tidelane.cli.connecting import transport
from tidelane.cli.output import AsJson, print_json, print_table
from tidelane.model.views import QueueView

commands = typer.Typer()


@commands.command(rich_help_panel="Teams")
def queues(as_json: AsJson = False) -> None:
    """List queues, with the GPUs that they hold against their guarantees and limits."""
    found = transport().call("GET", "/queues", list[QueueView])
    if as_json:
        print_json(found)
    else:
        head = ("NAME", "PARENT", "GPUS", "GUARANTEE", "LIMIT", "WEIGHT", "WAITING")
        print_table(head, [row for queue in found for row in _rows(queue)])


def _rows(queue: QueueView) -> list[tuple[object, ...]]:
    amounts = map(_number, (queue.used, queue.guarantee, queue.limit, queue.weight))
    return [
        (queue.name, queue.parent, *amounts, queue.waiting),
        *(
            (f"{queue.name}:{q.model}", "", *map(_number, (q.used, q.guarantee, q.limit)), "", "")
            for q in queue.by_model
        ),
    ]


def _number(amount: float | None) -> str:
    return "" if amount is None else f"{amount:g}"
