"""Compute Engine on loopback, after its API reference. Every call and reply meets its schema."""

import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from harness.discovery import Violation, check, checked_call

PROJECT, REGION, TOKEN = "lab-1", "us-central1", "ya29.for-tests"
ZONES = [f"{REGION}-{letter}" for letter in "abc"]
BASE = f"https://www.googleapis.com/compute/v1/projects/{PROJECT}"
MACHINE_TYPES = {
    "g2-standard-4": ("nvidia-l4", 1, 4, 16, ZONES),
    "g2-standard-48": ("nvidia-l4", 4, 48, 192, ZONES),
    "a2-highgpu-8g": ("nvidia-tesla-a100", 8, 96, 680, ZONES),
    "a3-megagpu-8g": ("nvidia-h100-mega-80gb", 8, 208, 1872, ZONES),
    "a3-ultragpu-8g": ("nvidia-h200-141gb", 8, 224, 2952, ZONES[1:2]),
}
"""The accelerator and its count, CPUs, GiB, and the zones that have it."""

_REFUSALS = {"throttled": (403, "rateLimitExceeded"), "error": (503, "backendError")}
_LATE_ERRORS = {"quota": "QUOTA_EXCEEDED", "shortage": "ZONE_RESOURCE_POOL_EXHAUSTED"}
_LABEL = r"[a-z][a-z0-9_-]{0,62}=[a-z0-9_-]{0,63}"


class Refusal(Exception):
    """A status and a reason."""


@dataclass
class Operation:
    zone: str
    target: str
    deletes: bool
    calls_left: int
    """It ends after so many more calls of any kind."""
    error: str = ""


