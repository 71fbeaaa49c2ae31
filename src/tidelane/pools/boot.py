"""The script with which a fresh instance joins, on any cloud that runs one at first boot."""

import shlex

from tidelane.agent import spot_notices
from tidelane.model.fleet import Offer
from tidelane.model.specs.pool_cloud import CloudPoolSpec
from tidelane.model.units import SECOND

_SCRIPT = """\
#!/bin/sh
set -e
{setup}
set +x
# The ticket works once and not for long, since anything on the instance can read this script.
exec tidelane join {flags}{expiry} - <<'TICKET'
{ticket}
TICKET
"""


def boot_script(spec: CloudPoolSpec, offer: Offer | None, ticket: str) -> str:
    devices = offer.hardware.devices if offer else ()
    flags = [f"--label={key}={value}" for key, value in (offer.hardware.labels if offer else ())]
    if spec.emulate_gpus and devices:
        card = devices[0]
        flags.append(f"--emulate-gpus={card.model}:{len(devices)}@{card.memory_mib}MiB")
    elif spec.emulate_gpus and spec.gpu:
        flags.append(f"--emulate-gpus={spec.gpu.written()}")
    elif not devices and not spec.gpu:
        flags.append("--no-gpus")
    if spec.provider in spot_notices.READERS and not spec.emulate_gpus:
        flags.append(f"--spot-notices={spec.provider}")
    # `max_duration` counts from the join, as the core assumed when it chose to rent. Less the boot,
    # it could be too short for the job that it is for, and so could every node after it.
    duration_s = (spec.max_duration or 0) // SECOND
    expiry = f" --expires-at=$(($(date +%s) + {duration_s}))" if duration_s else ""
    return _SCRIPT.format(
        setup=spec.setup or "", flags=shlex.join(flags), expiry=expiry, ticket=ticket
    )
