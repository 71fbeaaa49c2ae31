"""Azure Resource Manager and Microsoft Entra on loopback, for one resource group.

Bodies and resources are checked against the SDK's models, in requests and in replies. Paging, long
operations and the codes of errors follow Microsoft's documentation.
"""

import base64
import itertools
import json
import re
import ssl
import threading
from contextlib import suppress
from copy import deepcopy
from datetime import UTC, datetime
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import trustme
from azure.mgmt.compute import models
from azure.mgmt.network.models import NetworkInterface

from harness.azure_schema import check

SUBSCRIPTION, REGION, SECRET = "00000000-0000-0000-0000-000000000001", "eastus", "azure-s3cret"
GROUP = f"/subscriptions/{SUBSCRIPTION}/resourceGroups/gpus"
COMPUTE = f"{GROUP}/providers/Microsoft.Compute"
SUBNET = f"{GROUP}/providers/Microsoft.Network/virtualNetworks/fleet/subnets/nodes"
SIZES = {
    "Standard_D2s_v5": {"vCPUs": 2, "MemoryGB": 8},
    "Standard_NC4as_T4_v3": {"vCPUs": 4, "MemoryGB": 28, "GPUs": 1},
    "Standard_NC64as_T4_v3": {"vCPUs": 64, "MemoryGB": 440, "GPUs": 4}
    | {"AcceleratedNetworkingEnabled": True},
    "Standard_ND96isr_H100_v5": {"vCPUs": 96, "MemoryGB": 1900, "GPUs": 12}  # So Azure says.
    | {"AcceleratedNetworkingEnabled": True, "RdmaEnabled": True},
}
_FAULTS = {
    "throttled": (429, "TooManyRequests", "The request is being throttled."),
    "error": (500, "InternalOperationError", "An internal error occurred."),
    "quota": (409, "OperationNotAllowed", "It would exceed the approved quota of cores."),
    "shortage": (409, "SkuNotAvailable", "The size is not available in this zone now."),
}
_NO_ROOM = {"code": "ZonalAllocationFailed", "message": "There is not enough capacity in the zone."}
_MODELS = {"virtualMachines": models.VirtualMachine, "disks": models.Disk}
_MODELS |= {"networkInterfaces": NetworkInterface}


class Refusal(Exception):
    pass


@cache
def _certificates():
    context, authority = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), trustme.CA()
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context, authority


