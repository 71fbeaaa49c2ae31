"""What a kept sample of a stored format must still show in every later version."""

import json


def what_users_see(live):
    client = live.client
    details = [client.describe(workload.id) for workload in client.workloads(finished=True)]
    secrets = json.loads(live.http(f"{live.access['url']}/api/v1/secrets")[1])
    return {
        "declarations": [s for s in client.specs() if s["type"] not in ("job", "service")],
        "nodes": [node.name for node in client.nodes()],
        "secrets": [secret["name"] for secret in secrets],
        "workloads": {
            w.id: [w.name, w.queue, w.exit_code, w.spec, [entry.event for entry in w.events]]
            for w in details
        },
    }
