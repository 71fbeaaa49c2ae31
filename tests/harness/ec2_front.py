"""A proxy that gives moto the habits of EC2 that it lacks, after EC2's API reference."""

import http.client
import re
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode

_ERROR = "<Response><Errors><Error><Code>{}</Code><Message>{}</Message></Error></Errors></Response>"
_NOTICES = """<DescribeSpotInstanceRequestsResponse><spotInstanceRequestSet>{}
</spotInstanceRequestSet></DescribeSpotInstanceRequestsResponse>"""
_NOTHING = "<DescribeInstancesResponse><reservationSet/></DescribeInstancesResponse>"
_BOUGHT = "aws:ec2capacityreservation:incrementalRequestedQuantity"
_TARGET = "CapacityReservationSpecification.CapacityReservationTarget.CapacityReservationId"


@dataclass
class Reservation:
    instance_type: str
    zone: str
    count: int
    window: tuple[datetime, datetime] | None
    """That of a Capacity Block."""
    used: int = 0
    group: str | None = None
    """The cluster placement group that it was made in."""

    @property
    def state(self):
        now = datetime.now(UTC)
        start, end = self.window or (now, None)
        return "scheduled" if now < start else "expired" if end and end <= now else "active"

    def described(self, id_):
        fields = {
            "capacityReservationId": id_,
            "instanceType": self.instance_type,
            "availabilityZone": self.zone,
            "state": self.state,
            "totalInstanceCount": self.count if self.state == "active" else 0,
            "tagSet": f"<item><key>{_BOUGHT}</key><value>{self.count}</value></item>",
            "availableInstanceCount": self.count - self.used if self.state == "active" else 0,
            "reservationType": "capacity-block" if self.window else "default",
        }
        if self.window:
            fields["startDate"], fields["endDate"] = (each.isoformat() for each in self.window)
        if self.group:
            fields["placementGroupArn"] = f"arn:aws:ec2:us-east-1:1:placement-group/{self.group}"
        item = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        return f"<R><capacityReservationSet><item>{item}</item></capacityReservationSet></R>"


class Front(ThreadingHTTPServer):
    def __init__(self, moto_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.moto_port = f"http://127.0.0.1:{self.server_port}", moto_port
        self.calls = []
        self.failures = {}
        """For an action: the status and code with which its next calls are refused."""
        self.full = set()
        """Pairs of instance type and zone that have no capacity."""
        self.under_notice = set()
        self.reservations = {}
        self.stale = False
        """Whether reads miss every instance."""
        self.page_size = None
        self.after_launch = lambda: None
        """Called between a launch and its answer. What it returns replaces the answer."""
        self.tokens = {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """Tests kill servers in mid-call."""

    def answer(self, call, headers):
        action = call["Action"]
        self.calls.append(call)
        if self.failures.get(action):
            return refusal(*self.failures[action].pop(0))
        if action == "DescribeSpotInstanceRequests":
            items = (f"<item><instanceId>{id_}</instanceId></item>" for id_ in self.under_notice)
            return 200, _NOTICES.format("".join(items)).encode()
        if action == "DescribeInstances" and self.stale:
            return 200, _NOTHING.encode()
        if action == "DescribeInstances" and self.page_size:
            call = call | {"MaxResults": self.page_size}
        if action == "DescribeInstanceTypes" and not re.match(r"[a-z]\d", call["InstanceType.1"]):
            return refusal(400, "InvalidInstanceType")
        if action == "DescribeCapacityReservations":
            if held := self.reservations.get(id_ := call["CapacityReservationId.1"]):
                return 200, held.described(id_).encode()
            return refusal(400, "InvalidCapacityReservationId.NotFound")
        if action != "RunInstances":
            return self._forward(call, headers)
        if call["ClientToken"] not in self.tokens:
            if (call["InstanceType"], call.get("Placement.AvailabilityZone")) in self.full:
                return refusal(500, "InsufficientInstanceCapacity")
            if held := self.reservations.get(call.get(_TARGET)):
                block = call.get("InstanceMarketOptions.MarketType") == "capacity-block"
                if held.state != "active" or block != bool(held.window):
                    return refusal(400, "InvalidParameterValue")
                if (block or held.group) and call.get("Placement.GroupName") != held.group:
                    return refusal(400, "InvalidParameterCombination")
                if held.used == held.count:
                    return refusal(400, "ReservationCapacityExceeded")
                held.used += 1
            self.tokens[call["ClientToken"]] = self._forward(call, headers)
        return self.after_launch() or self.tokens[call["ClientToken"]]

    def _forward(self, call, headers):
        moto = http.client.HTTPConnection("127.0.0.1", self.moto_port, timeout=120)
        try:
            kept = {name: headers[name] for name in ("Authorization", "Content-Type")}
            moto.request("POST", "/", urlencode(call), kept)
            response = moto.getresponse()
            return response.status, response.read()
        finally:
            moto.close()


def refusal(status, code):
    return status, _ERROR.format(code, "as the test asked").encode()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        call = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        status, body = self.server.answer(call, self.headers)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