class Azure(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        context, authority = _certificates()
        self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        authority.cert_pem.write_to_path(trusted := folder / "azure.pem")
        self.url, self.lock = f"https://127.0.0.1:{self.server_port}", threading.RLock()
        self.environment = {
            # No other source is tried, and for this tenant no other authority is asked.
            "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
            "AZURE_TENANT_ID": "adfs",
            "AZURE_AUTHORITY_HOST": self.url,
            "AZURE_CLIENT_ID": "tidelane",
            "AZURE_CLIENT_SECRET": SECRET,
            "AZURE_RESOURCE_MANAGER_URL": self.url,
            "REQUESTS_CA_BUNDLE": str(trusted),
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self.resources = {kind: {} for kind in _MODELS}
        self.vms = self.resources["virtualMachines"]
        self.bodies, self.statuses, self.reservations, self.restrictions = {}, {}, {}, {}
        self.operations, self.calls, self.violations, self._ids = {}, [], [], itertools.count()
        self.fault, self.full, self.page_size, self.retry_after = lambda step: None, set(), None, 1
        self.unlisted = set()
        """Machines that lists leave out, as a stale cache would."""
        self.slow = False
        """Operations end only in `finish`."""
        self.careless = False
        """A machine that is deleted leaves its disk and its interface behind."""
        self.holds_interfaces = False
        """As in the three minutes after a machine has failed."""
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()
        assert not self.violations

    def finish(self):
        with self.lock:
            for operation in self.operations.values():
                self._finish(operation)

    def state_of(self, name):
        return self.vms[name]["properties"]["provisioningState"]

    def is_allocated(self, name):
        return self.state_of(name) in ("Creating", "Succeeded")

    def set_state(self, name, state, *statuses):
        self.vms[name]["properties"]["provisioningState"] = state
        self.statuses[name] = [
            {"code": each} if isinstance(each, str) else each for each in statuses
        ]

    def remove(self, name):
        with self.lock:
            if self.vms.pop(name, None):
                sent = self.bodies[name]["properties"]
                disk = sent["storageProfile"]["osDisk"]
                [interface] = sent["networkProfile"]["networkInterfaceConfigurations"]
                if not self.careless and disk.get("deleteOption") == "Delete":
                    self.resources["disks"].pop(disk["name"], None)
                if not self.careless and interface["properties"].get("deleteOption") == "Delete":
                    self.resources["networkInterfaces"].pop(f"{interface['name']}-1f2e3d4c")

    def answer(self, method, url, headers, data):
        path, query = urlsplit(url).path, dict(parse_qsl(urlsplit(url).query))
        if path.startswith("/adfs/"):
            return self._sign_in(path, dict(parse_qsl(data.decode())))
        assert headers["Authorization"] == "Bearer granted"
        assert re.fullmatch(r"\d{4}-\d\d-\d\d", query["api-version"])
        self.calls.append((method, path))
        if found := re.fullmatch(r".*/operations/(\d+)", path):
            return self._poll(self.operations[int(found[1])])
        if path == f"/subscriptions/{SUBSCRIPTION}/providers/Microsoft.Compute/skus":
            here = SIZES if query["$filter"] == f"location eq '{REGION}'" else ()
            return self._page(models.ResourceSku, [*map(self._sku, here)], path, query)
        if not path.startswith(f"{GROUP}/"):
            raise Refusal(404, "ResourceGroupNotFound", "The resource group could not be found.")
        match method, *path.removeprefix(GROUP).split("/")[3:]:
            case "GET", kind:
                assert "$expand" not in query, "only the list of a scale set can be expanded"
                self._ask("list" if kind == "virtualMachines" else None)
                found = [v for k, v in self.resources[kind].items() if k not in self.unlisted]
                return self._page(_MODELS[kind], found, path, query)
            case "GET", "virtualMachines", name:
                return 200, check(self._find(self.vms, name), models.VirtualMachine), {}
            case "GET", "virtualMachines", name, "instanceView":
                view = self._find(self.vms, name) and {"statuses": self.statuses[name]}
                return 200, check(view, models.VirtualMachineInstanceView), {}
            case "GET", "capacityReservationGroups", group, "capacityReservations", name:
                assert query["$expand"] == "instanceView"
                return 200, check(self._reservation(group, name), models.CapacityReservation), {}
            case "PUT", "virtualMachines", name:
                return self._put(name, check(json.loads(data), models.VirtualMachine, sent=True))
            case "DELETE", kind, name:
                return self._delete(kind, name)
        raise AssertionError("no such route")

    def _sign_in(self, path, form):
        if path == "/adfs/.well-known/openid-configuration":
            ends = {"authorization_endpoint": "authorize", "token_endpoint": "token", "issuer": ""}
            return 200, {name: f"{self.url}/adfs/{end}" for name, end in ends.items()}, {}
        if form["client_secret"] != SECRET:
            why = f"AADSTS7000215: Invalid client secret {form['client_secret']}."
            return 401, {"error": "invalid_client", "error_description": why}, {}
        return 200, {"access_token": "granted", "token_type": "Bearer", "expires_in": 3600}, {}

    def _ask(self, step):
        if fault := step and self.fault(step):
            # A 429 is never sent for a call that took effect.
            raise Refusal(*_FAULTS["error" if step == "created" else fault])

    def _find(self, resources, name):
        if name not in resources:
            raise Refusal(404, "ResourceNotFound", f"The resource '{name}' was not found.")
        return resources[name]

    def _page(self, model, items, path, query):
        first, size = int(query.get("$skiptoken", 0)), self.page_size or 1000
        page = {"value": check(items[first : first + size], list[model])}
        if first + size < len(items):
            page["nextLink"] = f"{self.url}{path}?{urlencode(query | {'$skiptoken': first + size})}"
        return 200, page, {}

    def _sku(self, name):
        return {
            "resourceType": "virtualMachines",
            "name": name,
            "locations": [REGION],
            "locationInfo": [{"location": REGION, "zones": ["1", "2", "3"]}],
            "capabilities": [{"name": k, "value": str(v)} for k, v in SIZES[name].items()],
            "restrictions": self.restrictions.get(name, []),
        }

    def _reservation(self, group, name):
        size, zone, count, window = self._find(self.reservations, (group, name))
        users = [v for k, v in self.vms.items() if _group_of(v) == group and self.is_allocated(k)]
        begun = not window or window[0] <= datetime.now(UTC)
        use = {"currentCapacity": count if begun else 0}
        use |= {"virtualMachinesAllocated": [{"id": vm["id"]} for vm in users]} if users else {}
        properties = {"instanceView": {"utilizationInfo": use}}
        if window:
            start, end = (each.isoformat() for each in window)
            properties["scheduleProfile"] = {"start": start, "end": end}
        sku = {"name": size, "capacity": count}
        return {"location": REGION, "sku": sku, "zones": [zone], "properties": properties}

    def _put(self, name, body):
        if is_new := name not in self.vms:
            self._ask("create")
            self._create(name, body)
        assert body == self.bodies[name], "its zone and custom data cannot change"
        self._ask("created")
        begun = next(k for k, each in self.operations.items() if each["vm"] == name)
        vm = check(self.vms[name], models.VirtualMachine)
        return 201 if is_new else 200, vm, self._operation_headers(begun)

    def _create(self, name, body):
        sent = body["properties"]
        size, [zone] = sent["hardwareProfile"]["vmSize"], body.get("zones", [""])
        [interface] = sent["networkProfile"]["networkInterfaceConfigurations"]
        fast = interface["properties"]["enableAcceleratedNetworking"]
        assert re.fullmatch(r"[\w.-]{1,64}", name)
        assert re.fullmatch(r"[a-zA-Z0-9-]{1,64}", sent["osProfile"]["computerName"])
        assert len(base64.b64decode(sent["osProfile"]["customData"], validate=True)) < 1 << 16
        assert not any(re.search(r"[<>%&\\?/]", k) or len(v) > 256 for k, v in body["tags"].items())
        assert not fast or "AcceleratedNetworkingEnabled" in SIZES[size]
        if interface["properties"]["ipConfigurations"][0]["properties"]["subnet"]["id"] != SUBNET:
            raise Refusal(400, "InvalidResourceReference", "The subnet was not found.")
        if group := _group_of(body):
            assert not {"priority", "proximityPlacementGroup"} & sent.keys()
            [held] = [each for key, each in self.reservations.items() if key[0] == group]
            assert held[:2] == (size, zone)
            if held[3] and datetime.now(UTC) < held[3][0]:
                raise Refusal(409, "OperationNotAllowed", "The reservation has not begun.")
        self.bodies[name], self.vms[name] = body, deepcopy(body)
        self.vms[name] |= {"name": name, "id": f"{COMPUTE}/virtualMachines/{name}"}
        del self.vms[name]["properties"]["osProfile"]["customData"]
        self.set_state(name, "Creating", "ProvisioningState/creating")
        self._add_part("networkInterfaces", f"{interface['name']}-1f2e3d4c")
        self._add_part("disks", sent["storageProfile"]["osDisk"]["name"])
        outcome = _NO_ROOM if (size, zone) in self.full else None
        self.operations[next(self._ids)] = {"vm": name, "polls": 0, "error": outcome}

    def _add_part(self, kind, name):
        assert len(name) <= 80
        self.resources[kind][name] = {"name": name, "location": REGION}

    def _delete(self, kind, name):
        self._ask("delete")
        if name not in self.resources[kind]:
            return 204, None, {}
        if kind != "virtualMachines":
            assert not any(name.startswith(f"{vm}-") for vm in self.vms), "it is still attached"
            if kind == "networkInterfaces" and self.holds_interfaces:
                raise Refusal(400, "NicReservedForAnotherVm", "It is reserved for 180 seconds.")
            del self.resources[kind][name]
            return 204, None, {}
        self.set_state(name, "Deleting", "ProvisioningState/deleting")
        self.operations[id_ := next(self._ids)] = {"vm": name, "polls": 0, "deletes": True}
        return 202, None, self._operation_headers(id_)

    def _operation_headers(self, id_):
        path = f"/subscriptions/{SUBSCRIPTION}/providers/Microsoft.Compute/locations/{REGION}"
        return {"Azure-AsyncOperation": f"{self.url}{path}/operations/{id_}?api-version=2026-04-01"}

    def _poll(self, operation):
        operation["polls"] += 1
        if operation["polls"] > 1 and not self.slow:
            self._finish(operation)
        error = operation.get("status") == "Failed" and check(operation["error"], models.ApiError)
        reply = {"status": operation.get("status", "InProgress")}
        return 200, reply | ({"error": error} if error else {}), {}

    def _finish(self, operation):
        if "status" in operation:
            return
        name, error = operation["vm"], operation.get("error")
        operation["status"] = "Failed" if error else "Succeeded"
        if operation.get("deletes"):
            self.remove(name)
        elif name in self.vms and self.state_of(name) == "Creating":
            if error:
                failed = error | {"code": f"ProvisioningState/failed/{error['code']}"}
                self.set_state(name, "Failed", failed)
            else:
                self.set_state(name, "Succeeded", "PowerState/running")


def _group_of(vm):
    group = vm["properties"].get("capacityReservation", {}).get("capacityReservationGroup")
    return group and group["id"].removeprefix(f"{COMPUTE}/capacityReservationGroups/")


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def respond(self):
        azure, data = self.server, self.rfile.read(int(self.headers["Content-Length"] or 0))
        with azure.lock:
            try:
                status, body, headers = azure.answer(self.command, self.path, self.headers, data)
            except Refusal as refusal:
                status, code, message = refusal.args
                body = check({"error": {"code": code, "message": message}}, models.CloudError)
                headers = {"Retry-After": azure.retry_after} if status == 429 else {}
            except Exception as error:
                azure.violations.append(f"{self.command} {self.path}: {error!r}")
                status, body, headers = 400, {"error": {"code": "BadRequest"}}, {}
            text = json.dumps(body).encode() if body else b""
        self.send_response(status)
        headers |= {"Content-Type": "application/json", "Content-Length": len(text)}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_PUT = do_POST = do_DELETE = respond

    def handle(self):
        with suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def log_message(self, *_):
        pass
