"""Calls to a test cluster's API server. Tests poll a lot, so each thread keeps its connection."""

import http.client
import json
import ssl
import threading
from contextlib import closing, suppress
from multiprocessing.connection import wait

NO_ANSWER = OSError, http.client.HTTPException


class ApiError(Exception):
    def __init__(self, status, body):
        super().__init__(f"{status}: {body}")
        self.status = status


class Calls:
    def __init__(self, port, ca_file, token):
        self._port, self._token = port, token
        self._tls = ssl.create_default_context(cafile=ca_file)
        self._kept = threading.local()

    def request(self, method, path, body=None, token=None):
        """The answer to a call, as the admin unless a token is given. A PATCH is a merge patch."""
        if not hasattr(self._kept, "connection"):
            self._kept.connection = self._connection(timeout=60)
        connection = self._kept.connection
        if connection.sock and wait([connection.sock], 0):
            connection.close()  # The server has hung up.
        try:
            text = self._send(connection, method, path, body, token).read()
        except NO_ANSWER:
            connection.close()
            raise
        return json.loads(text) if text.startswith(b"{") else text.decode()

    def follow(self, path, done):
        """All objects by uid, after every change and at least every few seconds, until `done`.

        The path must have a query.
        """
        while not done.is_set():
            objects = {}
            with suppress(ApiError, *NO_ANSWER), closing(self._connection(timeout=5)) as connection:
                for line in self._send(connection, "GET", f"{path}&watch=1"):
                    if done.is_set() or not line.endswith(b"\n"):
                        break
                    if (news := json.loads(line))["type"] == "ERROR":
                        break
                    objects[uid := news["object"]["metadata"]["uid"]] = news["object"]
                    if news["type"] == "DELETED":
                        del objects[uid]
                    yield objects
            done.wait(0.1)

    def _connection(self, timeout):
        return http.client.HTTPSConnection(
            "127.0.0.1", self._port, timeout=timeout, context=self._tls
        )

    def _send(self, connection, method, path, body=None, token=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {
            "Authorization": f"Bearer {token or self._token}",
            "Content-Type": f"application/{kind}",
        }
        connection.request(method, path, None if body is None else json.dumps(body), headers)
        if (answer := connection.getresponse()).status >= 400:
            raise ApiError(answer.status, answer.read().decode())
        return answer
