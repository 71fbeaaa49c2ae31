"""What a task runs on its Mesos agent."""

import os
import sys
import time

import msgspec

from tidelane.agent.main import AgentOptions
from tidelane.agent.registration import address_toward
from tidelane.host.listening import Listening
from tidelane.model.errors import TidelaneError
from tidelane.model.tickets import Ticket
from tidelane.model.units import NEVER
from tidelane.pools.mesos.tasks import CONFIG_VARIABLE, PilotConfig
from tidelane.pools.pilot import supervise


def main() -> int:
    config = msgspec.json.decode(os.environ.pop(CONFIG_VARIABLE), type=PilotConfig)
    ticket = Ticket.parse(config.ticket)
    options = AgentOptions(
        name=ticket.node,
        listening=Listening(host=address_toward(ticket.url)),
        emulate_gpus=config.emulate_gpus,
        without_gpus=not config.gpus,
        cpu_milli=config.cpu_milli,
        memory_mib=config.memory_mib,
        labels=tuple(sorted(config.labels.items())),
        pool=ticket.pool,
        expires_ns=min(time.time_ns() + config.limit_ns, NEVER),
        ticket=ticket,
    )
    return supervise(options, config.alone_ns)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TidelaneError as error:
        sys.exit(f"tidelane: {error}")
