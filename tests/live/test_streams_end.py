"""What a token has opened ends when the token does."""

import http.client
import sys
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from harness import notebook
from harness.live import until
from harness.teams import User
from tidelane.host.listening import free_port
from tidelane.model.errors import Unauthenticated


def opened(url, token):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=30)
    connection.request("GET", f"{parts.path}?{parts.query}", None, bearer(token))
    return connection


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_a_followed_log_ends_when_its_token_is_revoked(box):
    ada = User(box, "ada")
    ada.submit("chatty", "for i in $(seq 200); do echo $i; sleep 0.1; done")
    chunks = ada.client.logs("chatty", follow=True)
    next(chunks)

    User(box).call("DELETE", "/tokens/ada")

    with pytest.raises(Unauthenticated):
        list(chunks)


def test_a_websocket_to_a_port_ends_when_its_token_expires(box):
    box.submit("notebook", [sys.executable, notebook.__file__], port=free_port())
    url = until(lambda: box.client.describe("notebook").url)
    until(lambda: box.http(url)[0] == 200)
    token = User(box, "visitor", role="admin", expires="5s").token
    until(lambda: box.http(url, token=token)[0] == 200)

    with (
        connect(f"ws{url[4:]}/socket", additional_headers=bearer(token), proxy=None) as socket,
        pytest.raises(ConnectionClosed),
    ):
        socket.recv(20)


def test_the_stream_of_a_service_ends_when_its_token_is_revoked(box):
    url, token = box.serve(), box.token("reader", "viewer")
    until(lambda: box.http(url, token=token)[0] == 200)
    with closing(opened(f"{url}/events?go={box.folder}/never", token)) as connection:
        answer = connection.getresponse()
        assert answer.readline() == b"data: first\n"

        User(box).call("DELETE", "/tokens/reader")

        with suppress(ConnectionError, http.client.IncompleteRead):
            assert b"second" not in answer.read()
