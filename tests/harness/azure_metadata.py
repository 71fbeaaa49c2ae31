"""Azure's metadata service on loopback, as its page on Scheduled Events describes it."""

import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class AzureMetadata(ThreadingHTTPServer):
    def __init__(self, vm):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.vm, self.events, self.looks, self.broken = vm, [], 0, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def schedule(self, kind, in_s, vm=None):
        """With None for `in_s` it has begun."""
        event = {
            "EventId": f"event-{len(self.events)}",
            "EventType": kind,
            "ResourceType": "VirtualMachine",
            "Resources": [vm or self.vm],
            "EventStatus": "Started" if in_s is None else "Scheduled",
            "NotBefore": "" if in_s is None else formatdate(time.time() + in_s, usegmt=True),
            "EventSource": "Platform",
        }
        self.events.append(event)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        status, text = (
            200,
            {
                "/metadata/instance/compute/name?api-version=2021-02-01&format=text": server.vm,
                "/metadata/scheduledevents?api-version=2020-07-01": json.dumps(
                    {"DocumentIncarnation": len(server.events), "Events": server.events}
                ),
            }.get(self.path),
        )
        if text is None or self.headers["Metadata"] != "true":
            status, text = 400, "Bad request"
        elif server.broken:
            status, text = server.broken.pop()
        server.looks += "scheduledevents" in self.path
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
