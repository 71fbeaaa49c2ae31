"""Compute Engine as its double."""

import json
from datetime import UTC, datetime
from functools import cache

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from harness.accounts import Account, Held
from harness.gce_double import BASE, PROJECT, REGION, ZONES, ComputeEngine


@cache
def _private_key():
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    key = rsa.generate_private_key(65537, 2048)
    return key.private_bytes(*form, serialization.NoEncryption()).decode()


class GceAccount(Account, ComputeEngine):
    fields = {
        "provider": "gce",
        "region": REGION,
        "instance_type": "g2-standard-48",
        "image": "global/images/family/gpu-node",
        "zones": ZONES[:2],
    }
    gpus, other_type = ("L4", 4), "g2-standard-4"
    credential_variables = ("GOOGLE_APPLICATION_CREDENTIALS",)
    sleepers = ("googleapiclient.http", "tidelane.pools.gce.client")

    def __init__(self, folder):
        Account.__init__(self, folder)
        ComputeEngine.__init__(self)
        self.secret = _private_key().splitlines()[2]
        key = {
            "type": "service_account",
            "project_id": PROJECT,
            "client_email": "tidelane@example.com",
            "private_key": _private_key(),
            "token_uri": f"{self.url}/token",
        }
        (key_file := folder / "google-key.json").write_text(json.dumps(key))
        self.environment = {
            "GOOGLE_APPLICATION_CREDENTIALS": str(key_file),
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": f"{self.url}/compute/v1/",
            "CLOUDSDK_CONFIG": str(folder / "gcloud"),
            "NO_GCE_CHECK": "true",
            "GCE_METADATA_HOST": f"127.0.0.1:{self.server_port}",
            "GCE_METADATA_IP": f"127.0.0.1:{self.server_port}",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def held(self, pool):
        with self.lock:
            found = [_held_of(k[0], each) for k, each in self.instances.items() if self.costs(k)]
        return [each for each in found if each.pool == pool]

    def take_away(self, node):
        with self.lock:
            del self.instances[self._key_of(node)]

    def give_notice(self, node):
        with self.lock:
            self.instances[self._key_of(node)]["status"] = "PENDING_STOP"

    def reserve(self, count, window=None):
        name, zone = f"held-{len(self.resources)}", self.fields["zones"][1]
        common = {"name": name, "zone": f"{BASE}/zones/{zone}"}
        shape = {"instanceProperties": {"machineType": self.fields["instance_type"]}}
        start, end = (each.isoformat() for each in window) if window else (None, None)
        delivered = not window or window[0] <= datetime.now(UTC) < window[1]
        if window:
            self.resources[f"zones/{zone}/futureReservations/{name}"] = common | {
                "timeWindow": {"startTime": start, "endTime": end},
                "specificSkuProperties": shape | {"totalCount": str(count)},
                "status": {"procurementStatus": "FULFILLED" if delivered else "APPROVED"},
            }
        if delivered:
            self.resources[f"zones/{zone}/reservations/{name}"] = common | {
                "status": "READY",
                "specificReservationRequired": True,
                "specificReservation": shape | {"count": str(count)},
                **({"deleteAtTime": end, "deploymentType": "DENSE"} if window else {}),
            }
        return f"{zone}/{name}"

    def settle(self):
        with self.lock:
            self.advance(10**6)

    def close(self):
        self.shutdown()
        self.server_close()
        assert not self.violations

    def _key_of(self, node):
        named = (key for key, each in self.instances.items() if _held_of("", each).node == node)
        return next(key for key in named if self.costs(key))


def _held_of(zone, instance):
    metadata = {item["key"]: item["value"] for item in instance["metadata"]["items"]}
    return Held(
        instance["labels"]["tidelane-pool"],
        metadata["tidelane-node"],
        zone,
        instance["scheduling"]["provisioningModel"] == "SPOT",
        metadata["startup-script"],
        instance["labels"],
    )
