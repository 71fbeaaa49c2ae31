"""Calling a live server's API as one user or another."""

import tidelane
from tidelane.client.transport import Transport
from tidelane.host.home import Access


class User:
    """Without a name, the admin who started the server."""

    def __init__(self, live, name=None, token=None, **fields):
        self.url, self.token = live.access["url"], token or live.access["token"]
        if name:
            self.token = self.call("POST", "/tokens", {"user": name, **fields})["token"]
        self.client = tidelane.Client(self.url, self.token)
        self.env = {"TIDELANE_TOKEN": self.token}

    def call(self, method, path, body=None, answer=object, **query):
        transport = Transport(Access(self.url, self.token), 60)
        try:
            return transport.call(method, path, answer, query=query, body=body)
        finally:
            transport.close()

    def get(self, path, **query):
        return self.call("GET", path, **query)

    def apply(self, *specs):
        return self.client.apply(specs)

    def submit(self, name, run="sleep 600", **fields):
        return self.client.submit({"name": name, "run": run, "workdir": "/", **fields})

    def log(self, name):
        return b"".join(self.client.logs(name)).decode()

    def state(self, name):
        return self.client.describe(name).state
