"""The chart's certificates, made inside the cluster so that the chart renders the same each time.

Whatever is there and still fits is left as it is.
"""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence

import msgspec

from tidelane.host.certificates import KeyPair, is_issued, issue, new_authority
from tidelane.pools.kubernetes.client.api import Api, ApiError
from tidelane.pools.kubernetes.client.objects import NAMESPACES, Json

WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"


class Certificates:
    def __init__(self, api: Api, namespace: str, release: str) -> None:
        self._api, self._namespace, self._release = api, namespace, release

    async def ensure(self, hosts: Mapping[str, Sequence[str]]) -> None:
        """`hosts` has the names of each part but the webhook, and is empty without TLS."""
        await self._ensure_webhook()
        if not hosts:
            return
        if found := await self._secret("authority"):
            authority = KeyPair(found["tls.crt"], found["tls.key"])
        else:
            await self._write_secret("authority", authority := new_authority("tidelane"))
        await self._write("configmaps", "ca", {"data": {"ca.crt": authority.certificate.decode()}})
        for part, names in hosts.items():
            found = await self._secret(f"{part}-certificate")
            if not is_issued(found.get("tls.crt", b""), names, authority.certificate):
                own = issue(names, authority)
                # With its authority, which tickets then hand to the nodes of other pools.
                chained = KeyPair(own.certificate + authority.certificate, own.key)
                await self._write_secret(f"{part}-certificate", chained)

    async def _ensure_webhook(self) -> None:
        """It has an authority of its own, whose key is not kept."""
        if not (trusted := (await self._secret("webhook")).get("ca.crt")):
            authority = new_authority("tidelane")
            own = issue([f"{self._release}-webhook.{self._namespace}.svc"], authority)
            await self._write_secret("webhook", own, trusted := authority.certificate)
        path, bundle = f"{WEBHOOKS}/{self._release}", b64encode(trusted).decode()
        configuration = msgspec.json.decode(await self._api.call("GET", path))
        clients = [webhook["clientConfig"] for webhook in configuration["webhooks"]]
        if any(client.get("caBundle") != bundle for client in clients):
            for client in clients:
                client["caBundle"] = bundle
            await self._api.call("PUT", path, configuration)

    async def _secret(self, suffix: str) -> dict[str, bytes]:
        found = await self._read("secrets", suffix) or {}
        return {name: b64decode(text) for name, text in found.get("data", {}).items()}

    async def _write_secret(self, suffix: str, pair: KeyPair, authority: bytes = b"") -> None:
        files = {"tls.crt": pair.certificate, "tls.key": pair.key, "ca.crt": authority}
        data = {name: b64encode(text).decode() for name, text in files.items() if text}
        await self._write("secrets", suffix, {"type": "kubernetes.io/tls", "data": data})

    async def _read(self, kind: str, suffix: str) -> Json | None:
        path = f"{NAMESPACES}/{self._namespace}/{kind}/{self._release}-{suffix}"
        try:
            return msgspec.json.decode(await self._api.call("GET", path), type=Json)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def _write(self, kind: str, suffix: str, body: Json) -> None:
        path, name = f"{NAMESPACES}/{self._namespace}/{kind}", f"{self._release}-{suffix}"
        if (found := await self._read(kind, suffix)) is None:
            await self._api.call("POST", path, {"metadata": {"name": name}, **body})
        elif not body["data"].items() <= found.get("data", {}).items():
            await self._api.call("PATCH", f"{path}/{name}", body)
        else:
            return
        print(f"Wrote {kind}/{name}", flush=True)
