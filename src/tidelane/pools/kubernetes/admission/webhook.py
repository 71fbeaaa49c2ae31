"""The admission webhook. It keeps no state and calls nobody, so any number of them can run."""

import asyncio
import base64
from typing import Any

import msgspec
from aiohttp import web

from tidelane.host.listening import Listening
from tidelane.model.errors import Refused
from tidelane.pools.kubernetes.admission.mutation import Admission
from tidelane.pools.kubernetes.client.objects import ApiStruct, Json

MAX_REVIEW = 8 << 20
"""Twice the API server's own limit and a margin, since an update carries two objects."""


class _Request(ApiStruct, frozen=True):
    uid: str
    object: Json
    old_object: Json | None = None


class _Review(ApiStruct, frozen=True):
    request: _Request


def answer(admission: Admission, body: bytes) -> bytes:
    request = msgspec.json.decode(body, type=_Review).request
    given = request.object
    verdict: dict[str, Any] = {"uid": request.uid, "allowed": True}
    try:
        admitted = admission.admit(given["kind"], given, request.old_object)
    except Refused as refusal:
        verdict |= {"allowed": False, "status": {"code": 400, "message": str(refusal)}}
    else:
        changed = (part for part in ("metadata", "spec") if admitted[part] != given[part])
        if patch := [{"op": "replace", "path": f"/{p}", "value": admitted[p]} for p in changed]:
            encoded = base64.b64encode(msgspec.json.encode(patch)).decode()
            verdict |= {"patchType": "JSONPatch", "patch": encoded}
    review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": verdict}
    return msgspec.json.encode(review)


async def serve(listening: Listening, admission: Admission) -> None:
    async def review(request: web.Request) -> web.Response:
        try:
            body = answer(admission, await request.read())
        except (msgspec.DecodeError, KeyError):
            return web.Response(
                status=400, text="expected an AdmissionReview of a pod or its owner."
            )
        return web.Response(body=body, content_type="application/json")

    if not (tls := listening.tls()):
        raise Refused("Kubernetes calls webhooks only over HTTPS. Add --tls-cert and --tls-key.")
    app = web.Application(client_max_size=MAX_REVIEW)
    app.router.add_post("/admit", review)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        listener = listening.bind()
        await web.SockSite(runner, listener, ssl_context=tls).start()
        print(f"Webhook ready at {listening.url(listener)}", flush=True)
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