class ComputeEngine(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault, self.full, self.page_size = lambda step: None, set(), None
        self.instances, self.operations = {}, {}
        self.resources = {}
        """Reservations, future reservations and templates, by their path in the project."""
        self.inserts, self.violations, self.unreachable = [], [], []
        self.operation_calls = lambda: 3
        self.accepts_credentials = True
        self.metadata = {"preempted": "FALSE", "maintenance-event": "NONE"}
        """What an instance hears from its metadata server."""
        self.lock, self._by_request = threading.RLock(), {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """Tests kill servers in mid-call."""

    def answer(self, verb, url, body):
        url = urlsplit(url)
        try:
            path, query = url.path.removeprefix("/compute/v1/"), dict(parse_qsl(url.query))
            method, given = checked_call(verb, path, query, body and json.loads(body))
            name = method["id"].removeprefix("compute.").replace(".", "_")
            with self.lock:
                self.advance(1)
                if given["project"] != PROJECT:
                    raise Refusal(404, "notFound")
                if handler := getattr(self, f"_{name}", None):
                    reply = handler(given, body and json.loads(body))
                else:
                    reply = self._resource(path.split("/", 2)[2])
                check(reply, method["response"], f"the reply to {name}")
                return 200, json.loads(json.dumps(reply))
        except Refusal as refusal:
            status, reason = refusal.args
        except Exception as violation:
            self.violations.append(repr(violation))
            status, reason = 400, "invalid"
        errors = [{"domain": "global", "reason": reason, "message": "as the double says"}]
        return status, {
            "error": {"code": status, "message": errors[0]["message"], "errors": errors}
        }

    def advance(self, calls):
        for operation in self.operations.values():
            if operation.calls_left > 0:
                operation.calls_left -= calls
                if operation.calls_left <= 0:
                    self._finish(operation)

    def costs(self, key):
        """Whether an instance is neither being deleted nor about to be refused."""
        own = [each for each in self.operations.values() if (each.zone, each.target) == key]
        return not any(each.deletes or each.error for each in own)

    def _finish(self, operation):
        key = operation.zone, operation.target
        if operation.deletes or operation.error:
            self.instances.pop(key, None)
        elif self.instances.get(key, {}).get("status") == "PROVISIONING":
            self.instances[key]["status"] = "RUNNING"

    def _step(self, step):
        if (fault := self.fault(step)) in _REFUSALS:
            raise Refusal(*_REFUSALS[fault])
        return fault

    def _resource(self, path):
        if not (resource := self.resources.get(path)):
            raise Refusal(404, "notFound")
        if reserved := resource.get("specificReservation"):
            reserved["inUseCount"] = str(self._in_use(resource["name"]))
        return resource | {"selfLink": f"{BASE}/{path}"}

    def _in_use(self, reservation):
        return sum(
            _reservation_of(instance) == reservation and self.costs(key)
            for key, instance in self.instances.items()
        )

    def _regions_get(self, given, _):
        if given["region"] != REGION:
            raise Refusal(404, "notFound")
        return {"name": REGION, "zones": [f"{BASE}/zones/{zone}" for zone in ZONES]}

    def _machineTypes_get(self, given, _):
        *_, zones = MACHINE_TYPES.get(name := given["machineType"], [()])
        if given["zone"] not in zones:
            raise Refusal(404, "notFound")
        accelerator, count, cpus, gib, _ = MACHINE_TYPES[name]
        accelerators = [{"guestAcceleratorType": accelerator, "guestAcceleratorCount": count}]
        return {
            "name": name,
            "guestCpus": cpus,
            "memoryMb": gib << 10,
            "accelerators": accelerators,
        }

    def _instances_aggregatedList(self, given, _):
        self._step("list")
        term = r'\(labels\.([\w-]+) = "([^"]*)"\) ?'
        if re.sub(term, "", given["filter"]):
            raise Violation(f"the double cannot read the filter {given['filter']}")
        wanted = dict(re.findall(term, given["filter"])).items()
        after = tuple(given.get("pageToken", "").split("/"))
        keys = [k for k, i in sorted(self.instances.items()) if i["labels"].items() >= wanted]
        keys = [key for key in keys if key > after and key[0] not in self.unreachable]
        page, items = keys[: self.page_size or 500], {}
        for zone in ZONES:
            found = [self.instances[key] for key in page if key[0] == zone]
            empty = {"warning": {"code": "NO_RESULTS_ON_PAGE"}}
            items[f"zones/{zone}"] = {"instances": found} if found else empty
        more = {"nextPageToken": "/".join(page[-1])} if page != keys else {}
        return {"items": items, "unreachables": [f"zones/{z}" for z in self.unreachable]} | more

    def _instances_insert(self, given, body):
        fault, zone = self._step("create"), given["zone"]
        if given["requestId"] not in self._by_request:
            if (key := (zone, body["name"])) in self.instances:
                raise Refusal(409, "alreadyExists")
            self._check_instance(zone, body)
            self.inserts.append(given | body)
            if (body["machineType"].rpartition("/")[2], zone) in self.full:
                fault = "shortage"
            if name := _reservation_of(body):
                reserved = self._resource(f"zones/{zone}/reservations/{name}")
                if self._in_use(name) >= int(reserved["specificReservation"]["count"]):
                    fault = "shortage"
            self.instances[key] = body | {"zone": f"{BASE}/zones/{zone}", "status": "PROVISIONING"}
            operation = Operation(*key, False, self.operation_calls(), _LATE_ERRORS.get(fault, ""))
            self._by_request[given["requestId"]] = self._begin(operation)
        self._step("created")
        return self._operation(self._by_request[given["requestId"]])

    def _check_instance(self, zone, body):
        """The rules that the reference gives in words."""
        [boot] = [disk for disk in body["disks"] if disk.get("boot")]
        scheduling, params = body["scheduling"], boot["initializeParams"]
        types = [d.get("initializeParams", {}).get("diskType") for d in body["disks"]]
        rules = {
            "labels": all(re.fullmatch(_LABEL, f"{k}={v}") for k, v in body["labels"].items()),
            "machineType": zone in MACHINE_TYPES[body["machineType"].rpartition("/")[2]][-1],
            "diskType": all(kind.startswith(f"zones/{zone}/diskTypes/") for kind in types if kind),
            "sourceImage": "sourceImage" in params,
            "networkInterfaces": body["networkInterfaces"],
            "onHostMaintenance": scheduling["onHostMaintenance"] == "TERMINATE",
            "spot": scheduling["provisioningModel"] != "SPOT" or not scheduling["automaticRestart"],
        }
        if broken := [name for name, holds in rules.items() if not holds]:
            raise Violation(f"instances.insert has wrong {broken}")

    def _instances_delete(self, given, _):
        self._step("delete")
        if not (instance := self.instances.get(key := (given["zone"], given["instance"]))):
            raise Refusal(404, "notFound")
        if instance["status"] == "PROVISIONING":
            raise Refusal(400, "resourceNotReady")
        instance["status"] = "STOPPING"
        return self._operation(self._begin(Operation(*key, True, self.operation_calls())))

    def _zoneOperations_get(self, given, _):
        return self._operation(given["operation"])

    def _begin(self, operation):
        self.operations[name := f"operation-{len(self.operations)}"] = operation
        return name

    def _operation(self, name):
        operation = self.operations[name]
        if operation.calls_left > 0:
            return {"name": name, "status": "RUNNING"}
        errors = {"errors": [{"code": operation.error, "message": "as the double says"}]}
        return {"name": name, "status": "DONE"} | ({"error": errors} if operation.error else {})


def _reservation_of(instance):
    return instance.get("reservationAffinity", {}).get("values", [""])[0].rpartition("/")[2]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
        if key := self.path.partition("/computeMetadata/v1/instance/")[2]:
            allowed = self.headers.get("Metadata-Flavor") == "Google"
            return self._send(
                200 if allowed else 403, self.server.metadata[key], "application/text"
            )
        if self.path == "/token" and self.server.accepts_credentials:
            status, reply = 200, {"access_token": TOKEN, "expires_in": 3600}
        elif self.headers.get("Authorization") == f"Bearer {TOKEN}":
            status, reply = self.server.answer(self.command, self.path, body)
        else:
            status, reply = 400 if self.path == "/token" else 401, {"error": "invalid_grant"}
        return self._send(status, json.dumps(reply), "application/json")

    do_POST = do_DELETE = do_GET

    def _send(self, status, text, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
