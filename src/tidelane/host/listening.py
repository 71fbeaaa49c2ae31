"""Where a process listens, and what it tells others to call."""

import errno
import hashlib
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tidelane.model.errors import Refused, TidelaneError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Listening:
    port: int = 0
    host: str = LOOPBACK
    advertise_url: str | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    pin: str = ""
    """The certificate's SHA-256. As the fragment of the URL, it stands in for an authority."""

    def bind(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server((self.host, self.port), family=family, backlog=2048)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise TidelaneError(
                    f"port {self.port} is in use. Choose another with --port, or 0 for any."
                ) from None
            raise TidelaneError(f"cannot listen on {self.host}:{self.port}: {error}") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    def url(self, listener: socket.socket) -> str:
        return self._base_url(listener) + (f"#{self.pin}" if self.pin else "")

    def _base_url(self, listener: socket.socket) -> str:
        if self.advertise_url:
            return self.advertise_url.rstrip("/")
        host = socket.getfqdn() if listener.getsockname()[0] in ("0.0.0.0", "::") else self.host
        scheme = "https" if self.tls_cert else "http"
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"

    def tls(self) -> ssl.SSLContext | None:
        if not (self.tls_cert or self.tls_key):
            return None
        if not (self.tls_cert and self.tls_key):
            raise Refused("--tls-cert and --tls-key go together. Give both.")
        try:
            return _Renewing(self.tls_cert, self.tls_key).context
        except OSError as error:
            raise Refused(f"cannot load {self.tls_cert} with {self.tls_key}: {error}") from None


class _Renewing:
    """Each handshake uses the certificate that the files have then, if that one loads."""

    def __init__(self, certificate: Path, key: Path) -> None:
        self._files = certificate, key
        self._load()
        self.context = self._latest
        self.context.sni_callback = self._choose

    def _versions(self) -> list[tuple[int, int]]:
        return [(stat.st_ino, stat.st_mtime_ns) for stat in map(Path.stat, self._files)]

    def _load(self) -> None:
        versions, context = self._versions(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(*self._files)
        self._loaded, self._latest = versions, context

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        with suppress(OSError):
            if self._versions() != self._loaded:
                self._load()
        connection.context = self._latest


@cache
def unchecked() -> ssl.SSLContext:
    """For a URL with a pin, which the caller must check with `has_pin` before it sends anything."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def has_pin(connection: ssl.SSLObject, pin: str) -> bool:
    return hashlib.sha256(connection.getpeercert(binary_form=True) or b"").hexdigest() == pin


def trusting(ca_file: str | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise TidelaneError(f"cannot read the certificates in {ca_file}: {error}") from None
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])
